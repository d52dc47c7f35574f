"""Anderson acceleration of an update that never lowers a bound."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

_MEMORY = 8
_ROUNDING = 1e-13  # of a bound. A smaller fall must not decide, or the order of the rows would


@dataclass
class Anderson:
    """Extrapolates to the fixed point that the last few updates would have if they were linear (Anderson, 1965).

    A proposal that lowers the bound is replaced by the plain update of the last good point, and the step size shrinks.
    """

    bound: float = -math.inf
    step_size: float = 1.0
    plain: bool = True  # the last proposal was the update itself
    updated: list[Tensor] = field(default_factory=list)
    steps: list[Tensor] = field(default_factory=list)

    def accepts(self, bound: float) -> bool:
        """Judge the last proposal by its bound, which may be NaN."""
        if not (self.plain or bound >= self.bound - _ROUNDING * (1 + abs(self.bound))):
            self.step_size, self.plain = self.step_size / 4, True
            return False
        self.bound, self.step_size = bound, self.step_size if self.plain else min(1.0, 2 * self.step_size)
        self.plain = not self.steps
        return True

    def add(self, point: Tensor, updated: Tensor) -> None:
        self.updated, self.steps = [*self.updated[-_MEMORY:], updated], [*self.steps[-_MEMORY:], updated - point]

    def proposal(self) -> Tensor:
        if self.plain:
            return self.updated[-1]
        changes = torch.stack(self.steps).diff(dim=0)
        gram = changes @ changes.T
        gram.diagonal().mul_(1 + 1e-10).add_(1e-300)
        move = torch.linalg.solve_ex(gram, changes @ self.steps[-1]).result @ torch.stack(self.updated).diff(dim=0)
        # A fixed point that lies behind the update is a saddle, so the step goes as far in the opposite direction.
        return self.updated[-1] + self.step_size * (move @ self.steps[-1]).sign() * move
