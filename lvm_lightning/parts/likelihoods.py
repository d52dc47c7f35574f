"""The likelihood p(y | f) of one cell, given a latent predictor f.

A VAE's decoder, a factor model's W z and a Gaussian process's function all serve as f. A likelihood holds tensors that
broadcast against y and f, and learns nothing: each model keeps those parameters in its own way.
"""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, distributions
from torch.distributions import Distribution

from lvm_lightning._options import OptionError
from lvm_lightning._registry import Registry
from lvm_lightning.core.numerics.densities import LOG_2PI
from lvm_lightning.parts import counts, graded

LIKELIHOODS: Registry[type["Likelihood"]] = Registry("likelihood")

_HERMITE = np.polynomial.hermite_e.hermegauss(32)
_NUDGE = 1e-4  # of f, for derivatives by differences


class Likelihood:
    """The base of all likelihoods. A subclass gives `distribution(f)`, and a new `name` by which models can use it.

    Attributes
    ----------
    name : str
        What `likelihood=` calls it.
    support : {"real", "count"}
        A real cell is f plus noise, whose squared scale is `self.noise_variance`. A count has the mean exp(f), and is
        Poisson at a rate that may vary about that.
    starts : dict of str to float
        Further positive parameters with their starting values. The model learns them, and sets them as attributes.

    Examples
    --------
    >>> import torch
    >>> class Laplace(Likelihood):
    ...     name = "laplace"
    ...
    ...     def distribution(self, f):
    ...         return torch.distributions.Laplace(f, self.noise_variance.sqrt())
    """

    name: ClassVar[str]
    support: ClassVar[Literal["real", "count", "binary", "ordinal", "categorical"]] = "real"
    starts: ClassVar[dict[str, float]] = {}
    least: ClassVar[dict[str, float]] = {}  # of those that must stay further from 0

    noise_variance: Tensor

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            LIKELIHOODS.add(cls.name, cls)

    def __init__(self, **parameters: Tensor) -> None:
        vars(self).update(parameters)

    def distribution(self, f: Tensor) -> Distribution:
        """Return p(y | f) as a distribution of single cells."""
        raise NotImplementedError

    def log_prob(self, y: Tensor, f: Tensor) -> Tensor:
        return self.distribution(f).log_prob(y)

    def sample(self, f: Tensor) -> Tensor:
        return self.distribution(f).sample().to(f)

    def moments(self, f: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and variance of y."""
        return (given := self.distribution(f)).mean, given.variance

    def log_chances(self, f: Tensor) -> Tensor:
        """Where y has a few levels, return log P of each on a further axis."""
        raise NotImplementedError

    def site(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the centre and the width of a Gaussian in f that is roughly proportional to p(y | f)."""
        if self.support == "real":
            return y, self.noise_variance.sqrt().expand_as(y)
        mean, variance = self.moments(center := (y + 0.5).log())
        return center, variance.sqrt() / mean

    def first_site(self, y: Tensor, prior_variance: Tensor) -> tuple[Tensor, Tensor]:
        """Return the `site` that stands for p(y | f) before anything is known of f."""
        return self.site(y)

    def inverse_information(self, f: Tensor) -> Tensor:
        """Return the variance with which one cell measures f."""
        mean, variance = self.moments(f)
        return variance if self.support == "real" else variance / mean.square()

    def slope_and_curvature(self, y: Tensor, f: Tensor) -> tuple[Tensor, Tensor]:
        """Return d log p / df, and for Newton's steps a curvature that is not negative."""
        below, at, above = (self.log_prob(y, f + side * _NUDGE) for side in (-1, 0, 1))
        return (above - below) / (2 * _NUDGE), ((2 * at - above - below) / _NUDGE**2).clamp(min=0)

    def expected_log_prob(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """Return E log p(y | f) for f ~ N(mean, variance)."""
        f, weights = hermite_rule(mean, variance)
        return (weights * self.log_prob(y, f)).sum(0)

    def expected_moments(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For such an f, return E y, the variance of E[y | f], and the mean of Var[y | f]."""
        f, weights = hermite_rule(mean, variance)
        means, variances = self.moments(f)
        center = (weights * means).sum(0)
        return center, (weights * (means - center).square()).sum(0), (weights * variances).sum(0)

    def widened(self, variance: Tensor) -> "Likelihood":
        """Return the likelihood where f has this much noise of its own, if it can say."""
        return self

    def of_rows(self, rows: slice) -> Self:
        """Return the likelihood of some rows, where a parameter (rows, columns) differs between them."""
        other = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, Likelihood):
                setattr(other, name, value.of_rows(rows))
            elif isinstance(value, Tensor) and value.ndim == 2 and len(value) > 1:
                setattr(other, name, value[rows])
        return other


def likelihood_named(name: str, supports: tuple[str, ...], others: tuple[str, ...] = ()) -> type[Likelihood]:
    """Return the class of the option `likelihood`. A model takes those of some `supports`, and its own `others`."""
    taken = [own for own, kind in LIKELIHOODS.items() if kind.support in supports]
    if name not in taken:
        *first, last = map(repr, dict.fromkeys([*others, *taken]))
        raise OptionError("likelihood", f"cannot be {name!r}: it should be {', '.join(first)} or {last}.")
    return LIKELIHOODS[name]


def free_starts(kind: type[Likelihood]) -> dict[str, float]:
    """Return where the further parameters start, on the logarithmic scale on which a model learns them."""
    return {f"log_{name}": math.log(start - kind.least.get(name, 0)) for name, start in kind.starts.items()}


def of_free(kind: type[Likelihood], free: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the further parameters, given their values on that scale."""
    return {name: kind.least.get(name, 0) + free[f"log_{name}"].exp() for name in kind.starts}


def hermite_rule(mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """Return the points and weights of Gauss-Hermite quadrature, on a new first axis."""
    nodes, weights = (mean.new_tensor(part).view(-1, *[1] * mean.ndim) for part in _HERMITE)
    return mean + variance.sqrt() * nodes, weights / math.sqrt(2 * math.pi)


@dataclass
class Gaussian(Likelihood):
    name = "gaussian"

    noise_variance: Tensor

    def distribution(self, f: Tensor) -> Distribution:
        return distributions.Normal(f, self.noise_variance.sqrt(), validate_args=False)

    def log_prob(self, y: Tensor, f: Tensor) -> Tensor:
        return (y - f).square() * (-0.5 / self.noise_variance) - 0.5 * (self.noise_variance.log() + LOG_2PI)

    def sample(self, f: Tensor) -> Tensor:
        return f + self.noise_variance.sqrt() * torch.randn_like(f)

    def moments(self, f: Tensor) -> tuple[Tensor, Tensor]:
        return f, self.noise_variance.expand_as(f)

    def slope_and_curvature(self, y: Tensor, f: Tensor) -> tuple[Tensor, Tensor]:
        return (y - f) / self.noise_variance, (1 / self.noise_variance).expand_as(f)

    def expected_log_prob(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return self.log_prob(y, mean) - 0.5 * variance / self.noise_variance

    def expected_moments(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return mean, variance, self.noise_variance.expand_as(mean)


@dataclass
class StudentT(Likelihood):
    name = "student_t"
    starts: ClassVar[dict[str, float]] = {"degrees_of_freedom": 4.0}
    least: ClassVar[dict[str, float]] = {"degrees_of_freedom": 2.1}  # a variance needs more than 2

    noise_variance: Tensor  # the squared scale
    degrees_of_freedom: Tensor

    def distribution(self, f: Tensor) -> Distribution:
        return distributions.StudentT(self.degrees_of_freedom, f, self.noise_variance.sqrt(), validate_args=False)

    def log_prob(self, y: Tensor, f: Tensor) -> Tensor:
        half, spread = self.degrees_of_freedom / 2, self.degrees_of_freedom * self.noise_variance
        constant = (half + 0.5).lgamma() - half.lgamma() - 0.5 * (math.pi * spread).log()
        return constant - (half + 0.5) * ((y - f).square() / spread + 1).log()

    def moments(self, f: Tensor) -> tuple[Tensor, Tensor]:
        return f, (self.noise_variance / (1 - 2 / self.degrees_of_freedom)).expand_as(f)

    def first_site(self, y: Tensor, prior_variance: Tensor) -> tuple[Tensor, Tensor]:
        """A cell that is beyond three of the prior's standard deviations pulls the less, the further out it is."""
        distance = y.square() / (9 * (prior_variance + self.noise_variance))
        return y, self.noise_variance.sqrt() * (1 + distance.clamp(max=1e100))

    def inverse_information(self, f: Tensor) -> Tensor:
        return (self.noise_variance * (self.degrees_of_freedom + 3) / (self.degrees_of_freedom + 1)).expand_as(f)

    def slope_and_curvature(self, y: Tensor, f: Tensor) -> tuple[Tensor, Tensor]:
        """The curvature is the weight of iteratively reweighted least squares."""
        weight = (self.degrees_of_freedom + 1) / (self.degrees_of_freedom * self.noise_variance + (y - f).square())
        return weight * (y - f), weight

    def expected_moments(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return mean, variance, self.moments(mean)[1]


class GammaPoisson(Likelihood):
    """A count with the mean m = exp(f) and the variance m + m^2 / shape. Without a shape it is Poisson."""

    support = "count"
    shape: Any = None

    @property
    def _excess(self) -> Any:
        return 0.0 if self.shape is None else 1 / self.shape

    def half_deviance(self, y: Tensor, f: Tensor) -> Tensor:
        """Return the part of -log p(y | f) that depends on f."""
        raise NotImplementedError

    def log_prob(self, y: Tensor, f: Tensor) -> Tensor:
        return counts.saturated_log_prob(y, self.shape) - self.half_deviance(y, f)

    def sample(self, f: Tensor) -> Tensor:
        if self.shape is None:
            return torch.poisson(f.exp())
        shape = self.shape.expand_as(f)
        return torch.poisson(f.exp() * distributions.Gamma(shape, shape).sample())

    def moments(self, f: Tensor) -> tuple[Tensor, Tensor]:
        return (mean := f.exp()), mean + mean.square() * self._excess

    def site(self, y: Tensor) -> tuple[Tensor, Tensor]:
        return (y + 0.5).log(), (1 / (y + 0.5) + self._excess).sqrt()

    def inverse_information(self, f: Tensor) -> Tensor:
        return torch.exp(-f) + self._excess

    def slope_and_curvature(self, y: Tensor, f: Tensor) -> tuple[Tensor, Tensor]:
        damping = 1 + (mean := f.exp()) * self._excess
        return (y - mean) / damping, mean * (1 + y * self._excess) / damping.square()

    def expected_moments(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rate = (mean + variance / 2).exp()
        more = 0 if self.shape is None else rate.square() * variance.exp() / self.shape
        return rate, rate.square() * variance.expm1(), rate + more

    def widened(self, variance: Tensor) -> Likelihood:
        return NegativeBinomial(1 / (self._excess + variance).clamp(min=1e-30))


class Poisson(GammaPoisson):
    name = "poisson"

    def distribution(self, f: Tensor) -> Distribution:
        return distributions.Poisson(f.exp(), validate_args=False)

    def half_deviance(self, y: Tensor, f: Tensor) -> Tensor:
        return counts.poisson_half_deviance(y, f)

    def expected_log_prob(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return self.log_prob(y, mean + variance / 2) - y * variance / 2


class NegativeBinomial(GammaPoisson):
    name = "negative_binomial"
    starts: ClassVar[dict[str, float]] = {"shape": 4.0}

    def __init__(self, shape: Tensor) -> None:
        self.shape = shape

    def distribution(self, f: Tensor) -> Distribution:
        return distributions.NegativeBinomial(self.shape, logits=f - self.shape.log(), validate_args=False)

    def half_deviance(self, y: Tensor, f: Tensor) -> Tensor:
        return counts.negative_binomial_half_deviance(y, f, self.shape)


class Bernoulli(Likelihood):
    """f is the logit of a 1."""

    name, support = "bernoulli", "binary"

    def distribution(self, f: Tensor) -> Distribution:
        return distributions.Bernoulli(logits=f, validate_args=False)

    def log_prob(self, y: Tensor, f: Tensor) -> Tensor:
        return F.logsigmoid(f * (2 * y - 1))

    def log_chances(self, f: Tensor) -> Tensor:
        return F.logsigmoid(torch.stack([-f, f], -1))

    def site(self, y: Tensor) -> tuple[Tensor, Tensor]:
        return 4 * y - 2, torch.full_like(y, 2)

    def slope_and_curvature(self, y: Tensor, f: Tensor) -> tuple[Tensor, Tensor]:
        return y - (chance := f.sigmoid()), chance * (1 - chance)


@dataclass
class Categorical(Likelihood):
    """y is a category's position, and f has a logit for each on a further axis."""

    name, support = "categorical", "categorical"

    def distribution(self, f: Tensor) -> Distribution:
        return distributions.Categorical(logits=self.log_chances(f), validate_args=False)

    def log_prob(self, y: Tensor, f: Tensor) -> Tensor:
        return (self.log_chances(f) * (y[..., None] == torch.arange(f.shape[-1], device=f.device))).sum(-1)

    def log_chances(self, f: Tensor) -> Tensor:
        return f.log_softmax(-1)

    def inverse_information(self, f: Tensor) -> Tensor:
        return torch.exp(-self.log_chances(f))


@dataclass
class Ordinal(Likelihood):
    """The graded response of parts/graded.py: y is an answer's position, and P(y > k) = sigmoid(f + intercept k)."""

    name, support = "ordinal", "ordinal"

    intercepts: Tensor  # (columns, levels - 1), falling

    def distribution(self, f: Tensor) -> Distribution:
        return distributions.Categorical(logits=self.log_chances(f), validate_args=False)

    def log_prob(self, y: Tensor, f: Tensor) -> Tensor:
        return graded.log_prob(y, f, self.intercepts)

    def sample(self, f: Tensor) -> Tensor:
        return graded.sample(f, self.intercepts)

    def log_chances(self, f: Tensor) -> Tensor:
        return graded.log_chances(f, self.intercepts)

    def site(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """An answer at either end is placed two logits beyond its one threshold, as a Bernoulli's is."""
        upper, lower = graded.edges_of(y, self.intercepts)
        upper, lower = upper.where(upper < graded.FAR, lower + 4), lower.where(lower > -graded.FAR, upper - 4)
        return -(upper + lower) / 2, torch.full_like(y, 2)

    def inverse_information(self, f: Tensor) -> Tensor:
        """The information is McCullagh's (1980), about the location of a logistic that is cut into levels."""
        return 3 / (1 - torch.exp(3 * self.log_chances(f)).sum(-1)).clamp(min=1e-30)

    def slope_and_curvature(self, y: Tensor, f: Tensor) -> tuple[Tensor, Tensor]:
        p, q = ((f + edge).sigmoid() for edge in graded.edges_of(y, self.intercepts))
        return 1 - p - q, p * (1 - p) + q * (1 - q)


@dataclass
class Nominal(Categorical):
    """Bock's (1972) model of unordered categories: the logit of category k is score_k f + intercept_k."""

    scores: Tensor  # (columns, levels)
    intercepts: Tensor

    def log_chances(self, f: Tensor) -> Tensor:
        return (f[..., None] * self.scores + self.intercepts).log_softmax(-1)

    def log_prob(self, y: Tensor, f: Tensor) -> Tensor:
        return (self.log_chances(f) * (y[..., None] == torch.arange(self.scores.shape[1], device=f.device))).sum(-1)

    def slope_and_curvature(self, y: Tensor, f: Tensor) -> tuple[Tensor, Tensor]:
        chances = self.log_chances(f).exp()
        mean = (chances * self.scores).sum(-1)
        return self.scores.T.gather(0, y.long()) - mean, (chances * self.scores.square()).sum(-1) - mean.square()


class ByColumn(Likelihood):
    """Several likelihoods, each for some positions on the last axis of y and f."""

    def __init__(self, *parts: tuple[Tensor, Likelihood]) -> None:
        self.parts = [(at, own) for at, own in parts if len(at)]
        self.order = torch.cat([at for at, _ in parts]).argsort()

    def _each(self, method: str, *tensors: Tensor, axis: int = -1) -> Any:
        results = [getattr(own, method)(*(part[..., at] for part in tensors)) for at, own in self.parts]
        if isinstance(results[0], Tensor):
            return torch.cat(results, axis).index_select(axis, self.order)
        return tuple(torch.cat(own, -1)[..., self.order] for own in zip(*results, strict=True))

    def log_prob(self, y: Tensor, f: Tensor) -> Tensor:
        return self._each("log_prob", y, f)

    def sample(self, f: Tensor) -> Tensor:
        return self._each("sample", f)

    def moments(self, f: Tensor) -> tuple[Tensor, Tensor]:
        return self._each("moments", f)

    def log_chances(self, f: Tensor) -> Tensor:
        return self._each("log_chances", f, axis=-2)

    def site(self, y: Tensor) -> tuple[Tensor, Tensor]:
        return self._each("site", y)

    def slope_and_curvature(self, y: Tensor, f: Tensor) -> tuple[Tensor, Tensor]:
        return self._each("slope_and_curvature", y, f)
