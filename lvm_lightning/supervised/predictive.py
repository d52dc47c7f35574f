"""The predictive distribution of each row's targets."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from lvm_lightning.supervised.outcomes import GaussianOutcome, LogGaussianOutcome, Outcome

_ROWS_AT_ONCE = 512


class TargetPredictive(NamedTuple):
    """The distribution of each row's targets: f ~ N(mean, covariance), and y | f from the likelihood."""

    outcome: Outcome
    mean: Tensor  # (rows, targets)
    covariance: Tensor  # (rows, targets, targets)
    bounds: Tensor | None = None  # (2, targets); means and limits are kept within them

    @classmethod
    def independent(cls, outcome: Outcome, mean: Tensor, variance: Tensor) -> Self:
        return cls(outcome, mean, variance.diag_embed())

    @property
    def variance(self) -> Tensor:
        return self.covariance.diagonal(dim1=1, dim2=2)

    @property
    def is_gaussian(self) -> bool:
        """Whether its mean and standard deviation imply its usual limits."""
        return type(self.outcome) is GaussianOutcome

    def within(self, bounds: Tensor) -> Self:
        return self._replace(bounds=bounds)

    def moments(self, noise: bool = True) -> tuple[Tensor, Tensor]:
        """Return the mean and variance of a new observation, or without `noise` of its expected value given f."""
        if isinstance(self.outcome, LogGaussianOutcome) and self.bounds is not None and self.bounds[1].isfinite().any():
            return self.outcome.moments_below(self.bounds[1], self.mean, self.variance, noise)
        mean, of_function, of_noise = self.outcome.moments(self.mean, self.variance)
        return mean, of_function + of_noise if noise else of_function

    def mean_and_std(self, noise: bool = True) -> tuple[Tensor, Tensor]:
        return bounded(*self.moments(noise), self.bounds)

    def _bounded(self, values: Tensor) -> Tensor:
        return values if self.bounds is None else values.clamp(*self.bounds)

    def log_prob(self, y: Tensor) -> Tensor:
        """Return the log density or probability of each row's observed targets, as (rows,)."""
        if isinstance(self.outcome, GaussianOutcome) and y.shape[1] > 1:
            return self.outcome.joint_log_prob(y, self.mean, self.covariance)
        return self._by_rows("predictive_log_prob", y)[:, 0]

    def cdf(self, y: Tensor) -> Tensor:
        return self._by_rows("cdf", y)

    def interval(self, level: float) -> tuple[Tensor, Tensor]:
        """Return the limits that leave the probability (1 - level) / 2 on either side."""
        lower, upper = (self._bounded(self._by_rows("quantile", 0.5 + side * level / 2)) for side in (-1, 1))
        return lower, upper

    def _by_rows(self, method: str, argument: Tensor | float) -> Tensor:
        """Call the outcome on a few rows at a time, since each row takes hundreds of nodes."""
        if isinstance(self.outcome, GaussianOutcome):
            return getattr(self.outcome, method)(argument, self.mean, self.variance)

        parts = []
        for rows in (slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(self.mean), _ROWS_AT_ONCE)):
            own = argument[rows] if isinstance(argument, Tensor) else argument
            parts.append(getattr(self.outcome.of_rows(rows), method)(own, self.mean[rows], self.variance[rows]))
        return torch.cat(parts)


def bounded(mean: Tensor, variance: Tensor, bounds: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return a mean and a standard deviation that the bounds (2, targets) allow."""
    if bounds is None:
        return mean, variance.sqrt()
    std, width = variance.sqrt(), bounds[1] - bounds[0]
    return mean.clamp(*bounds), std.minimum(width).where(width > 0, std)
