"""The base of models that need all their rows at once, and keep them."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lvm_lightning.core.numerics.statistics import Statistics
from lvm_lightning.core.training.passes import PassModule
from lvm_lightning.errors import InputError


@dataclass
class Rows(Statistics):
    blocks: list[Tensor]


class WholeDataModule(PassModule):
    """An epoch gathers all batches and calls `_fit`, until the model sets `converged` or `_state.done`."""

    def __init__(self) -> None:
        super().__init__()
        self.needs = replace(self.needs, all_rows=True)

    def _fit(self, rows: Tensor) -> None:
        """Fit the model to all training rows, (n, columns) in float64, or take the next step of that fit."""
        raise NotImplementedError

    def setup(self, stage: str) -> None:
        self._require_processes(self.trainer.world_size)
        super().setup(stage)

    def _require_processes(self, count: int) -> None:
        if count > 1:
            raise InputError(f"{self.name} needs all rows in one process, so it cannot be spread; use one device.")

    def _summarize(self, batch: Tensor) -> Rows:
        return Rows([self.schema.flatten(batch, torch.float64)])

    def _update(self, statistics: Rows) -> None:
        self._fit(torch.cat(statistics.blocks))
