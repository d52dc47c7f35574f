"""The weak prior of the hyperparameters that the user has neither held nor given a prior."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor


class Weak(NamedTuple):
    """A positive hyperparameter's prior. The scales are those of its logarithm, on either side of the centre."""

    center: float = 1.0  # as a multiple of the starting value
    scale_below: float = 1.0
    scale_above: float = 1.0


# The starting values follow the data: the target's variance, a tenth of that for the noise, and an input's spread times
# the root of the inputs' number. The inputs may explain next to nothing, so the variance has a long lower tail.
Kinds = Mapping[str, Weak]
OF_NUMBERS: Kinds = {
    "variance": Weak(0.25, 7, 2),
    "noise_variance": Weak(2, 1.5, 1.5),
    "lengthscale": Weak(2),
    "shape": Weak(1, 2, 2),
}
OF_CLASSES: Kinds = {**OF_NUMBERS, "variance": Weak(1, 2, 2)}  # log-odds have a scale of their own, so more is known
_APART = 1.0  # the scale of a lengthscale's logarithm about the mean of those in its kernel


class Group(NamedTuple):
    """Some hyperparameters of one kind, which are tied loosely if they are a kernel's lengthscales."""

    at: slice  # in theta
    prior: Weak
    is_tied: bool

    @classmethod
    def of(cls, kinds: Kinds, name: str, at: slice, has_given_start: bool) -> Self:
        prior = kinds.get(name, Weak())
        return cls(at, prior._replace(center=1.0) if has_given_start else prior, name == "lengthscale")


def log_density(groups: Sequence[Group], theta: Tensor) -> Tensor:
    """Return the log density of theta (..., size), less that at its mode.

    Each logarithm z, in its scale, has the hyperbolic density exp(-sqrt(1 + z^2)). That is Gaussian near 0 and has
    exponential tails, so data that call for no noise, or for an input that does not matter, can have their way.
    """
    scaled = []
    for at, (center, below, above), is_tied in groups:
        own = theta[..., at] - math.log(center)
        if is_tied:
            scaled.append((own - (mean := own.mean(-1, keepdim=True))) / _APART)
            own = mean
        scaled.append(own / below if below == above else torch.where(own < 0, own / below, own / above))
    return (1 - (1 + torch.cat(scaled, -1).square()).sqrt()).sum(-1)
