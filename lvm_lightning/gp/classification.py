"""A Gaussian process for classes."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from lvm_lightning.core.numerics import linalg
from lvm_lightning.data.schema import Schema
from lvm_lightning.gp import exact, hyperprior, laplace
from lvm_lightning.gp.kernel_syntax import Combination, Term
from lvm_lightning.gp.process import GaussianProcess
from lvm_lightning.gp.sparse import Cells
from lvm_lightning.parts.inputs import Inputs
from lvm_lightning.parts.likelihoods import Bernoulli, Likelihood


class Classification(GaussianProcess):
    """Has one latent function for two classes. For more it has one for each against the rest, all with one kernel."""

    prior_kinds = hyperprior.OF_CLASSES

    def __init__(self, schema: Schema, kernel: Term | Combination, ard: bool) -> None:
        super().__init__(Inputs(schema), kernel, ard, variance=4.0)
        self.covariance.add_weights()
        self.classes = len(schema.columns[-1].categories)
        self._warm: dict[int, list[Tensor | None]] = {}

    def cells(self, x: Tensor, y: Tensor) -> Cells:
        indicators = nn.functional.one_hot(y.long(), self.classes).double()[:, self.classes == 2 :]
        return Cells(x, indicators, x[:, 0], x[:, :0])

    def hold(self, cells: Cells, counts_copies: bool = True) -> None:
        self.x, self.y, self._warm = cells.x, cells.y, {}
        self.forget()

    def likelihood(self, values: Tensor, cells: Cells) -> Likelihood:
        return Bernoulli()

    def log_marginal_likelihood(self, theta: Tensor, rows: Any = slice(None)) -> Tensor:
        values, x = self.hyperparameters(theta), self.x[rows]
        modes = self._warm.setdefault(len(x), [None] * self.y.shape[1])
        function = laplace.log_marginal_likelihood(self.y[rows], modes)
        return exact.with_kernel_gradient(function, self._block(x), values, self.covariance.diagonal(values, x))

    @cached_property
    def posterior(self) -> list[laplace.Mode]:
        values = self.hyperparameters()
        lower = exact.lower_triangle(self._block(self.x), values, self.covariance.diagonal(values, self.x))
        kernel = laplace.symmetric(lower)
        return [laplace.find_mode(kernel, y) for y in self.y.T]

    def marginals(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the latent functions' means and variances, each (n, functions)."""
        means, variances = zip(*map(self._marginals, self._chunks(x)), strict=True)
        return torch.cat(means), torch.cat(variances)

    def log_proba(self, x: Tensor) -> Tensor:
        """Return the classes' log probabilities (n, classes), with the latent functions integrated out."""
        mean, variance = self.marginals(x)
        mean = torch.cat([-mean, mean], 1) if mean.shape[1] == 1 else mean
        parts = zip(mean.split(1024), variance.sqrt().expand_as(mean).split(1024), strict=True)
        return torch.cat([laplace.log_expected_sigmoid(*part) for part in parts]).log_softmax(1)

    def _marginals(self, points: Tensor) -> tuple[Tensor, Tensor]:
        if self.is_sparse:
            return self.sparse_posterior.marginals(*self.sparse_posterior.projection.features(points))
        cross = self.covariance.between(values := self.hyperparameters(), points, self.x)
        whitened = (linalg.solve_lower(mode.cholesky, (cross * mode.sqrt_curvature).T) for mode in self.posterior)
        explained = torch.stack([each.square().sum(0) for each in whitened], 1)
        mean = torch.stack([cross @ mode.alpha for mode in self.posterior], 1)
        return mean, (self.covariance.diagonal(values, points)[:, None] - explained).clamp(min=0)
