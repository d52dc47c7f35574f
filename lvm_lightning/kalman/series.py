"""The base of models whose rows are the steps of time series."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from lvm_lightning.core.numerics.statistics import Statistics
from lvm_lightning.core.training import processes
from lvm_lightning.core.training.inference import Inference
from lvm_lightning.core.training.passes import PassModule
from lvm_lightning.data.batches import Batches
from lvm_lightning.data.schema import Needs, Schema, Timing
from lvm_lightning.data.series.sequences import Sequences
from lvm_lightning.errors import InputError

_SHUFFLERS = RandomSampler, SubsetRandomSampler, WeightedRandomSampler


def batches_in_order(loader: Any, as_series: Callable[[Any], Sequences]) -> list[Sequences]:
    """Read a user's DataLoader, which may shuffle whole series and not their steps."""
    batches = [as_series(batch) for batch in loader]
    if isinstance(getattr(loader, "sampler", None), _SHUFFLERS) and not all(b.starts.any() for b in batches):
        raise InputError("The DataLoader shuffles the steps of a series; give it shuffle=False.")
    return batches


@dataclass
class _Gathered(Statistics):
    batches: list[Sequences]


class AllSeries(Inference):
    """A series may span batches, so in each epoch every process gathers all of them for the model's `_fit`."""

    def statistics(self, batch: Any) -> _Gathered:
        return _Gathered([batch])

    def total(self, own: list[Statistics]) -> Statistics:
        return own[0]

    def update(self, statistics: _Gathered) -> None:
        x = torch.cat([batch.steps for batch in statistics.batches]).double()
        starts = torch.cat([batch.starts for batch in statistics.batches])
        self.model.schema.require_values(x.isnan().all(0))
        self.model._fit(series := Sequences(x, starts, starts, statistics.batches[0].inputs))
        if (
            self.model.schema.timing is not None and not self.model.schema.timing.ends
        ):  # the series came from a DataLoader
            ends = tuple(map(float, series.lengths()))
            group, names = ("series", tuple(map(str, range(len(ends))))) if len(ends) > 1 else (None, ("",))
            self.model.schema = replace(self.model.schema, timing=Timing(None, group, groups=names, ends=ends))


class SeriesModule(PassModule):
    """It takes its batches as steps of series."""

    needs = Needs(time=True, all_rows=True)
    _has_few_factors = False

    def _fit(self, series: Sequences) -> None:
        """Fit the model to all training series, or take the next round of that fit."""
        raise NotImplementedError

    def _default_batch_size(self, n_rows: int, width: int) -> int:
        return n_rows

    def _rows_of(self, batch: Any) -> Any:
        """Batches (steps, columns) continue one another; those of (series, steps, columns) are whole series."""
        return batch if isinstance(batch, Sequences) else Sequences.of(super()._rows_of(batch), opens=False)

    def _look_at(self, loader: Any) -> tuple[Schema, Tensor]:
        if isinstance(loader, Batches):
            return super()._look_at(loader)
        rows = torch.cat([batch.steps for batch in batches_in_order(loader, self._rows_of)])
        return replace(Schema.of_tensor(rows), timing=Timing()), rows

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if processes.sampler_of(self.trainer, dataloader_idx) is not None:
            raise InputError(
                "A state-space model shares out whole series itself, so each process needs all batches; give the "
                "Trainer use_distributed_sampler=False."
            )
        return self._rows_of(batch)
