"""One Kalman model with all its parameters, and the distribution of cells under several of them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from lvm_lightning.data.statistics import logarithms
from lvm_lightning.kalman import inference, sampling, steady
from lvm_lightning.kalman.blocks import Answer, by_blocks, ends_by_blocks
from lvm_lightning.kalman.inference import GaussianStates, KalmanSmoother
from lvm_lightning.kalman.likelihood import SeriesLikelihood
from lvm_lightning.kalman.steps import Coefficients, Steps
from lvm_lightning.kalman.system import System

Cells = Callable[
    [KalmanSmoother], tuple[Tensor, Tensor]
]  # their means, without the regressors' part, and their variances


@dataclass(frozen=True)
class FittedSystem:
    """Its methods take steps in the data's units, and answer on its own scale, which may be the logarithm."""

    system: System
    log_range: Tensor  # (2, columns), as in data/statistics/logarithms.py
    coefficients: Coefficients
    ends: GaussianStates  # of the training series. The mean has a column more for each coefficient's uncertainty

    @classmethod
    def to(cls, system: System, log_range: Tensor, likelihood: SeriesLikelihood) -> Self:
        """Complete a system with the coefficients and last states of training steps that are on its scale."""
        found = likelihood.coefficients(system)
        last = [ends_by_blocks(share, system, found) for share in likelihood.shares]
        return cls(system, log_range, found, GaussianStates(*map(torch.cat, zip(*last, strict=True))))

    @property
    def logged(self) -> Tensor:
        return self.log_range[0] < self.log_range[1]

    def posterior(self, steps: Steps, after: GaussianStates | None = None) -> KalmanSmoother:
        """Filter the steps, from the states `after` if they are given."""
        system, start = self.system, None
        if after is not None:
            last = None if steps.entry is None else steps.entry[steps.places() == 0] - 1
            system = inference.continued(system, GaussianStates(after.mean[..., 0], after.covariance), last)
            start = system.at(last).A @ after.mean[..., 1:]
        return steps.on_scale(self.log_range).posterior(system, self.coefficients, start)

    def by_step(self, answer: Answer, steps: Steps, smooths: bool) -> list[Tensor]:
        return by_blocks(answer, steps.on_scale(self.log_range), self.system, self.coefficients, smooths)

    def log_densities(self, steps: Steps) -> Tensor:
        densities = self.by_step(lambda posterior, _: (posterior.log_densities(),), steps, smooths=False)[0]
        return densities + logarithms.log_jacobian(steps.x, self.log_range)

    def states(self, steps: Steps, smooths: bool) -> GaussianStates:
        if smooths and (found := steady.smoothed(steps.on_scale(self.log_range), self.system)):
            return found
        return GaussianStates(*self.by_step(lambda own, _: own.smoothed if smooths else own.filtered(), steps, smooths))

    def smoothed(self, cells: Cells, steps: Steps) -> tuple[Tensor, Tensor]:
        mean, variance = self.by_step(lambda posterior, _: cells(posterior), steps, smooths=True)
        return mean + self._regression(steps), variance

    def ahead(self, future: Steps, past: Steps | None) -> tuple[Tensor, Tensor]:
        """Forecast steps that follow `past`, or the training series."""
        posterior = self.posterior(future, self.ends if past is None else self._ends_of(past))
        mean, variance = posterior.signal(posterior.predicted_columns())
        return mean + self._regression(future), variance + posterior.system.noise_variance

    def _ends_of(self, steps: Steps) -> GaussianStates:
        return ends_by_blocks(steps.on_scale(self.log_range), self.system, self.coefficients)

    def updated(self, steps: Steps, series: list[int] | slice) -> tuple[Self, GaussianStates]:
        """Return the model with these series' ends moved on by the steps, and the steps' filtered states."""
        ends = GaussianStates(*(part.clone() for part in self.ends))
        posterior = self.posterior(steps, GaussianStates(ends.mean[series], ends.covariance[series]))
        ends.mean[series], ends.covariance[series] = posterior.ends()
        return replace(self, ends=ends), posterior.filtered()

    def draw_gaps(self, steps: Steps) -> Tensor:
        """Add to the gaps' means the errors that smoothing makes on simulated series (Durbin and Koopman, 2002)."""
        (mean, cov_sqrt), own = self.coefficients, steps.on_scale(self.log_range)
        regression = steps.design @ (mean + cov_sqrt @ mean.new_empty(cov_sqrt.shape[2]).normal_()).T
        simulated = sampling.simulate(system := self.system.at(steps.entry), steps.lengths)[1]
        found, of_simulated = (
            KalmanSmoother(system, x, steps.lengths).cells()[0]
            for x in (own.x - regression, simulated.where(~own.x.isnan(), torch.nan))
        )
        return self.in_own_units(regression + found + simulated - of_simulated)

    def in_own_units(self, x: Tensor) -> Tensor:
        return logarithms.undo(x, _for_results(self.log_range))

    def _regression(self, steps: Steps) -> Tensor:
        return steps.design @ self.coefficients.mean.T


