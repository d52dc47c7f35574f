"""The weak prior of the hyperparameters that the user has neither held nor given a prior."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# Each kind's median as a multiple of its starting value, and the scale of its logarithm. The starting values follow
# the data: the target's variance, a tenth of that for the noise, and an input's spread times the root of their number.
Kinds = Mapping[str, tuple[float, float]]
OF_NUMBERS: Kinds = {"variance": (0.25, 4), "noise_variance": (2, 1.5), "lengthscale": (2, 1), "shape": (1, 1.5)}
OF_CLASSES: Kinds = {**OF_NUMBERS, "variance": (1, 2)}  # log-odds have a scale of their own, so more is known
_OTHERS = (1.0, 1.0)
_APART = 1.0  # the scale of a lengthscale's logarithm about the mean of those in its kernel


@dataclass(frozen=True)
class Group:
    """Some hyperparameters of one kind, which are tied loosely if they are a kernel's lengthscales."""

    at: slice  # in theta
    center: float
    scale: float
    is_tied: bool

    @classmethod
    def of(cls, kinds: Kinds, name: str, at: slice, has_given_start: bool) -> "Group":
        factor, scale = kinds.get(name, _OTHERS)
        return cls(at, 0.0 if has_given_start else math.log(factor), scale, name == "lengthscale")


def log_density(groups: Sequence[Group], theta: Tensor) -> Tensor:
    """Return the log density of theta (..., size), less that at its mode.

    Each logarithm z, in its scale, has the hyperbolic density exp(-sqrt(1 + z^2)). That is Gaussian near 0 and has
    exponential tails, so data that call for no noise, or for an input that does not matter, can have their way.
    """
    scaled = [theta[..., :0]]
    for group in groups:
        own = theta[..., group.at] - group.center
        if group.is_tied:
            mean = own.mean(-1, keepdim=True)
            scaled += [mean / group.scale, (own - mean) / _APART]
        else:
            scaled.append(own / group.scale)
    return (1 - (1 + torch.cat(scaled, -1).square()).sqrt()).sum(-1)
