"""L-BFGS as a record that takes one step at a time, for a function whose every value costs a pass over the rows."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

_MEMORY = 20
_LONGEST_STEP = 2.0  # in any one coordinate


@dataclass
class Ascent:
    """Ask for a `proposal`. If it `gains`, `move` there with its gradient, and otherwise `shorten` the step."""

    point: Tensor = field(default_factory=lambda: torch.zeros(0))
    gradient: Tensor | None = None  # None until the first point has been evaluated
    value: float = -math.inf
    steps: list[Tensor] = field(default_factory=list)
    changes: list[Tensor] = field(default_factory=list)  # by how much the gradient fell over each step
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
        direction = gradient * pairs[-1][2] / pairs[-1][1].square().sum()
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
