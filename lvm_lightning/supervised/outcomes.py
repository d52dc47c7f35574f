"""What follows for a target y where its latent function is f ~ N(mean, variance).

There is one way to integrate f out for each kind of value that y can take, whatever its likelihood. All tensors have
the shape (rows, targets), or broadcast to it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from lvm_lightning.core.numerics.densities import normal_log_prob
from lvm_lightning.core.numerics.linalg import log_det_from_cholesky, outer
from lvm_lightning.parts.likelihoods import Gaussian, Likelihood, hermite_rule
from lvm_lightning.supervised import heavy_tails

_LEGENDRE = np.polynomial.legendre.leggauss(6)
_LARGEST_COUNT = 1e15  # that float64 tells from the next one


@dataclass
class Outcome:
    """It integrates by quadrature."""

    likelihood: Any

    is_discrete = False
    is_positive = False

    def of_rows(self, rows: slice) -> Self:
        return replace(self, likelihood=self.likelihood.of_rows(rows))

    def moments(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return E y, the variance of E[y | f], and the mean of Var[y | f]. The last two add up to Var y."""
        return self.likelihood.expected_moments(mean, variance)

    def predictive_log_prob(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """Return log E p(y | f)."""
        f, log_weights = _nodes(mean, std := _std(mean, variance), *self.likelihood.site(y))
        return (log_weights + self.likelihood.log_prob(y, f) + normal_log_prob(f, mean, std.log())).logsumexp(0)

    def cdf(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """Return E P(Y <= y | f), integrated by parts so that only the density is needed.

        -d P(Y <= y | f) / df is p(y | f) for additive noise, and (y + 1) p(y + 1 | f) for a count.
        """
        y, factor = (y + 1, y + 1) if self.is_discrete else (y, torch.ones_like(y))
        f, log_weights = _nodes(mean, std := _std(mean, variance), *self.likelihood.site(y))
        return factor * (
            (log_weights + self.likelihood.log_prob(y, f)).exp() * torch.special.ndtr((f - mean) / std)
        ).sum(0)

    def bracket(self, p: float, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """Return limits between which the `quantile` lies. These are from Cantelli's inequality."""
        center, *parts = self.moments(mean, variance)
        std = torch.add(*parts).sqrt()
        return center - std * (1 / p - 1) ** 0.5, center + std * (p / (1 - p)) ** 0.5

    def quantile(self, p: float, mean: Tensor, variance: Tensor) -> Tensor:
        """Return the least y whose `cdf` reaches p, by bisection."""
        low, high = self.bracket(p, mean, variance)
        for _ in range(30):
            reached = self.cdf(middle := (low + high) / 2, mean, variance) >= p
            low, high = low.where(reached, middle), middle.where(reached, high)
        return high


def _std(mean: Tensor, variance: Tensor) -> Tensor:
    return variance.sqrt().maximum(1e-8 * mean.abs() + 1e-150)


@cache
def _breaks() -> tuple[np.ndarray, ...]:
    outward = np.r_[0.7, 1.5, 2.5, 4, 6, 3.0 ** np.arange(2, 10)]
    return np.array([-9, -6, -4, -2.5, -1.2, 0, 1.2, 2.5, 4, 6, 9]), np.r_[-outward, 0, outward], np.arange(1, 8) / 8


def _nodes(mean: Tensor, std: Tensor, peak: Tensor, width: Tensor) -> tuple[Tensor, Tensor]:
    """Return nodes in f and their log weights, for an integrand with two scales that may differ and lie far apart.

    The rule is Gauss-Legendre, on pieces that are short near the mean, near the likelihood's peak, and between them.
    """
    of_normal, of_peak, between = (mean.new_tensor(part)[:, None, None] for part in _breaks())
    ends = torch.cat([mean + std * of_normal, peak + width * of_peak, mean + (peak - mean) * between]).sort(0).values
    nodes, weights = (mean.new_tensor(part)[:, None, None, None] for part in _LEGENDRE)
    half = ends.diff(dim=0) / 2
    return (ends[:-1] + half * (1 + nodes)).flatten(0, 1), (half.log() + weights.log()).flatten(0, 1)


@dataclass
class GaussianOutcome(Outcome):
    """A prediction's error has heavy tails with the probability `heavy_tail_share`, at the same variance."""

    likelihood: Gaussian
    heavy_tail_share: float = 0.0

    @property
    def noise(self) -> Tensor:
        return self.likelihood.noise_variance

    def predictive_log_prob(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        total = variance + self.noise
        return heavy_tails.log_prob((y - mean).square() / total, total.log(), y.new_ones(()), self.heavy_tail_share)

    def joint_log_prob(self, y: Tensor, mean: Tensor, covariance: Tensor) -> Tensor:
        """Return the log density of each row's observed targets together, as (rows,)."""
        seen = (~y.isnan()).to(mean)
        matrix = (covariance + self.noise.expand_as(y).diag_embed()) * outer(seen, seen) + (1 - seen).diag_embed()
        cholesky = torch.linalg.cholesky_ex(matrix).L
        whitened = torch.linalg.solve_triangular(cholesky, (y - mean).nan_to_num()[..., None], upper=False)
        distance, log_det = whitened.square().sum((1, 2)), log_det_from_cholesky(cholesky)
        return heavy_tails.log_prob(distance, log_det, seen.sum(1), self.heavy_tail_share)

    def cdf(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return heavy_tails.cdf((y - mean) / (variance + self.noise).sqrt(), self.heavy_tail_share)

    def quantile(self, p: float, mean: Tensor, variance: Tensor) -> Tensor:
        return mean + heavy_tails.quantile(p, self.heavy_tail_share) * (variance + self.noise).sqrt()

    def bracket(self, p: float, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        return (quantile := self.quantile(p, mean, variance)), quantile


class LogGaussianOutcome(GaussianOutcome):
    """log y = f + noise. A fit sees the logarithms as Gaussian; this predicts in y's own units."""

    is_positive = True

    def moments(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        center = (mean + (variance + self.noise) / 2).exp()
        return center, center.square() * variance.expm1(), center.square() * variance.exp() * self.noise.expm1()

    def moments_below(self, ceiling: Tensor, mean: Tensor, variance: Tensor, noise: bool) -> tuple[Tensor, Tensor]:
        """Return the mean of min(y, ceiling), and its variance, or without `noise` that of min(E[y | f], ceiling).

        Where f is uncertain, y's own mean comes from values far above the ceiling, and lies far above most draws.
        """
        center, spread = _censored_lognormal(mean, variance + self.noise, ceiling)
        return center, spread if noise else _censored_lognormal(mean + self.noise / 2, variance, ceiling)[1]

    def predictive_log_prob(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return super().predictive_log_prob(y.log(), mean, variance) - y.log()

    def joint_log_prob(self, y: Tensor, mean: Tensor, covariance: Tensor) -> Tensor:
        return super().joint_log_prob(y.log(), mean, covariance) - y.log().nansum(1)

    def cdf(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return super().cdf(y.log(), mean, variance)

    def quantile(self, p: float, mean: Tensor, variance: Tensor) -> Tensor:
        return super().quantile(p, mean, variance).exp()


def _censored_lognormal(mean: Tensor, variance: Tensor, ceiling: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and variance of min(exp(z), ceiling), for z ~ N(mean, variance)."""
    std, top = variance.sqrt().clamp(min=1e-150), ceiling.log().clamp(max=700)
    room = ((top - mean) / std).clamp(-1e6, 1e6)
    # These are the logarithms of E min(...)^k / exp(k mean).
    first, second = (
        torch.logaddexp(
            k**2 * variance / 2 + torch.special.log_ndtr(room - k * std),
            k * (top - mean) + torch.special.log_ndtr(-room),
        )
        for k in (1, 2)
    )
    center = (mean + first).exp()
    return center, center.square() * (second - 2 * first).expm1().clamp(min=0)


class RealOutcome(Outcome):
    """y = f + noise. The quadrature is about the function's mean, since its nodes would be rounded away far from 0."""

    def predictive_log_prob(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return super().predictive_log_prob(y - mean, torch.zeros_like(mean), self._resolved(variance))

    def cdf(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return super().cdf(y - mean, torch.zeros_like(mean), self._resolved(variance))

    def _resolved(self, variance: Tensor) -> Tensor:
        return variance.maximum(1e-16 * self.likelihood.noise_variance)


class CountOutcome(Outcome):
    is_discrete = True

    def cdf(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """Beyond the largest count, only the ratio of y to its mean matters."""
        return super().cdf(y.clamp(max=_LARGEST_COUNT), mean - (y / _LARGEST_COUNT).clamp(min=1).log(), variance)

    def bracket(self, p: float, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """The upper limit is one that f and the count given f each exceed with half of 1 - p."""
        rare = mean + variance.sqrt() * torch.special.ndtri(mean.new_tensor(0.5 + p / 2))
        rate, _, spread = self.moments(rare.clamp(max=300), torch.zeros_like(variance))
        return torch.full_like(mean, -1), (rate + (2 * spread / (1 - p)).sqrt()).ceil()

    def quantile(self, p: float, mean: Tensor, variance: Tensor) -> Tensor:
        return least_count(lambda y: self.cdf(y, mean, variance), p, *self.bracket(p, mean, variance))


def least_count(cdf: Callable[[Tensor], Tensor], p: float, low: Tensor, high: Tensor) -> Tensor:
    """Return the least whole number above `low` whose cdf reaches p, by bisection."""
    while (is_open := high - low > (1e-9 * high).clamp(min=1)).any():
        middle = (((low + 2) * (high + 2)).sqrt() - 2).floor().maximum(low + 1).minimum(high).where(is_open, high)
        reached = (cdf(middle) >= p) | ~is_open
        low, high = low.where(reached, middle), middle.where(reached, high)
    return high


@dataclass
class LevelOutcome(Outcome):
    """y is one of a few rising `values`."""

    values: Tensor

    is_discrete = True

    def _chances(self, mean: Tensor, variance: Tensor) -> Tensor:
        """Return each level's probability, as (rows, 1, levels)."""
        levels = (self.predictive_log_prob(value.expand_as(mean), mean, variance) for value in self.values)
        return torch.stack(list(levels), -1).softmax(-1)

    def moments(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        center = (chances := self._chances(mean, variance.expand_as(mean))) @ self.values
        total = (chances * (self.values - center[..., None]).square()).sum(-1)
        f, weights = hermite_rule(mean, variance)
        of_function = (weights * (self.likelihood.log_chances(f).exp() @ self.values - center).square()).sum(0)
        return center, of_function.minimum(total), (total - of_function).clamp(min=0)

    def cdf(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return (self._chances(mean, variance) * (self.values <= y[..., None])).sum(-1)

    def quantile(self, p: float, mean: Tensor, variance: Tensor) -> Tensor:
        return self.values[(self._chances(mean, variance).cumsum(-1)[..., :-1] < p).sum(-1)]


def outcome_of(likelihood: Likelihood, values: Tensor | None = None) -> Outcome:
    if isinstance(likelihood, Gaussian):
        return GaussianOutcome(likelihood)
    if values is not None:
        return LevelOutcome(likelihood, values)
    return CountOutcome(likelihood) if likelihood.support == "count" else RealOutcome(likelihood)
