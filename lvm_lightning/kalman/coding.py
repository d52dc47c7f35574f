"""A user's series as a state-space model sees them: steps, with standardized regressors."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lvm_lightning.data.schema import Schema
from lvm_lightning.data.series.sequences import Sequences
from lvm_lightning.errors import InputError
from lvm_lightning.kalman.steps import Steps


class SeriesCoding(nn.Module):
    """A category becomes an indicator for each level but its first, so its coefficients are differences from that."""

    center: Tensor  # of each regressor
    scale: Tensor

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.schema, self.inputs = schema, schema.timing.inputs if schema.timing else ()
        for name in ("center", "scale"):
            self.register_buffer(name, torch.zeros(len(self.names()), dtype=torch.float64))

    def names(self) -> list[str]:
        """Return the regressors' names."""
        levels = ([f"={level} vs {c.categories[0]}" for level in c.categories[1:]] or [""] for c in self.inputs)
        return [column.name + level for column, own in zip(self.inputs, levels, strict=True) for level in own]

    def _regressors(self, inputs: Tensor) -> Tensor:
        parts = [inputs[:, :0]]
        for cells, column in zip(inputs.T, self.inputs, strict=True):
            size = len(column.categories)
            part = F.one_hot(cells.nan_to_num().long(), size)[:, 1:].to(cells) if size else cells[:, None]
            parts.append(part.where(~cells.isnan()[:, None], torch.nan))
        return torch.cat(parts, 1)

    def measure(self, series: Sequences) -> None:
        if series.inputs is not None:
            regressors = self._regressors(series.inputs.to(self.center))[~series.steps.isnan().all(1)]
            self.center, spread = regressors.mean(0), regressors.std(0, correction=0)
            self.scale = spread.where(spread > 1e-14 * self.center.abs(), torch.inf)  # a constant one becomes 0

    def forward(self, series: Sequences) -> Steps:
        """An absent step has its regressors at their training mean."""
        x = self.schema.flatten(series.steps, torch.float64)
        if not self.inputs:
            return Steps(x, series.lengths(), x[:, :0])
        if series.inputs is None:
            raise InputError(f"This model was fitted with inputs; give {', '.join(c.name for c in self.inputs)} too.")
        design = (self._regressors(series.inputs.to(x)) - self.center) / self.scale
        return Steps(x, series.lengths(), design.nan_to_num())

    def declared_logarithms(self) -> Tensor:
        """Return the ranges (see logarithms.py) that take the logarithm of each column declared positive."""
        ranges = [(0, torch.inf) if column.kind == "positive" else (1, 1) for column in self.schema.columns]
        return self.center.new_tensor(ranges).T
