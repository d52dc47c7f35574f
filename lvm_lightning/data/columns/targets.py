"""Rows for a model that predicts: the inputs, then the target's known noise if any, then the target."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lvm_lightning.data.columns.choice import MAX_CATEGORIES, categories_of, refuse_respellings
from lvm_lightning.data.columns.encoding import encode
from lvm_lightning.data.files.table import Table
from lvm_lightning.data.schema import Column, Needs, Schema
from lvm_lightning.errors import InputError


def with_target(inputs: Schema, rows: Tensor, source: Table, table: Table, needs: Needs) -> tuple[Schema, Tensor]:
    """Append the target to the inputs, which came from `source`. `table` holds the target, then any known noise."""
    target, noise_std = table.frame.columns[0], next(iter(table.frame.columns[1:]), None)
    if noise_std == target:
        raise InputError(
            f"{table.source}: {target!r} cannot be both the target and its noise_std; name another column."
        )
    cells = table.frame[target]
    if cells.isna().all():
        raise InputError(f"{table.source}: the target {target!r} has no value in any row.")
    column = _classes(table, target) if needs.target == "categorical" else Column(target)
    if table.from_file and needs.target == "real" and cells.dtype.kind not in "biuf":
        raise InputError(f"{table.source}: the target {target!r} holds no numbers; for classes, use a classifier.")
    added = (column,) if noise_std is None else (Column(noise_std), column)
    columns = inputs.columns + added
    schema = replace(inputs, shape=(len(columns),), columns=columns, target=target, noise_std=noise_std)
    rows = torch.cat([rows.double(), encode(table, added, [column.name for column in added]).double()], 1)
    require_inputs(schema, rows, source)
    return schema, rows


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


def require_inputs(schema: Schema, rows: Tensor, table: Table) -> None:
    """A row needs all its inputs, unless it is set aside for having no target."""
    wrong = rows.isnan()
    if schema.noise_std is not None:
        wrong[:, -2] |= rows[:, -2] < 0
    if schema.target is not None:
        wrong &= ~wrong[:, -1:].clone()
    for row, j in np.argwhere(wrong.numpy())[:1].tolist():
        where = table.where(table.frame.index[row], schema.columns[j].name)
        if schema.columns[j].name == schema.noise_std:
            raise InputError(f"{where}: a target's known standard deviation must be a number, 0 or more.")
        raise InputError(
            f"{where} is missing (NaN), and this model needs every input; {int(wrong.any(1).sum()):,} row(s) lack one. "
            "Fill the gaps, as the task impute of a PPCA or a VAE does, or leave out the rows or the column."
        )
