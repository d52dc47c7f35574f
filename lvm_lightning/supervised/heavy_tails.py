"""A Gaussian that gives a small share of its probability to Student's t with 3 degrees of freedom and its own variance.

The mean and the variance stay as they are. A far exception costs the logarithm of its distance, and not the square.
"""

import math
from functools import lru_cache

import numpy as np
import scipy.optimize
import scipy.special
import torch
from torch import Tensor

from lvm_lightning.core.numerics.densities import LOG_2PI


def log_prob(squared_distance: Tensor, log_det: Tensor, size: Tensor, share: float) -> Tensor:
    """Return the log density of `size` values, from their Mahalanobis distance and their covariance's determinant."""
    gaussian = -0.5 * (squared_distance + log_det + size * LOG_2PI)
    if not share:
        return gaussian
    power = (3 + size) / 2
    t = (
        power.lgamma()
        - math.lgamma(1.5)
        - 0.5 * (size * math.log(math.pi) + log_det)
        - power * squared_distance.log1p()
    )
    return torch.logaddexp(gaussian + math.log1p(-share), t + math.log(share))


def cdf(z: Tensor, share: float) -> Tensor:
    """`z` is in standard deviations."""
    gaussian = torch.special.ndtr(z)
    return gaussian.lerp(0.5 + (z.atan() + 1 / (z + 1 / z)) / math.pi, share) if share else gaussian


@lru_cache(64)
def quantile(p: float, share: float) -> float:
    """It lies between the Gaussian's and the t's."""
    gaussian, t = float(scipy.special.ndtri(p)), float(scipy.special.stdtrit(3, p)) / math.sqrt(3)
    if not share or not math.isfinite(gaussian):
        return gaussian

    def excess(z: float) -> float:
        return (1 - share) * scipy.special.ndtr(z) + share * scipy.special.stdtr(3, z * math.sqrt(3)) - p

    return scipy.optimize.brentq(excess, min(gaussian, t) - 1, max(gaussian, t) + 1, xtol=1e-14)


def least_share(rows: int) -> float:
    """Return the chance of an exception after so many rows without one, by Laplace's rule of succession."""
    return 1 / (rows + 2)


def share_of(errors: Tensor) -> float:
    """Return the share that best fits the shape of standardized errors, under a prior in proportion to 1 / share."""
    squares = (errors.square() / errors.square().mean()).nan_to_num(1)
    shares = np.geomspace(least_share(len(errors)), 0.99, 25).tolist()
    zero, one = errors.new_zeros(()), errors.new_ones(())
    return max(shares, key=lambda share: float(log_prob(squares, zero, one, share).sum()) - math.log(share))
