"""How a target y follows from a latent function f, and what follows for y where f ~ N(mean, variance).

All tensors have the shape (rows, targets), or broadcast to it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lvm_lightning.core.numerics.densities import LOG_2PI, normal_log_prob
from lvm_lightning.core.numerics.linalg import log_det_from_cholesky, outer
from lvm_lightning.parts.counts import negative_binomial_log_prob, poisson_log_prob
from lvm_lightning.supervised import heavy_tails

_HERMITE = np.polynomial.hermite_e.hermegauss(32)
_LEGENDRE = np.polynomial.legendre.leggauss(6)
_ROWS_AT_ONCE = 512
_REACH = 3  # standard deviations
_LARGEST_COUNT = 1e15  # that float64 tells from the next one


class Likelihood:
    """A subclass gives `log_prob` and `start`, and if it is to predict a number, `moments`."""

    is_discrete = False
    is_positive = False

    def log_prob(self, y: Tensor, f: Tensor) -> Tensor:
        raise NotImplementedError

    def start(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the centre and the width of a Gaussian in f that is roughly proportional to p(y | f)."""
        raise NotImplementedError

    def first_site(self, y: Tensor, prior_variance: Tensor) -> tuple[Tensor, Tensor]:
        """Return the centre and the width of the Gaussian that stands for p(y | f) before anything is known of f."""
        return self.start(y)

    def expected_log_prob(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """Return E log p(y | f), by Gauss-Hermite quadrature."""
        nodes, weights = (mean.new_tensor(part)[:, None, None] for part in _HERMITE)
        return (weights * self.log_prob(y, mean + variance.sqrt() * nodes)).sum(0) / math.sqrt(2 * math.pi)

    def moments(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return E y, the variance of E[y | f], and the mean of Var[y | f]. The last two add up to Var y."""
        raise NotImplementedError

    def predictive_log_prob(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """Return log E p(y | f)."""
        f, log_weights = _nodes(mean, std := _std(mean, variance), *self.start(y))
        return (log_weights + self.log_prob(y, f) + normal_log_prob(f, mean, std.log())).logsumexp(0)

    def cdf(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """Return E P(Y <= y | f), integrated by parts so that only the density is needed.

        -d P(Y <= y | f) / df is p(y | f) for additive noise, and (y + 1) p(y + 1 | f) for a count.
        """
        y, factor = (y + 1, y + 1) if self.is_discrete else (y, torch.ones_like(y))
        f, log_weights = _nodes(mean, std := _std(mean, variance), *self.start(y))
        return factor * ((log_weights + self.log_prob(y, f)).exp() * torch.special.ndtr((f - mean) / std)).sum(0)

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
class Gaussian(Likelihood):
    """A prediction's error has heavy tails with the probability `heavy_tail_share`, at the same variance."""

    noise: Tensor  # a variance
    heavy_tail_share: float = 0.0

    def start(self, y: Tensor) -> tuple[Tensor, Tensor]:
        return y, self.noise.sqrt().expand_as(y)

    def expected_log_prob(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return -0.5 * (((y - mean).square() + variance) / self.noise + self.noise.log() + LOG_2PI)

    def moments(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return mean, variance, self.noise.expand_as(mean)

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


class LogGaussian(Gaussian):
    """log y = f + noise. A fit sees the logarithms under `Gaussian`; this predicts in y's own units."""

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


@dataclass
class StudentT(Likelihood):
    noise: Tensor  # the squared scale
    degrees_of_freedom: Tensor  # over 2

    def log_prob(self, y: Tensor, f: Tensor) -> Tensor:
        half, spread = self.degrees_of_freedom / 2, self.degrees_of_freedom * self.noise
        constant = (half + 0.5).lgamma() - half.lgamma() - 0.5 * (math.pi * spread).log()
        return constant - (half + 0.5) * ((y - f).square() / spread + 1).log()

    def start(self, y: Tensor) -> tuple[Tensor, Tensor]:
        return y, self.noise.sqrt().expand_as(y)

    def first_site(self, y: Tensor, prior_variance: Tensor) -> tuple[Tensor, Tensor]:
        """A target that the prior puts out of reach pulls the less, the further out it is."""
        distance = y.square() / (_REACH**2 * (prior_variance + self.noise))
        return y, self.noise.sqrt() * (1 + distance.clamp(max=1e100))

    def moments(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return mean, variance, (self.noise / (1 - 2 / self.degrees_of_freedom)).expand_as(mean)

    # The quadrature is about the function's mean, since its nodes would be rounded away far from 0.

    def predictive_log_prob(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return super().predictive_log_prob(y - mean, torch.zeros_like(mean), self._resolved(variance))

    def cdf(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return super().cdf(y - mean, torch.zeros_like(mean), self._resolved(variance))

    def _resolved(self, variance: Tensor) -> Tensor:
        return variance.maximum(1e-16 * self.noise)


@dataclass
class Counts(Likelihood):
    """A count with the mean m = exp(offset + f), and the variance m + excess m^2.

    It is negative binomial with the shape 1 / excess, and Poisson where there is no excess.
    """

    offset: Tensor
    excess: Tensor | None = None

    is_discrete = True

    def log_prob(self, y: Tensor, f: Tensor) -> Tensor:
        if self.excess is None:
            return poisson_log_prob(y, f + self.offset)
        return negative_binomial_log_prob(y, f + self.offset, 1 / self.excess.clamp(min=1e-30))

    def start(self, y: Tensor) -> tuple[Tensor, Tensor]:
        return (y + 0.5).log() - self.offset, (1 / (y + 0.5) + (0 if self.excess is None else self.excess)).sqrt()

    def expected_log_prob(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        if self.excess is None:
            return self.log_prob(y, mean + variance / 2) - y * variance / 2
        return super().expected_log_prob(y, mean, variance)

    def moments(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rate = (self.offset + mean + variance / 2).exp()
        more = 0 if self.excess is None else rate.square() * variance.exp() * self.excess
        return rate, rate.square() * variance.expm1(), rate + more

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


class Bernoulli(Likelihood):
    def log_prob(self, y: Tensor, f: Tensor) -> Tensor:
        return F.logsigmoid((2 * y - 1) * f)

    def start(self, y: Tensor) -> tuple[Tensor, Tensor]:
        return 4 * y - 2, torch.full_like(y, 2)


class Predictive(NamedTuple):
    """The distribution of each row's targets: f ~ N(mean, covariance), and y | f from the likelihood."""

    likelihood: Likelihood
    mean: Tensor  # (rows, targets)
    covariance: Tensor  # (rows, targets, targets)
    bounds: Tensor | None = None  # (2, targets); means and limits are kept within them

    @classmethod
    def independent(cls, likelihood: Likelihood, mean: Tensor, variance: Tensor) -> Self:
        return cls(likelihood, mean, variance.diag_embed())

    @property
    def variance(self) -> Tensor:
        return self.covariance.diagonal(dim1=1, dim2=2)

    @property
    def is_gaussian(self) -> bool:
        """Whether its mean and standard deviation imply its usual limits."""
        return type(self.likelihood) is Gaussian

    def within(self, bounds: Tensor) -> Self:
        return self._replace(bounds=bounds)

    def moments(self, noise: bool = True) -> tuple[Tensor, Tensor]:
        """Return the mean and variance of a new observation, or without `noise` of its expected value given f."""
        if isinstance(self.likelihood, LogGaussian) and self.bounds is not None and self.bounds[1].isfinite().any():
            return self.likelihood.moments_below(self.bounds[1], self.mean, self.variance, noise)
        mean, of_function, of_noise = self.likelihood.moments(self.mean, self.variance)
        return mean, of_function + of_noise if noise else of_function

    def mean_and_std(self, noise: bool = True) -> tuple[Tensor, Tensor]:
        return bounded(*self.moments(noise), self.bounds)

    def _bounded(self, values: Tensor) -> Tensor:
        return values if self.bounds is None else values.clamp(*self.bounds)

    def log_prob(self, y: Tensor) -> Tensor:
        """Return the log density or probability of each row's observed targets, as (rows,)."""
        if isinstance(self.likelihood, Gaussian) and y.shape[1] > 1:
            return self.likelihood.joint_log_prob(y, self.mean, self.covariance)
        return self._by_rows("predictive_log_prob", y)[:, 0]

    def cdf(self, y: Tensor) -> Tensor:
        return self._by_rows("cdf", y)

    def interval(self, level: float) -> tuple[Tensor, Tensor]:
        """Return the limits that leave the probability (1 - level) / 2 on either side."""
        lower, upper = (self._bounded(self._by_rows("quantile", 0.5 + side * level / 2)) for side in (-1, 1))
        return lower, upper

    def _by_rows(self, method: str, argument: Tensor | float) -> Tensor:
        """Call the likelihood on a few rows at a time, since each row takes hundreds of nodes."""
        if isinstance(self.likelihood, Gaussian):
            return getattr(self.likelihood, method)(argument, self.mean, self.variance)

        def of(value: Any, rows: slice) -> Any:
            return value[rows] if isinstance(value, Tensor) and value.ndim == 2 and len(value) > 1 else value

        parts = []
        for rows in (slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(self.mean), _ROWS_AT_ONCE)):
            own = replace(self.likelihood, **{k: of(v, rows) for k, v in vars(self.likelihood).items()})  # type: ignore[type-var]
            parts.append(getattr(own, method)(of(argument, rows), self.mean[rows], self.variance[rows]))
        return torch.cat(parts)


def bounded(mean: Tensor, variance: Tensor, bounds: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return a mean and a standard deviation that the bounds (2, targets) allow."""
    if bounds is None:
        return mean, variance.sqrt()
    std, width = variance.sqrt(), bounds[1] - bounds[0]
    return mean.clamp(*bounds), std.minimum(width).where(width > 0, std)
