"""The base of models that need all their rows at once, and keep them. A model gives `_fit`."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lvm_lightning.errors import InputError
from lvm_lightning.functional.statistics import Statistics
from lvm_lightning.training.iterated import EMModule


@dataclass
class Rows(Statistics):
    blocks: list[Tensor]


class WholeDataModule(EMModule):
    """An epoch gathers the batches and calls `_fit`. A model that takes several epochs says when it `_is_over`."""

    def __init__(self, max_iter: int, tol: float) -> None:
        super().__init__(max_iter, tol)
        self.needs = replace(self.needs, all_rows=True)

    def _fit(self, rows: Tensor) -> None:
        raise NotImplementedError

    def _is_over(self) -> bool:
        return self.converged

    def setup(self, stage: str) -> None:
        self._require_processes(self.trainer.world_size)
        super().setup(stage)

    def _require_processes(self, count: int) -> None:
        if count > 1:
            raise InputError(f"{self.name} needs all rows in one process, so it cannot be spread; use one device.")

    def e_step(self, batch: Tensor) -> Rows:
        return Rows([self.schema.flatten(batch, torch.float64)])

    def m_step(self, statistics: Rows) -> None:
        self._fit(torch.cat(statistics.blocks))
