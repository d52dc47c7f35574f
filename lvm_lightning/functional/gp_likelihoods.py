"""How a target y follows from a latent function f, and what follows for y where f ~ N(mean, variance).

All tensors have the shape (rows, targets), or broadcast to it.
"""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lvm_lightning.functional.densities import LOG_2PI, negative_binomial_log_prob, normal_log_prob
from lvm_lightning.functional.linalg import log_det_from_cholesky, outer

_HERMITE = np.polynomial.hermite_e.hermegauss(32)
_LEGENDRE = np.polynomial.legendre.leggauss(6)
_ROWS_AT_ONCE = 512


class Likelihood:
    """A subclass gives `log_prob` and `start`, and if it is to predict a number, `moments`."""

    is_discrete = False

    def log_prob(self, y: Tensor, f: Tensor) -> Tensor:
        raise NotImplementedError

    def start(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the centre and the width of a Gaussian in f that is roughly proportional to p(y | f)."""
        raise NotImplementedError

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

    def quantile(self, p: float, mean: Tensor, variance: Tensor) -> Tensor:
        """Return the least y whose `cdf` reaches p, by bisection between the limits of Cantelli's inequality."""
        center, *parts = self.moments(mean, variance)
        std = torch.add(*parts).sqrt()
        low, high = center - std * (1 / p - 1) ** 0.5, center + std * (p / (1 - p)) ** 0.5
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
    noise: Tensor  # a variance

    def start(self, y: Tensor) -> tuple[Tensor, Tensor]:
        return y, self.noise.sqrt().expand_as(y)

    def expected_log_prob(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return -0.5 * (((y - mean).square() + variance) / self.noise + self.noise.log() + LOG_2PI)

    def moments(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return mean, variance, self.noise.expand_as(mean)

    def predictive_log_prob(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return normal_log_prob(y, mean, 0.5 * (variance + self.noise).log())

    def joint_log_prob(self, y: Tensor, mean: Tensor, covariance: Tensor) -> Tensor:
        """Return the log density of each row's observed targets together, as (rows,)."""
        seen = (~y.isnan()).to(mean)
        matrix = (covariance + self.noise.expand_as(y).diag_embed()) * outer(seen, seen) + (1 - seen).diag_embed()
        cholesky = torch.linalg.cholesky_ex(matrix).L
        whitened = torch.linalg.solve_triangular(cholesky, (y - mean).nan_to_num()[..., None], upper=False)
        return -0.5 * (whitened.square().sum((1, 2)) + log_det_from_cholesky(cholesky) + seen.sum(1) * LOG_2PI)

    def cdf(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return torch.special.ndtr((y - mean) / (variance + self.noise).sqrt())

    def quantile(self, p: float, mean: Tensor, variance: Tensor) -> Tensor:
        return mean + torch.special.ndtri(mean.new_tensor(p)) * (variance + self.noise).sqrt()


class LogGaussian(Gaussian):
    """log y = f + noise. A fit sees the logarithms under `Gaussian`; this predicts in y's own units."""

    def moments(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        center = (mean + (variance + self.noise) / 2).exp()
        return center, center.square() * variance.expm1(), center.square() * variance.exp() * self.noise.expm1()

    def predictive_log_prob(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return super().predictive_log_prob(y.log(), mean, variance) - y.log()

    def joint_log_prob(self, y: Tensor, mean: Tensor, covariance: Tensor) -> Tensor:
        return super().joint_log_prob(y.log(), mean, covariance) - y.log().nansum(1)

    def cdf(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return super().cdf(y.log(), mean, variance)

    def quantile(self, p: float, mean: Tensor, variance: Tensor) -> Tensor:
        return super().quantile(p, mean, variance).exp()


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

    def moments(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return mean, variance, (self.noise / (1 - 2 / self.degrees_of_freedom)).expand_as(mean)


@dataclass
class Counts(Likelihood):
    """A count with the mean m = exp(offset + f), and the variance m + excess m^2.

    It is negative binomial with the shape 1 / excess, and Poisson where there is no excess.
    """

    offset: Tensor
    excess: Tensor | None = None

    is_discrete = True

    def log_prob(self, y: Tensor, f: Tensor) -> Tensor:
        log_mean = f + self.offset
        poisson = y * log_mean - log_mean.clamp(max=300).exp() - (y + 1).lgamma()
        if self.excess is None:
            return poisson
        log_shape = -self.excess.clamp(min=1e-7).log()
        return negative_binomial_log_prob(y, log_mean, log_shape).where(self.excess > 1e-7, poisson)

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
        """Beyond 1e9 the density has no digits left, and only the ratio of y to its mean matters."""
        return super().cdf(y.clamp(max=1e9), mean - (y / 1e9).clamp(min=1).log(), variance)

    def quantile(self, p: float, mean: Tensor, variance: Tensor) -> Tensor:
        """Bisect the whole numbers, up to a limit that f and the count given f each exceed with half of 1 - p."""
        rare = mean + variance.sqrt() * torch.special.ndtri(mean.new_tensor(0.5 + p / 2))
        rate, _, spread = self.moments(rare.clamp(max=300), torch.zeros_like(variance))
        low, high = torch.full_like(mean, -1), (rate + (2 * spread / (1 - p)).sqrt()).ceil()
        while (high - low > (1e-9 * high).clamp(min=1)).any():
            middle = (((low + 2) * (high + 2)).sqrt() - 2).floor().maximum(low + 1).minimum(high)
            reached = self.cdf(middle, mean, variance) >= p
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

    def mean_and_std(self, noise: bool = True) -> tuple[Tensor, Tensor]:
        """Return those of a new observation, or without `noise` of its expected value given f."""
        mean, of_function, of_noise = self.likelihood.moments(self.mean, self.variance)
        std = (of_function + of_noise if noise else of_function).sqrt()
        if self.bounds is not None:
            std = std.minimum(width := self.bounds[1] - self.bounds[0]).where(width > 0, std)
        return self._bounded(mean), std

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
