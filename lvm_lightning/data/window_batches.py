"""The batches of a model that is trained on windows of series."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from lvm_lightning.data.batches import Batches
from lvm_lightning.data.schema import Needs, Schema
from lvm_lightning.data.series.windows import Tiling, Windows
from lvm_lightning.data.splits.parts import Part, Splits

_MOST_HELD_STEPS = 5000
_FEWEST_PIECES = 4  # that are held out, so that they are not all of one stretch
_VALIDATION_STEPS = 2048


class WindowBatches(Batches):
    """Each has windows with about `size` steps in all."""

    def __init__(self, part: Part, schema: Schema, tiling: Tiling, size: int, **options: Any) -> None:
        super().__init__(part, schema, max(1, round(size * len(tiling) / len(tiling.steps))), **options)
        self.tiling = tiling

    def __len__(self) -> int:
        return math.ceil(len(self.tiling) / self.size)

    def _batches(self) -> Iterator[Windows]:  # type: ignore[override]
        rank = torch.distributed.get_rank() if self.processes > 1 else 0
        count, reach, shifts = len(self.tiling), self.tiling.length // 2, None
        order = torch.arange(count)
        if self.shuffle:
            order = torch.randperm(count, generator=(generator := self._generator(rank)))
            shifts = torch.randint(-reach, reach + 1, (count,), generator=generator)
        for chosen in order.tensor_split(len(self)):
            own = chosen[rank :: self.processes]
            yield self.tiling.windows(own, None if shifts is None else shifts[own])


def window_loaders(splits: Splits, needs: Needs, size: int, **options: Any) -> dict[str, WindowBatches]:
    """Return the Trainer's data. Without a validation part, pieces of the training series take its place."""
    series, shape = splits.train.sequences, (needs.window, needs.any_times)
    assert series is not None
    steps, held = series.have_values().nonzero()[:, 0], None
    runs = series.starts.cumsum(0)[steps]
    if "val" in splits.parts and (later := splits.parts["val"].sequences) is not None:
        held = Tiling(later, asked := later.asked.sort().values, later.starts.cumsum(0)[asked], *shape)
    elif count := min(_MOST_HELD_STEPS, int(splits.stopping_share * len(steps))):
        length = min(needs.window, max(2, count // _FEWEST_PIECES))
        places = torch.arange(len(steps)) - torch.searchsorted(runs, runs)
        pieces = (places % length == 0).cumsum(0) - 1
        order = torch.randperm(total := int(pieces[-1]) + 1, generator=torch.Generator().manual_seed(0))
        is_held = torch.isin(pieces, order[: min(total - 1, max(1, round(total * count / len(steps))))])
        if is_held.any():
            held = Tiling(series, steps[is_held], pieces[is_held], *shape)
            steps, runs = steps[~is_held], runs[~is_held]
    tiling = Tiling(series, steps, runs, *shape)
    data = {"train_dataloaders": WindowBatches(splits.train, splits.schema, tiling, size, shuffle=True, **options)}
    if held is not None:
        data["val_dataloaders"] = WindowBatches(splits.train, splits.schema, held, _VALIDATION_STEPS, **options)
    return data
