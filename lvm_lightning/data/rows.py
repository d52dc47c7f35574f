"""A table's rows for a schema that is known already."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pandas as pd
from torch import Tensor

from lvm_lightning.data.encoding import encode, matched
from lvm_lightning.data.schema import Schema
from lvm_lightning.data.splits import Part
from lvm_lightning.data.table import ColumnType, ReadOptions, Table
from lvm_lightning.data.targets import require_inputs
from lvm_lightning.data.values import clean_text, typed


def rows_for(schema: Schema, cells: Table, options: ReadOptions) -> tuple[Table, Tensor]:
    """The cells typed, and their rows."""
    if options.missing is None:
        options = replace(options, missing=schema.reading.get("missing"))
    names = matched(cells, schema)
    types: dict[str, ColumnType | None] = {}
    inputs = {cells.find(c.name, "the model, as an input,"): c for c in (schema.timing.inputs if schema.timing else ())}
    for name, column in (dict(zip(names, schema.columns, strict=True)) | inputs).items():
        is_text = bool(column.categories) and isinstance(column.categories[0], str | bool)
        types[name] = "categorical" if is_text else "date" if column.kind == "date" else "real"
    if schema.timing is not None and schema.timing.time is not None:
        types[cells.find(schema.timing.time, "the model")] = None
    values = typed(cells, types, options)
    for name in cells.frame.columns.intersection(list(schema.constants)):
        if cells.frame[name].dtype.kind == "O":
            values.frame[name] = clean_text(cells.frame[name], options.missing)
    rows = encode(values, schema.columns, names)
    if schema.target is not None:
        require_inputs(schema, rows, values)
    return values, rows


def key_columns(table: Table, keys: Collection[str]) -> pd.DataFrame:
    """Those of `keys` that the table has: a new file need not bring its ids."""
    frame = table.frame[[name for key in keys if (name := table.named_like(key)) is not None]].copy()
    for name in frame.select_dtypes("str"):
        frame[name] = frame[name].str.strip()
    return frame


def part_of(table: Table, rows: Tensor, schema: Schema, label: str | None) -> Part:
    labels = None
    if label is not None and (label := table.named_like(label)) is not None:
        labels = clean_text(table.frame[label], schema.reading["missing"]).to_numpy(object, na_value="(missing)")
    return Part(rows, labels, key_columns(table, schema.keys))


def empty_rows(rows: Tensor, schema: Schema) -> np.ndarray:
    """The positions of those without a value, or without a target: they say nothing, and would each score 0."""
    suspects = rows[:, -1].isnan().nonzero()[:, 0]
    return (suspects if schema.target else suspects[rows[suspects].isnan().all(1)]).numpy()


def set_aside_note(schema: Schema, count: int, part: str, first: int) -> str:
    what = "a target" if schema.target else "any value"
    return f"Rows without {what} are set aside: {count:,} of {part}, the first at row {first}."


def observed(part: Part, schema: Schema, name: str, notes: list[str]) -> Part:
    empty = empty_rows(part.rows, schema)
    if len(empty) and part.keys is not None:
        notes.append(set_aside_note(schema, len(empty), name, part.keys.index[empty[0]]))
    return part.take(np.delete(np.arange(len(part)), empty))
