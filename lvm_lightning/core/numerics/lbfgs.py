"""Maximizing a smooth function in a box, by SciPy's L-BFGS-B with torch's gradients."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy.optimize
import torch
from torch import Tensor

from lvm_lightning.core.numerics.ascent import value_and_gradient


@dataclass
class Maximum:
    point: Tensor
    value: float
    converged: bool


def maximize(
    function: Callable[[Tensor], Tensor],
    start: Tensor,
    bounds: Tensor | None,
    max_iter: int,
    tol: float,
    on_iteration: Callable[[float], object] = lambda value: None,
) -> Maximum:
    """Maximize from `start` within `bounds` (2, size), until an iteration gains under `tol` times max(1, |value|)."""
    return maximize_with_gradient(partial(value_and_gradient, function), start, bounds, max_iter, tol, on_iteration)


def maximize_with_gradient(
    evaluate: Callable[[Tensor], tuple[Tensor, Tensor]],
    start: Tensor,
    bounds: Tensor | None,
    max_iter: int,
    tol: float,
    on_iteration: Callable[[float], object] = lambda value: None,
) -> Maximum:
    """Do the same for a function that gives its own gradient beside its value."""
    worst = -math.inf

    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal worst
        value, gradient = (part.detach().cpu().numpy() for part in evaluate(torch.tensor(point, device=start.device)))
        if math.isfinite(value) and np.isfinite(gradient).all():
            worst = max(worst, -float(value))
            return -float(value), -gradient
        # The line search backs away from a high finite value, and gives up on an infinite one.
        return (worst + 1 + abs(worst) if math.isfinite(worst) else math.inf), np.zeros_like(point)

    found = scipy.optimize.minimize(
        loss,
        start.detach().cpu().numpy(),
        jac=True,
        method="L-BFGS-B",
        bounds=None if bounds is None else scipy.optimize.Bounds(*bounds.cpu().numpy()),
        callback=lambda intermediate_result: on_iteration(-intermediate_result.fun),
        options={"maxiter": max_iter, "ftol": tol, "gtol": 10 * tol, "maxcor": 30},
    )
    # Status 2 is a line search that found no gain: the end, to the precision of the function.
    return Maximum(start.new_tensor(found.x), -float(found.fun), found.get("status") != 1)
