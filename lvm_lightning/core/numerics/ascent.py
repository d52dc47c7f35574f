"""Quasi-Newton ascent in forms that SciPy lacks: one step at a time with a state to store, and many at once."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lvm_lightning.core.numerics.linalg import outer

_MEMORY = 20
_LONGEST_STEP = 2.0  # in any one coordinate
_SMALLEST_GAIN = 1e-7  # well above the rounding error of a value, which must not decide whether a step is taken


@dataclass
class Ascent:
    """L-BFGS. Ask for a `proposal`. If it `gains`, `move` there with its gradient, and otherwise `shorten` the step."""

    point: Tensor = field(default_factory=lambda: torch.zeros(0))
    gradient: Tensor | None = None  # None until the first point has been evaluated
    value: float = -math.inf
    steps: list[Tensor] = field(default_factory=list)
    changes: list[Tensor] = field(default_factory=list)  # by how much the gradient fell over each step
    split: int = 0  # the coordinates before this one, and those from it on, each get a scale of their own
    length: float = 1.0  # of the next step, as a share of the quasi-Newton one

    def proposal(self, bounds: Tensor | None = None) -> Tensor:
        if self.gradient is None:
            return self.point
        low, high = (self.point - math.inf, self.point + math.inf) if bounds is None else bounds
        is_free = torch.where(self.gradient > 0, self.point < high, self.point > low)
        step = self._direction(self.gradient * is_free) * is_free
        step /= max(1.0, float(step.abs().max()) / _LONGEST_STEP)
        return (self.point + self.length * step).clamp(low, high)

    def _direction(self, gradient: Tensor) -> Tensor:
        """Multiply by the inverse Hessian's estimate, with the two-loop recursion (Nocedal and Wright, 2006, 7.2)."""
        if not self.steps:
            return 0.5 * gradient / gradient.abs().max().clamp(min=1e-300)
        pairs, weights = [(s, y, s @ y) for s, y in zip(self.steps, self.changes, strict=True)], []
        for s, y, curvature in reversed(pairs):
            weights.append(s @ gradient / curvature)
            gradient = gradient - weights[-1] * y
        scale = (pairs[-1][2] / pairs[-1][1].square().sum()).repeat(len(gradient))
        for block in (slice(self.split), slice(self.split, None)) if self.split else ():
            s, y = (torch.stack([each[block] for each in last[-3:]]) for last in (self.steps, self.changes))
            if (own := (s * y).sum() / y.square().sum()) > 0:
                scale[block] = own
        direction = scale * gradient
        for (s, y, curvature), weight in zip(pairs, reversed(weights), strict=True):
            direction = direction + (weight - y @ direction / curvature) * s
        return direction

    def gains(self, value: float) -> bool:
        return value > self.value

    def shorten(self) -> bool:
        """Shorten the next step, and say whether one is still worth trying."""
        self.length /= 4
        if self.length < 0.01 and self.steps:  # the estimate may be at fault, so try the gradient itself
            self.steps, self.changes, self.length = [], [], 0.1
        return self.gradient is not None and self.length > 1e-3

    def move(self, point: Tensor, value: float, gradient: Tensor) -> None:
        length = 1.0
        if self.gradient is not None:
            step, change = point - self.point, self.gradient - gradient
            if step @ change > 1e-10 * step.norm() * change.norm():
                self.steps, self.changes = [*self.steps, step][-_MEMORY:], [*self.changes, change][-_MEMORY:]
            else:  # the function curves upward here
                length = 2 * self.length
        self.point, self.value, self.gradient, self.length = point, value, gradient, length

    def restart(self) -> None:
        """Keep the point and the curvature, for a function that resembles the last one."""
        self.gradient, self.value, self.length = None, -math.inf, 1.0


def value_and_gradient(function: Callable[[Tensor], Tensor], point: Tensor) -> tuple[Tensor, Tensor]:
    """Return a function's values, and the gradient of their sum."""
    with torch.inference_mode(False), torch.enable_grad():
        value = function(point := point.clone().requires_grad_())
        gradient = torch.autograd.grad(value.sum(), point)[0] if value.requires_grad else torch.zeros_like(point)
    return value.detach(), gradient


def maximize_each(
    function: Callable[[Tensor, Tensor], Tensor], starts: Tensor, inverse_hessians: Tensor, steps: int = 200
) -> tuple[Tensor, Tensor]:
    """Run BFGS from each row of `starts` on its own `function(points, rows)`, and return the points and values.

    A row stops when its next step would gain next to nothing, so its answer does not depend on the rows beside it.
    """
    rows = torch.arange(len(starts), device=starts.device)
    points, lengths = starts.clone(), starts.new_ones(len(starts))
    values, gradients = value_and_gradient(lambda at: function(at, rows), points)
    for _ in range(steps):
        directions = (inverse_hessians[rows] @ gradients[rows, :, None])[..., 0]
        promised = lengths[rows] * (directions * gradients[rows]).sum(1)
        rows, directions = rows[promised > _SMALLEST_GAIN], directions[promised > _SMALLEST_GAIN]
        if not len(rows):
            break
        s = directions * (lengths[rows] / (directions.abs().amax(1) / _LONGEST_STEP).clamp(min=1))[:, None]
        value, gradient = value_and_gradient(lambda at, rows=rows: function(at, rows), points[rows] + s)  # type: ignore[misc]
        gains, y = value > values[rows], gradients[rows] - gradient
        curvature = (s * y).sum(1)[:, None, None]
        left = torch.eye(s.shape[1]).to(s) - outer(s, y) / curvature
        updated = left @ inverse_hessians[rows] @ left.mT + outer(s, s) / curvature
        inverse_hessians[rows] = updated.where(gains[:, None, None] & (curvature > 0), inverse_hessians[rows])
        moved = rows[gains]
        points[moved], values[moved], gradients[moved] = points[moved] + s[gains], value[gains], gradient[gains]
        lengths[rows] = (lengths[rows] / 4).where(~gains, 1)
    return points, values
