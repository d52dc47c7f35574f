"""Series cut into windows, so that a gradient step costs the same however long they are."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from lvm_lightning.data.series.sequences import Sequences


@dataclass
class Windows:
    """A batch of windows of one length. It holds only the steps that have a value."""

    rows: Tensor
    slots: Tensor  # of each row, among those of all windows in turn
    times: Tensor  # (windows, length), in the clock's steps

    def __len__(self) -> int:
        return len(self.rows)

    def to(self, device: torch.device, **options: Any) -> Self:
        return type(self)(*(part.to(device, **options) for part in (self.rows, self.slots, self.times)))

    def spread(self, by_row: Tensor, elsewhere: float) -> Tensor:
        """Return values for the rows as (windows, length, ...)."""
        slots = by_row.new_full((self.times.numel(), *by_row.shape[1:]), elsewhere)
        return slots.index_copy(0, self.slots, by_row).unflatten(0, self.times.shape)

    def gather(self, by_slot: Tensor) -> Tensor:
        return by_slot.flatten(0, 1)[self.slots]


class Tiling:
    """Windows that cover some `steps` of the series once. None spans two runs, such as two series.

    With `any_times`, a window has `length` steps with a value. Otherwise the absent steps between them count too.
    """

    def __init__(self, series: Sequences, steps: Tensor, runs: Tensor, length: int, any_times: bool) -> None:
        self.series, self.steps, self.length, self.times = series, steps, length, series.clock_times()
        self.positions = torch.arange(len(steps), device=steps.device) if any_times else steps
        _, run, sizes = runs.unique_consecutive(return_inverse=True, return_counts=True)
        first, last = self.positions[sizes.cumsum(0) - sizes][run], self.positions[sizes.cumsum(0) - 1][run]
        starts = self.positions - (self.positions - first) % length
        is_new = starts.diff(prepend=starts[:1] - 1) > 0
        self.starts, self.first, self.stop = starts[is_new], first[is_new], last[is_new] + 1

    @classmethod
    def of_all(cls, series: Sequences, length: int, any_times: bool) -> Self:
        steps = series.have_values().nonzero()[:, 0]
        return cls(series, steps, series.starts.cumsum(0)[steps], length, any_times)

    def __len__(self) -> int:
        return len(self.starts)

    def windows(self, chosen: Tensor | slice = slice(None), shifts: Tensor | None = None) -> Windows:
        """Return some windows. `shifts` move them within their runs, so that no two epochs cut at the same steps."""
        starts, first, stop = self.starts[chosen], self.first[chosen], self.stop[chosen]
        if shifts is not None:
            starts = (starts + shifts).minimum(stop - self.length).maximum(first)
        low, high = (torch.searchsorted(self.positions, end) for end in (starts, stop.minimum(starts + self.length)))
        window = torch.repeat_interleave(high - low)
        at = torch.arange(len(window), device=low.device) + (high - (high - low).cumsum(0))[window]
        places = self.positions[at] - self.positions[low[window]]
        length = int(places.max()) + 1 if len(places) else 1
        slots, steps, times = window * length + places, self.steps[at], self.times.new_zeros(len(starts), length)
        times.view(-1)[slots] = self.times[steps] - self.times[self.steps[low[window]]]
        return Windows(self.series.steps[steps], slots, times)
