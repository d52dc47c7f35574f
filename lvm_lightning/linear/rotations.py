"""Rotations to simple structure. Each gives T: the factors become z T, the loadings L T^-T, their correlation T'T."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

_STEPS = 5000


def varimax(loadings: Tensor) -> Tensor:
    """Maximize the variance of the squared loadings over orthogonal T, with Kaiser's normalisation of their rows."""
    rows, axes = F.normalize(loadings, dim=1), torch.eye(loadings.shape[1]).to(loadings)
    best = 0.0
    for _ in range(_STEPS):
        rotated = rows @ axes
        left, values, right = torch.linalg.svd(rows.T @ (rotated * (rotated.square() - rotated.square().mean(0))))
        # Half-way to the usual update, which can swing between two points for ever.
        left, _, right = torch.linalg.svd(axes + 1.5 * left @ right)
        moved, axes, best = (left @ right - axes).abs().max(), left @ right, float(values.sum())
        if moved < 1e-9 or best < 1e-12:
            break
    return axes


def promax(loadings: Tensor) -> Tensor:
    """Rotate by varimax, then fit an oblique T by least squares to those loadings raised to the fourth power."""
    start = varimax(loadings)
    rotated = loadings @ start
    axes = torch.linalg.inv(torch.linalg.pinv(rotated) @ (rotated * rotated.abs() ** 3)).T
    return start @ F.normalize(axes, dim=0, eps=0)


def oblimin(loadings: Tensor) -> Tensor:
    """Minimize direct quartimin without normalisation, from no rotation and from varimax, and keep the better."""
    starts = torch.eye(loadings.shape[1]).to(loadings), varimax(loadings)
    minima = [_minimize_quartimin(loadings, start) for start in starts]
    return min(minima, key=lambda axes: _quartimin(loadings, axes)[0])


def _quartimin(loadings: Tensor, axes: Tensor) -> tuple[float, Tensor]:
    """Return the criterion, and its gradient among the matrices with unit columns (Jennrich, 2002)."""
    inverse = torch.linalg.inv(axes)
    rotated = loadings @ inverse.T
    by_loading = rotated * (rotated.square().sum(1, keepdim=True) - rotated.square())
    gradient = -(rotated.T @ by_loading @ inverse).T
    return float((rotated * by_loading).sum()) / 4, gradient - axes * (axes * gradient).sum(0)


def _minimize_quartimin(loadings: Tensor, axes: Tensor) -> Tensor:
    (value, gradient), step = _quartimin(loadings, axes), 1.0
    for _ in range(_STEPS):
        squared_norm = float(gradient.square().sum())
        if step * squared_norm <= 1e-15 * value or squared_norm < 1e-20:
            break
        trial = F.normalize(axes - step * gradient, dim=0)
        trial_value, trial_gradient = _quartimin(loadings, trial)
        if value - trial_value > 0.3 * step * squared_norm:
            axes, value, gradient, step = trial, trial_value, trial_gradient, 1.5 * step
        else:
            step /= 2
    return axes


ROTATIONS: dict[str, Callable[[Tensor], Tensor]] = {"varimax": varimax, "promax": promax, "oblimin": oblimin}
ROTATIONS["oblimin_kaiser"] = lambda loadings: oblimin(F.normalize(loadings, dim=1))


def pattern(loadings: Tensor, axes: Tensor) -> Tensor:
    return torch.linalg.solve(axes, loadings.T).T


def variance_by_factor(loadings: Tensor, axes: Tensor) -> Tensor:
    """Return diag(Phi L'L), which adds up to the common variance for oblique factors too."""
    rotated = pattern(loadings, axes)
    return (axes.T @ axes * (rotated.T @ rotated)).sum(1)


def rotate(loadings: Tensor, method: str) -> Tensor:
    """Return T, with the factors in falling order of variance and their loadings' sums positive."""
    axes = ROTATIONS[method](loadings)
    axes = axes[:, variance_by_factor(loadings, axes).argsort(descending=True)]
    return axes.where(pattern(loadings, axes).sum(0) >= 0, -axes)
