"""What a VAE of a table does not know about its own parameters: their priors, and their share in its intervals.

A network has no usable posterior over its weights. But near a row, a VAE is a factor model with as many factors as its
posterior uses, and filling a cell is a regression on them. The sampling errors of those two models are known.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from lvm_lightning.core.training.global_state import seeded
from lvm_lightning.data.schema import Schema
from lvm_lightning.parts.posteriors import DiagonalNormal

FEW_ROWS = 1000  # with more, the priors would change nothing but the time of a step
_WEIGHT_PRECISION = 0.3
_NOISE_ROWS = 2  # the weight of the noise's prior
_SMALLEST_WEIGHT = 1e-4  # the prior stops pulling here, or idle weights would decay into slow denormals
_MOST_WEIGHTS = 2**20  # a very wide table's cells outweigh the prior, which would double the time of its steps
_PRIOR_DRAWS, _FEWER_DRAWS = 1024, 64  # the last of a prior that differs by row
_ONE_SIGMA = 0.1587, 0.5, 0.8413


def log_prior(networks: Iterable[nn.Module], log_stds: Tensor) -> Tensor:
    """Return the log prior, less its constant, of the networks' matrices and of the columns' noise.

    The weights are Gaussian. A log standard deviation s, in units of its column's, has the density exp(s - e^2s / 2)
    for each of two rows. That keeps the noise from 0 where the rows leave it open, and puts no floor under it.
    """
    matrices = [weight.flatten() for network in networks for weight in network.parameters() if weight.ndim == 2]
    is_small = 0 < sum(map(len, matrices)) <= _MOST_WEIGHTS
    of_weights = torch.cat(matrices).square().clamp(min=_SMALLEST_WEIGHT**2).sum() if is_small else 0
    return _NOISE_ROWS * (log_stds - 0.5 * torch.exp(2 * log_stds)).sum() - 0.5 * _WEIGHT_PRECISION * of_weights


class RowFactors(NamedTuple):
    """Rows' posteriors over z, in units in which the prior has the mean 0 and the variance 1: (n, latent)."""

    mean: Tensor
    variance: Tensor  # at most 1
    unit: Tensor

    @classmethod
    def of(cls, mean: Tensor, std: Tensor, prior: Distribution) -> "RowFactors":
        center, unit = mean.new_zeros(mean.shape[1]), mean.new_ones(mean.shape[1])
        if isinstance(prior, DiagonalNormal):
            center, unit = prior.mean, prior.stddev
        else:
            with suppress(NotImplementedError), seeded(0, mean.device):  # a user's prior may give only densities
                drawn = prior.sample((_FEWER_DRAWS if prior.batch_shape else _PRIOR_DRAWS,)).to(mean).cpu().numpy()
                low, center, high = mean.new_tensor(np.quantile(drawn, _ONE_SIGMA, 0))
                unit = ((high - low) / 2).where(high > low, 1)  # a discrete z may mostly take one value
        return cls((mean - center) / unit, (std / unit).square().clamp(max=1), unit)


class ColumnRegressions(NamedTuple):
    """Each column's regression on a row's factors and conditions."""

    inputs: Tensor  # (n, inputs), scaled so that their mean square length is the number of coefficients
    observed: Tensor  # (columns,), the training rows that have the column
    degrees_of_freedom: Tensor  # (n, columns), of the residuals; at least the 3 that a variance needs

    def variance_factor(self) -> Tensor:
        """Return the variance of Student's predictive distribution over the fitted one: (n, columns).

        The fitted variance counts as unbiased, as priors and early stopping keep it from shrinking to the residuals'.
        """
        leverage = self.inputs.square().sum(1, keepdim=True) / self.observed
        return (1 + leverage) * self.degrees_of_freedom / (self.degrees_of_freedom - 2)

    def draw(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        """Draw one set of coefficients and residual variances for all rows. `columns` has the column of each output.

        Return how far each output moves, in fitted standard deviations, and by what factor each column's grows.
        """
        freedom = self.degrees_of_freedom.mean(0)
        stretch = (freedom / torch.distributions.Chi2(freedom).sample()).sqrt()
        coefficients = self.inputs.new_empty(self.inputs.shape[1], len(columns)).normal_()
        return self.inputs @ coefficients * (stretch / self.observed.sqrt())[columns], stretch


class ParameterUncertainty(nn.Module):
    """Holds how many training rows there were, in all and for each column."""

    rows: Tensor
    observed: Tensor

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.width = schema.width
        # A level of a category is 1 in few rows, and yet has a coefficient of its own.
        sizes = [(max(1, len(column.categories)), column.first_levels) for column in schema.conditions]
        self._condition_scales = [first**0.5 for size, first in sizes for _ in range(size)]
        self._condition_terms = sum(first for _, first in sizes)
        self.register_buffer("rows", torch.ones(()))
        self.register_buffer("observed", torch.ones(schema.width))

    def count(self, sample: Tensor, rows: int) -> None:
        self.rows.fill_(rows)
        self.observed.copy_((rows * (~sample.isnan()).double().mean(0)).clamp(min=1))

    def latent_variance(self, factors: RowFactors, cells: Tensor) -> Tensor:
        """Return what the parameters add to the variance of z, for rows with that many observed `cells`, (n, 1).

        A factor's loadings have errors of variance 1 / (rows x reliability), in units of the noise. They move its
        estimate, and by as much again they make it seem more reliable than it is. The smaller terms are the errors of
        its origin, of its unit and of the noise variances.
        """
        variance, reliability = factors.variance, 1 - factors.variance
        of_loadings = 2 * variance.square() * cells / (self.rows * reliability.clamp(min=1e-6))
        of_the_rest = (reliability + factors.mean.square() / 2 + 2 * variance * reliability) / self.rows
        return (of_loadings.minimum(reliability) + of_the_rest) * factors.unit.square()

    def regression(self, factors: RowFactors, c: Tensor | None) -> ColumnRegressions:
        """k factors leave D k - k (k + 1) / 2 covariances free, and each is a coefficient for two of the D columns."""
        used = (1 - factors.variance).sum(1, keepdim=True)
        k = used.clamp(max=self.width - 1)
        slopes = 2 * k - k * (k + 1) / self.width
        inputs = [torch.ones_like(k), factors.mean * (slopes / used.clamp(min=1e-3)).sqrt()]
        if c is not None:
            inputs.append(c * c.new_tensor(self._condition_scales))
        # Priors and early stopping keep a fit from spending all of its rows.
        coefficients = (1 + slopes + self._condition_terms).minimum(self.observed / 2)
        return ColumnRegressions(torch.cat(inputs, 1), self.observed, (self.observed - coefficients).clamp(min=3))
