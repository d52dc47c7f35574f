"""A logarithm that goes on as its tangent below and above a range, so that it maps all real numbers onto themselves.

A model of such logarithms is a true density that can score a zero, and its tails are no heavier than a Gaussian's.
`ranges` is (2, columns). A column whose two ends are equal stays as it is, and with no ranges at all every column does.
"""

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Transform, constraints

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(24)


def of(x: Tensor, ranges: Tensor) -> Tensor:
    """Return the logarithms of rows (..., columns)."""
    if not ranges.numel():
        return x
    low, high = ranges.to(x)
    inside = x.clamp(low, high)
    return (inside.log() + (x - inside) / inside).where(low < high, x)


def undo(y: Tensor, ranges: Tensor) -> Tensor:
    if not ranges.numel():
        return y
    low, high = ranges.to(y).log()
    inside = y.clamp(low, high)
    return (inside.exp() * (1 + y - inside)).where(low < high, y)


def log_slopes(y: Tensor, ranges: Tensor) -> Tensor:
    """Return log(dy / dx) of each cell, given its logarithm y."""
    return -y.clamp(*ranges.to(y).log())


def log_jacobian(x: Tensor, ranges: Tensor) -> Tensor | float:
    """Return what turns the log density of each row's logarithms into that of its observed cells x."""
    return -x.double().clamp(*ranges.to(x.device)).log().nansum(1) if ranges.numel() else 0.0


def moments(mean: Tensor, std: Tensor, ranges: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and standard deviation of cells whose logarithms are Gaussian, by quadrature."""
    if not ranges.numel():
        return mean, std
    middle, first, second = undo(mean, ranges), torch.zeros_like(mean), torch.zeros_like(mean)
    for node, weight in zip(_NODES, _WEIGHTS / _WEIGHTS.sum(), strict=True):
        deviation = undo(mean + node * std, ranges) - middle
        first, second = first + weight * deviation, second + weight * deviation.square()
    is_logged = (ranges[0] < ranges[1]).to(mean.device)
    return (middle + first).where(is_logged, mean), (second - first.square()).clamp(min=0).sqrt().where(is_logged, std)


class Undo(Transform):
    """The way back from the logarithms, for a torch distribution."""

    domain = codomain = constraints.real
    bijective, sign = True, 1

    def __init__(self, ranges: Tensor) -> None:
        super().__init__()
        self.ranges = ranges

    def _call(self, x: Tensor) -> Tensor:
        return undo(x, self.ranges)

    def _inverse(self, y: Tensor) -> Tensor:
        return of(y, self.ranges)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -log_slopes(x, self.ranges)
