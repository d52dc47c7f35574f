"""The option `standardize` of the models that have one noise variance for all columns."""

from typing import Literal

from torch import Tensor

from lvm_lightning.data.schema import Needs, Schema
from lvm_lightning.data.statistics import shared_unit
from lvm_lightning.data.statistics.sampling import thin

Standardize = bool | Literal["auto"]


def needs_of(standardize: Standardize) -> Needs:
    """A constant column has no unit of its own, and a logarithm shares none."""
    keeps_constants = "if_alike" if standardize == "auto" else not standardize
    return Needs(keeps_constant_columns=keeps_constants, logarithms=bool(standardize))  # type: ignore[arg-type]


def choose(
    schema: Schema, variance: Tensor, sample: Tensor, components: int | None, standardize: Standardize
) -> Tensor:
    """Return the unit of each column, given its variance and a sample of the rows."""
    if standardize == "auto":
        is_mixed = len({column.is_on_log_scale for column in schema.columns}) > 1
        standardize = not schema.is_image and (
            is_mixed or not shared_unit.suits(schema.modelled(thin(sample, 1000)), variance.sqrt(), components)
        )
    return schema.units(variance, standardize)


def differ(standardize: Standardize, unit: Tensor) -> bool:
    """Say whether a fitted model measures each column by its own standard deviation."""
    return bool((unit != unit[0]).any()) if standardize == "auto" else standardize


def choices(standardize: Standardize, unit: Tensor) -> list[str]:
    if standardize != "auto" or len(unit) < 2:
        return []
    if differ(standardize, unit):
        return ["the columns differ in scale, so each is standardized (standardize=true)"]
    return ["the columns are of like scale, so they keep their units (standardize=false)"]
