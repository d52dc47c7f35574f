"""Series of steps, end to end in one tensor."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from lvm_lightning.errors import InputError


@dataclass
class Sequences:
    steps: Tensor  # (steps, columns) or pictures, with NaN for missing
    starts: Tensor  # whether each step opens a series
    asked: Tensor  # the steps that answers are wanted for, in the user's order
    inputs: Tensor | None = None  # (steps, inputs), of a model with regressors
    times: Tensor | None = None  # of uneven steps, in the clock's steps since the start of their series

    @classmethod
    def of(cls, x: "Tensor | Self", opens: bool = True, pictures: bool = False) -> Self:
        """A tensor is one series (steps, columns) or several (series, steps, columns), or as many of `pictures`."""
        if not isinstance(x, Tensor):
            return x
        if pictures and x.ndim in (4, 5):
            series = cls.of(x.flatten(2))
            return replace(series, steps=x.reshape(-1, 1 if x.ndim == 4 else x.shape[2], *x.shape[-2:]))
        if x.ndim not in (2, 3) or not x.numel():
            raise InputError(f"Series have shape (steps, columns) or (series, steps, columns), not {tuple(x.shape)}.")
        positions = torch.arange(x.numel() // x.shape[-1], device=x.device)
        return cls(x.flatten(0, -2), (positions % x.shape[-2] == 0) & (opens or x.ndim == 3), positions)

    def __len__(self) -> int:
        return len(self.asked)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        moved = self.steps.to(*args, **kwargs)
        inputs, times = (None if part is None else part.to(moved.device) for part in (self.inputs, self.times))
        return type(self)(moved, self.starts.to(moved.device), self.asked.to(moved.device), inputs, times)

    def asks_for_all(self) -> bool:
        """Say whether every step is asked for, in its own order."""
        return len(self.asked) == len(self.steps) and bool((self.asked.diff() == 1).all())

    def have_values(self) -> Tensor:
        return ~self.steps.isnan().flatten(1).all(1)

    def clock_times(self) -> Tensor:
        """Return each step's time since the start of its series, in the clock's steps."""
        if self.times is not None:
            return self.times
        positions = torch.arange(len(self.steps), device=self.starts.device)
        return (positions - (positions * self.starts).cummax(0).values).double()

    def lengths(self) -> list[int]:
        """Return each series' number of steps. The first step always opens a series."""
        opening = (self.starts[1:].nonzero()[:, 0] + 1).tolist()
        return [stop - start for start, stop in zip([0, *opening], [*opening, len(self.starts)], strict=True)]
