"""Poisson and negative binomial log masses that keep their digits however large the count, its mean or the shape.

The usual formulas subtract terms of the size y log y. These take the mass at a mean of y itself from Stirling's
series, and the rest from the logarithm of the mean's ratio to y (Loader's saddle-point form).
"""

import torch
from torch import Tensor

from lvm_lightning.functional.densities import LOG_2PI

_LARGEST_EXPONENT = 300


def poisson_log_prob(y: Tensor, log_mean: Tensor) -> Tensor:
    some = y.clamp(min=1)
    ratio = log_mean - some.log()
    at_own_mean = -0.5 * (LOG_2PI + some.log()) - _stirling_error(some)
    return y * ratio - some * ratio.clamp(max=_LARGEST_EXPONENT).expm1() + at_own_mean.where(y > 0, -1)


def negative_binomial_log_prob(y: Tensor, log_mean: Tensor, shape: Tensor) -> Tensor:
    """The variance is mean + mean^2 / shape. The formula is symmetric in y and the shape, and leads with the less."""
    some, total, is_less = y.clamp(min=1), y + shape, y <= shape
    ratio = (log_mean - some.log()) * (2 * is_less - 1)
    held, beyond = ratio.clamp(max=_LARGEST_EXPONENT), (ratio - _LARGEST_EXPONENT).clamp(min=0)
    growth = (some.where(is_less, shape) / total * (held.expm1() + (y == 0))).log1p() + beyond
    errors = _stirling_error(some + shape) - _stirling_error(shape) - _stirling_error(some)
    at_own_mean = errors - 0.5 * (LOG_2PI + some.log() + (some / shape).log1p())
    return y.where(is_less, shape) * ratio - total * growth + at_own_mean * (y > 0)


def _stirling_error(n: Tensor) -> Tensor:
    """Return log n! less Stirling's formula."""
    small, inverse = n.clamp(max=100), 1 / n.clamp(min=100)
    exact = (small + 1).lgamma() - (small + 0.5) * small.log() + small - 0.5 * LOG_2PI
    return torch.where(n < 100, exact, inverse / 12 - inverse**3 / 360 + inverse**5 / 1260)
