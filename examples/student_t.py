"""A Student-t likelihood, whose heavy tails keep a few large errors from widening the noise of all rows.

python student_t.py [epochs]
lvm-train --config-dir configs experiment=student_t
"""

import sys

import numpy as np
import torch
from sklearn.datasets import load_breast_cancer
from torch import Tensor, nn
from torch.distributions import Distribution, Independent, StudentT

from lvm_lightning import VAE


class StudentTLikelihood(nn.Module):
    """Each column has its own scale and degrees of freedom. The decoder gives its location in standard units."""

    def __init__(self, columns: int) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.full((columns,), -1.0))
        self.log_df = nn.Parameter(torch.ones(columns))
        self.center, self.unit = nn.Buffer(torch.zeros(columns)), nn.Buffer(torch.ones(columns))

    def adapt(self, rows: Tensor) -> None:
        """Measure the columns, once before training, since a likelihood scores rows in the data's own units."""
        self.center = rows.nanmean(0)
        self.unit = (rows - self.center).square().nanmean(0).sqrt()

    def forward(self, decoded: Tensor) -> Distribution:
        df = 2 + self.log_df.exp()  # so that an imputed cell has a variance
        return Independent(StudentT(df, self.center + self.unit * decoded, self.unit * self.log_scale.exp()), 1)


if __name__ == "__main__":
    generator, epochs = np.random.default_rng(0), int(sys.argv[1]) if sys.argv[1:] else None
    table = generator.permutation(load_breast_cancer().data)
    gaps = generator.random(table.shape) < 0.1
    test, train = np.split(np.where(gaps, np.nan, table), [150])
    for name, likelihood in {"Gaussian": "auto", "Student-t": StudentTLikelihood(30)}.items():
        model = VAE(5, likelihood=likelihood, max_epochs=epochs, random_state=0).fit(train)
        errors = (np.abs(model.impute(test) - table[:150]) / table.std(0))[gaps[:150]]
        print(f"{name}: test log-likelihood {model.score(test):.2f}, imputation error {errors.mean():.3f} sd")
