"""A table's rows for a schema that is known already."""

from collections.abc import Collection
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from lvm_lightning.data.columns.encoding import encode, matched
from lvm_lightning.data.columns.targets import require_known_noise
from lvm_lightning.data.files.options import Conventions, ReadOptions
from lvm_lightning.data.files.table import ColumnType, Table
from lvm_lightning.data.parsing.cells import clean_text, typed
from lvm_lightning.data.schema import Column, Schema
from lvm_lightning.data.text import fold, listed


def conventions_of(values: Table, options: ReadOptions) -> dict[str, Any]:
    """Return what the options and the contents of a training table settled, as `Schema.reading` keeps it."""
    frame, decimal = values.frame, values.decimal
    if (
        decimal is None
        and values.delimiter is not None
        and (frame.head(1000).select_dtypes(float) % 1 > 0).any(axis=None)
    ):
        decimal = "."
    dates = [name for name, dtype in frame.dtypes.items() if dtype.kind == "M" and frame[name].count()]
    first_years = {fold(name): (frame[name].min().year + frame[name].max().year + 1) // 2 - 50 for name in dates}
    found = Conventions(options.delimiter, decimal, values.dayfirst, options.header_row, options.sheet, first_years)
    return asdict(found)


def as_in_training(schema: Schema, options: ReadOptions) -> ReadOptions:
    missing = schema.reading.get("missing") if options.missing is None else options.missing
    return replace(options, missing=missing, as_in_training=Conventions(**schema.reading.get("conventions", {})))


def rows_for(schema: Schema, cells: Table, options: ReadOptions) -> tuple[Table, Tensor]:
    """Return the table with its cells typed, and its rows as a tensor."""
    options = as_in_training(schema, options)
    names = matched(cells, schema)
    types: dict[str, ColumnType | None] = {}
    inputs = {cells.find(c.name, "the model, as an input,"): c for c in (schema.timing.inputs if schema.timing else ())}
    inputs |= conditions_in(cells, schema)
    for name, column in (dict(zip(names, schema.columns, strict=True)) | inputs).items():
        is_text = bool(column.categories) and isinstance(column.categories[0], str | bool)
        types[name] = "categorical" if is_text else "date" if column.kind == "date" else "real"
    if schema.timing is not None and schema.timing.time is not None:
        types[cells.find(schema.timing.time, "the model")] = None
    values = typed(cells, types, options)
    if values.by_convention:
        values = _with_likelier_mark(values, cells, dict(zip(names, schema.columns, strict=True)), options)
    for name in cells.frame.columns.intersection(list(schema.constants)):
        if cells.frame[name].dtype.kind == "O":
            values.frame[name] = clean_text(cells.frame[name], options.missing)
    rows = encode(values, schema.columns, names)
    require_known_noise(schema, rows, values)
    return values, rows


def conditions_in(table: Table, schema: Schema) -> dict[str, Column]:
    """Return the conditions that a table has, by its names. Without names, it has them only beside all the others."""
    if not table.named and table.frame.shape[1] <= len(schema.names):
        return {}
    return {name: column for column in schema.conditions if (name := table.named_like(column.name)) is not None}


def _with_likelier_mark(values: Table, cells: Table, columns: dict[str, Column], options: ReadOptions) -> Table:
    """Keep the training table's decimal mark, unless only the other gives the cells that table's magnitude."""
    open_names, mark = [name for name in values.by_convention if name in columns], "." if values.decimal == "," else ","
    other = typed(cells, dict.fromkeys(values.by_convention, "real"), replace(options, decimal=mark, footer_rows=0))

    def distance(table: Table) -> float:
        """Return how far the cells' magnitude is from the training cells', as the logarithm of their ratio."""
        pairs = ((table.frame[name].abs().median(), columns[name]) for name in open_names)
        return sum(abs(np.log(size) - _log_magnitude(column)) for size, column in pairs if size > 0)

    if distance(other) < distance(values) / 2:
        values = replace(values, frame=values.frame.assign(**other.frame[list(values.by_convention)]), decimal=mark)
    note = (
        f"The mark in {listed(list(map(repr, values.by_convention)))} could be for decimals or for thousands. After "
        f"the training table, {values.decimal!r} is taken as the decimal mark; data.decimal chooses another."
    )
    return replace(values, notes=[*values.notes, note])


def _log_magnitude(column: Column) -> float:
    if column.is_binned:
        return np.log(np.abs(np.array(column.categories, float)).mean())
    bulk = column.robust
    return bulk.center if column.is_on_log_scale else np.log(np.hypot(bulk.center, bulk.scale))


def key_columns(table: Table, keys: Collection[str]) -> pd.DataFrame:
    """Return those of `keys` that the table has: a new file need not bring its ids."""
    frame = table.frame[[name for key in keys if (name := table.named_like(key)) is not None]].copy()
    for name in frame.select_dtypes("str"):
        frame[name] = frame[name].str.strip()
    return frame
