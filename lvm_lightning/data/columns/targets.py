"""Rows for a model that predicts: the inputs, then the target's known noise if any, then the targets."""

import math
from collections.abc import Mapping
from dataclasses import replace

import pandas as pd
import torch
from torch import Tensor

from lvm_lightning.data.columns.choice import MAX_CATEGORIES, refuse_respellings
from lvm_lightning.data.columns.encoding import encode
from lvm_lightning.data.columns.levels import categories_of
from lvm_lightning.data.files.table import ColumnType, Table
from lvm_lightning.data.schema import COUNTS, Column, Needs, Schema, Support
from lvm_lightning.errors import InputError


def with_targets(
    inputs: Schema,
    rows: Tensor,
    table: Table,
    needs: Needs,
    noise_std: str | None = None,
    types: Mapping[str, ColumnType] | None = None,
) -> tuple[Schema, Tensor]:
    """Append the targets to the inputs. `table` holds them, and last of all any known noise."""
    names = list(table.frame.columns[: -1 if noise_std else None])
    if noise_std in names:
        raise InputError(
            f"{table.source}: {noise_std!r} cannot be both the target and its noise_std; name another column."
        )
    if len(names) > 1 and not needs.several_targets:
        raise InputError(f"{table.source}: there are {len(names)} targets, and only gp takes several; give one.")
    added = (
        *([Column(noise_std)] if noise_std else []),
        *(_target(table, name, needs, types or {}) for name in names),
    )
    if len({column.kind for column in added[-len(names) :]}) > 1:
        raise InputError(f"{table.source}: the targets share one scale, so call all of them positive, or none.")
    columns, named = inputs.columns + added, {"target": names[-1], "target_count": len(names), "noise_std": noise_std}
    schema = replace(inputs, shape=(len(columns),), columns=columns, **named)
    rows = torch.cat([rows.double(), encode(table, added, [column.name for column in added]).double()], 1)
    require_known_noise(schema, rows, table)
    return schema, rows


def noise_column(targets: pd.DataFrame) -> str | None:
    """Return the name of the known noise among targets that were given in Python."""
    return "noise_std" if "noise_std" in targets.columns[1:] else None


def _target(table: Table, name: str, needs: Needs, types: Mapping[str, ColumnType]) -> Column:
    cells: pd.Series = table.frame[name]
    if cells.isna().all():
        raise InputError(f"{table.source}: the target {name!r} has no value in any row.")
    if needs.target == "categorical":
        return _classes(table, name)
    if table.from_file and cells.dtype.kind not in "biuf":
        raise InputError(f"{table.source}: the target {name!r} holds no numbers; for classes, use a classifier.")
    asked = types.get(name) if needs.infers else None
    if asked == "positive" and needs.target_kind == "real":
        if not needs.target_logarithm:
            raise InputError(
                f"{table.type_option(name, asked)} models the target's logarithm, which needs the Gaussian likelihood "
                "and target_transform=auto or log; leave one of them out."
            )
        return Column(name, "positive")
    if asked == "count" and needs.target_kind == "real":
        return Column(name, support=COUNTS, is_declared_count=True)
    if asked in ("positive", "count") and asked != needs.target_kind:
        raise InputError(
            f"{table.type_option(name, asked)} is not the type that this model's target has; leave it out."
        )
    return Column(name, needs.target_kind, support=Support() if asked == "real" else None)


def _classes(table: Table, target: str) -> Column:
    classes = categories_of(table.frame[target])
    if len(classes) > MAX_CATEGORIES:
        raise InputError(
            f"{table.source}: the target {target!r} has {len(classes):,} different values, and the limit is "
            f"{MAX_CATEGORIES} classes; for a quantity, use a regression model."
        )
    if table.from_file:
        refuse_respellings(table, target, classes)
    return Column(target, "categorical", categories=classes)


def require_known_noise(schema: Schema, rows: Tensor, table: Table) -> None:
    """A row needs its noise_std, unless it is set aside for having no target."""
    if schema.noise_std is not None:
        for row in (~(rows[:, -2] >= 0) & ~rows[:, -1].isnan()).nonzero()[:1, 0].tolist():
            where = table.where(table.frame.index[row], schema.noise_std)
            raise InputError(f"{where}: a target's known standard deviation must be a number, 0 or more.")


def of_pictures(shape: tuple[int, ...], measured: tuple[Column, ...] = ()) -> Schema:
    """Return the schema of inputs that are the pixels of images."""
    columns = measured or (Column(""),) * math.prod(shape)
    columns = tuple(replace(column, name=f"pixel {j}", bulk=None) for j, column in enumerate(columns))
    return Schema((len(columns),), columns, picture=tuple(shape))
