"""Poisson and negative binomial log masses that keep their digits however large the count, its mean or the shape.

The usual formulas subtract terms of the size y log y. These take the mass at a mean of y itself from Stirling's
series, and the rest, which is half the deviance, from the logarithm of the mean's ratio to y (Loader's saddle-point
form). Only the first needs float64, and it is 0 where y is.
"""

import torch
from torch import Tensor

from lvm_lightning.core.numerics.densities import LOG_2PI


def saturated_log_prob(y: Tensor, shape: Tensor | None = None) -> Tensor:
    """Return the log mass of y at a mean of y: a negative binomial's, or without a `shape` a Poisson's."""
    some = y.clamp(min=1)
    mass = -0.5 * (LOG_2PI + some.log()) - _stirling_error(some)
    if shape is not None:
        mass = mass + _stirling_error(some + shape) - _stirling_error(shape) - 0.5 * (some / shape).log1p()
    return mass * (y > 0)


def poisson_half_deviance(y: Tensor, log_mean: Tensor) -> Tensor:
    some = y.clamp(min=1)
    ratio = log_mean - some.log()
    return some * ratio.clamp(max=_largest_exponent(ratio)).expm1() - y * ratio + (some - y)


def negative_binomial_half_deviance(y: Tensor, log_mean: Tensor, shape: Tensor) -> Tensor:
    """The formula is symmetric in y and the shape, and leads with the less."""
    some, total, is_less = y.clamp(min=1), y + shape, y <= shape
    ratio = (log_mean - some.log()) * (2 * is_less - 1)
    # As a difference of the two, what lies beyond would round the gradient away where the shape is large.
    held, beyond = ratio.clamp(max=_largest_exponent(ratio)), (ratio - _largest_exponent(ratio)).relu()
    growth = (some.where(is_less, shape) / total * (held.expm1() + (some - y))).log1p() + beyond
    return total * growth - y.where(is_less, shape) * ratio


def _largest_exponent(like: Tensor) -> int:
    return 300 if like.dtype == torch.float64 else 40


def _stirling_error(n: Tensor) -> Tensor:
    """Return log n! less Stirling's formula."""
    small, inverse = n.clamp(max=100), 1 / n.clamp(min=100)
    exact = (small + 1).lgamma() - (small + 0.5) * small.log() + small - 0.5 * LOG_2PI
    return torch.where(n < 100, exact, inverse / 12 - inverse**3 / 360 + inverse**5 / 1260)