def _for_results(ranges: Tensor) -> Tensor:
    """The tangent below a logarithm's range is there to read a later 0. A result stays positive."""
    return torch.stack([ranges[0].where(ranges[0] == ranges[1], 0), ranges[1]])


class CellPredictive(NamedTuple):
    """Cells that are Gaussian under each of some models, on that model's scale.

    The first model is the estimate. Any others are equally likely draws from the posterior, and their mixture is the
    cells' distribution.
    """

    location: Tensor  # (..., models, columns)
    variance: Tensor
    ranges: Tensor  # (2, models, columns)
    averages: bool  # the point value is the mixture's, and not the estimate's mean

    @classmethod
    def of(
        cls, models: Sequence[FittedSystem], cells: Callable[[FittedSystem], tuple[Tensor, ...]], averages: bool
    ) -> Self:
        location, variance = (torch.stack(part, -2) for part in zip(*map(cells, models), strict=True))
        return cls(location, variance, _for_results(torch.stack([model.log_range for model in models], 1)), averages)

    @classmethod
    def beside(cls, parts: Sequence[Self]) -> Self:
        location, variance, ranges = (torch.cat(own, -1) for own in zip(*(part[:3] for part in parts), strict=True))
        return cls(location, variance, ranges, parts[0].averages)

    def _mixed(self, values: Tensor) -> Tensor:
        return values[..., 1:, :] if values.shape[-2] > 1 else values

    def _has_logarithms(self) -> bool:
        return bool((self.ranges[0] < self.ranges[1]).any())

    def _moments(self) -> tuple[Tensor, Tensor]:
        ranges = self.ranges if self._has_logarithms() else self.ranges[:0]
        return logarithms.moments(self.location, self.variance.sqrt(), ranges)

    def mean(self) -> Tensor:
        """Return the point value. That of an average is its median, which one runaway candidate cannot drag."""
        return self.quantile(0) if self.averages else self._moments()[0][..., 0, :]

    def std(self) -> Tensor:
        """Return the root mean squared error of the point value."""
        mean, std = map(self._mixed, self._moments())
        return (std.square() + (mean - self.mean()[..., None, :]).square()).mean(-2).sqrt()

    def of_columns(self, columns: slice) -> Self:
        location, variance, ranges = (part[..., columns] for part in (self.location, self.variance, self.ranges))
        return self._replace(location=location, variance=variance, ranges=ranges)

    def cdf(self, x: Tensor) -> Tensor:
        """Return each cell's probability of lying below x, (..., columns)."""
        scaled = logarithms.of(x[..., None, :], self._mixed(self.ranges)) if self._has_logarithms() else x[..., None, :]
        errors = scaled - self._mixed(self.location)
        return torch.special.ndtr(errors / self._mixed(self.variance).sqrt()).nan_to_num(0).mean(-2)

    def quantile(self, z: float) -> Tensor:
        """Return the quantile at the probability that the standard normal has below z, by bisection."""
        location, std, ranges = self._mixed(self.location), self._mixed(self.variance).sqrt(), self._mixed(self.ranges)
        low, high = logarithms.undo(location + z * std, ranges).aminmax(dim=-2)
        for _ in range(50 if location.shape[-2] > 1 else 0):
            is_low = self.cdf(middle := (low + high) / 2) < 0.5 * math.erfc(-z / 2**0.5)
            low, high = middle.where(is_low, low), high.where(is_low, middle)
        return high
