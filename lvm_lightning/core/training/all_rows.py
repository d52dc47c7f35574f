"""The inference of models that need all their rows at once."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lvm_lightning.core.numerics.statistics import Statistics
from lvm_lightning.core.training.inference import Inference


@dataclass
class Rows(Statistics):
    blocks: list[Tensor]


class AllRows(Inference):
    """An epoch gathers all batches, and gives them to the model's `_fit(rows)` as (n, columns) in float64."""

    def statistics(self, batch: Tensor) -> Rows:
        return Rows([self.model.schema.flatten(batch, torch.float64)])

    def update(self, statistics: Rows) -> None:
        self.model._fit(torch.cat(statistics.blocks))
