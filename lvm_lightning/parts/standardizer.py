"""Rows in units of each column's standard deviation, so that a model does not depend on the user's."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from lvm_lightning.core.numerics.tracing import shows_any
from lvm_lightning.core.training.private_api import HoldsConstants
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
    """(x - center) / unit, where x is the logarithm of a column that has a log range."""

    center: Tensor
    unit: Tensor
    log_ranges: Tensor

    def __init__(self, schema: Schema, is_measured: bool = True) -> None:
        """One that `is_measured` by a fit stores its units. Any other has the schema's, without the wild cells."""
        super().__init__()
        self.schema = schema
        self.hold(log_ranges=schema.log_ranges())
        if is_measured:
            self.register_buffer("center", torch.zeros(schema.width, dtype=torch.float64))
            self.register_buffer("unit", torch.ones(schema.width, dtype=torch.float64))
        else:
            units = torch.tensor([(c.robust.center, c.robust.scale) for c in schema.columns], dtype=torch.float64)
            self.hold(center=units[:, 0].contiguous(), unit=units[:, 1].contiguous())

    def measure(self, rows: Tensor) -> None:
        """Measure the columns without their wild cells. One that is constant here keeps the schema's scale."""
        rows = require_finite(self.schema.flatten(rows, torch.float64))
        self.center, spread = self.schema.measured_on(rows.masked_fill(self.schema.is_wild(rows), torch.nan))
        known = spread.new_tensor([column.robust.scale for column in self.schema.columns] or [1.0])
        self.unit = spread.where(spread > 0, known)
        for j, column in enumerate(self.schema.columns):
            if column.categories or column.kind == "count":
                self.center[j], self.unit[j] = 0, 1

    def flat(self, x: Tensor) -> Tensor:
        """Return rows in their own units as (n, columns), in float64 and on this device."""
        return self.schema.flatten(x.to(self.center.device), torch.float64)

    def forward(self, x: Tensor) -> Tensor:
        return (logarithms.of(self.flat(x), self.log_ranges) - self.center).div_(self.unit)

    def undo(self, rows: Tensor) -> Tensor:
        """Return standardized rows (..., columns) in their own units and shape."""
        cells = logarithms.undo(torch.addcmul(self.center, self.unit, rows.to(self.center)), self.log_ranges)
        return cells.view(*rows.shape[:-1], *self.schema.shape)

    def log_jacobian(self, x: Tensor) -> Tensor:
        """Return what the units and the logarithms add to the log density of each row's observed cells."""
        x = x.to(self.unit.device)
        return self.of_logarithms(x) - (~x.isnan()).to(self.unit).flatten(1) @ self.unit.log()

    def of_logarithms(self, x: Tensor) -> Tensor | float:
        """Return the logarithms' part of that."""
        return logarithms.log_jacobian(x.to(self.unit.device), self.log_ranges)

    def log_slopes(self, rows: Tensor) -> Tensor:
        """Return the same for each cell, given standardized rows."""
        if not self.log_ranges.numel():
            return -self.unit.log()
        return logarithms.log_slopes(self.center + self.unit * rows, self.log_ranges) - self.unit.log()

    def moments(self, mean: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and standard deviation, in their own units, of cells that are Gaussian once standardized."""
        return logarithms.moments(torch.addcmul(self.center, self.unit, mean), self.unit * std, self.log_ranges)

    def filled(self, x: Tensor, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """Return x with its gaps filled from standardized moments, and each cell's standard deviation."""
        x, (mean, std) = x.to(mean), self.moments(mean, variance.clamp(min=0).sqrt())
        return mean.view_as(x).where(x.isnan(), x), std.where(x.isnan(), 0)
