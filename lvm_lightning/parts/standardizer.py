"""Rows in units of each column's standard deviation, so that a model does not depend on the user's."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from lvm_lightning.core.numerics.tracing import shows_any
from lvm_lightning.core.training.internals import HoldsConstants
from lvm_lightning.data.schema import Schema
from lvm_lightning.data.statistics import logarithms
from lvm_lightning.errors import InputError


def require_finite(rows: Tensor) -> Tensor:
    if shows_any(~rows.nansum().isfinite()):
        raise InputError("A cell is infinite; correct it, or make it NaN to treat it as missing.")
    return rows


def imputed(schema: Schema, x: Tensor, guess: Callable[[Tensor], Iterable[Tensor]]) -> tuple[Tensor, Tensor]:
    """Fill the gaps by `guess`, which gets the positions of the rows that have any, and gives values and spreads.

    An observed cell keeps its value, and has the standard deviation 0, or for a category the probability 1.
    """
    filled = schema.flatten(x, torch.float64).clone()
    spread = filled.new_tensor([bool(column.categories) for column in schema.columns] or [0]).expand_as(filled).clone()
    if len(gappy := filled.isnan().any(1).nonzero()[:, 0]):
        gaps = filled[gappy].isnan()
        for result, guessed in zip((filled, spread), guess(gappy), strict=True):
            result[gappy] = guessed.where(gaps, result[gappy])
    return filled, spread


class Standardizer(HoldsConstants):
    center: Tensor
    unit: Tensor
    log_ranges: Tensor  # of the columns whose logarithms are standardized

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.schema = schema
        self.hold(log_ranges=schema.log_ranges())
        self.register_buffer("center", torch.zeros(schema.width, dtype=torch.float64))
        self.register_buffer("unit", torch.ones(schema.width, dtype=torch.float64))

    def measure(self, rows: Tensor) -> None:
        """Measure the columns without their wild cells. One that is constant here keeps the schema's scale."""
        rows = require_finite(self.schema.flatten(rows, torch.float64))
        self.center, spread = self.schema.measured_on(rows.masked_fill(self.schema.is_wild(rows), torch.nan))
        known = spread.new_tensor([column.robust.scale for column in self.schema.columns] or [1.0])
        self.unit = spread.where(spread > 0, known)
        for j, column in enumerate(self.schema.columns):
            if column.categories or column.kind == "count":
                self.center[j], self.unit[j] = 0, 1

    def forward(self, x: Tensor) -> Tensor:
        rows = self.schema.flatten(x.to(self.center.device), torch.float64)
        return (logarithms.of(rows, self.log_ranges) - self.center).div_(self.unit)

    def log_jacobian(self, x: Tensor) -> Tensor:
        """Return what the units add to the log density of each row's observed cells."""
        x = x.to(self.unit.device)
        return logarithms.log_jacobian(x, self.log_ranges) - (~x.isnan()).to(self.unit).flatten(1) @ self.unit.log()

    def undo(self, rows: Tensor) -> Tensor:
        return logarithms.undo(self.center + self.unit * rows, self.log_ranges).view(len(rows), *self.schema.shape)

    def filled(self, x: Tensor, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """Return x with its gaps filled from standardized moments, and each cell's standard deviation."""
        x, std = x.to(mean), self.unit * variance.clamp(min=0).sqrt()
        mean, std = logarithms.moments(self.center + self.unit * mean, std, self.log_ranges)
        return mean.view_as(x).where(x.isnan(), x), std.where(x.isnan(), 0)
