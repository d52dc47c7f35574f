"""Typed columns to a tensor and back, by a schema."""

import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lvm_lightning.data.columns.contents import numbers_in
from lvm_lightning.data.columns.levels import position_of
from lvm_lightning.data.files.table import Table
from lvm_lightning.data.parsing.dates import timestamps
from lvm_lightning.data.schema import Column, Schema, nearest_level
from lvm_lightning.data.text import listed
from lvm_lightning.errors import InputError

_FARTHEST = 10  # times the range of a column's few values; a number beyond that is near none of them
_EPOCH, _DAY = pd.Timestamp("1970-01-01"), pd.Timedelta(days=1)
_LARGEST = 1e150  # its square is still finite


def matched(table: Table, schema: Schema) -> list[str]:
    """Return the table's name for each modelled column: by name where both sides have names, else by position."""
    if table.named and schema.named:
        return [table.find(column.name, "the model") for column in schema.columns]
    given, modelled = list(table.frame.columns), [column.name for column in schema.columns]
    if len(given) == len(schema.names):
        by_position = dict(zip(schema.names, given, strict=True))
        return [by_position[name] for name in modelled]
    aside = {*schema.skipped, *schema.keys, *(column.name for column in schema.conditions)} - {*schema.names}
    is_described = "transpose" in schema.reading  # a sparse matrix, beside its row table
    if (
        len(given) != len(modelled)
        and not schema.named
        and (aside or is_described)
        and {*schema.names, *aside} <= set(given)
    ):
        return modelled  # laid out as the training file was, ids and times included
    if len(given) != len(modelled):
        raise InputError(f"{table.source} has {len(given)} columns, and the model was fitted on {len(modelled)}.")
    return given


def encode(table: Table, columns: Sequence[Column], names: Sequence[str], takes_gaps: bool = True) -> Tensor:
    """Return a tensor (rows, columns), with NaN for missing. An array of floats is used without a copy.

    Without `takes_gaps` the caller refuses a missing cell, so no error advises one.
    """
    frame = table.frame if list(table.frame.columns) == list(names) else table.frame[list(names)]
    kinds, dtypes = set(map(_encoded_as, columns)), set(frame.dtypes)
    if kinds == {"real"} and dtypes in ({np.dtype("f8")}, {np.dtype("f4")}):
        matrix = frame.to_numpy()
    elif kinds == {"count"} and all(isinstance(d, np.dtype) and d.kind in "iuf" for d in dtypes):  # often thousands
        matrix = frame.to_numpy(float)
        for j in np.flatnonzero(((matrix < 0) | (np.floor(matrix) < matrix)).any(0)).tolist():
            _encode_column(table, columns[j], names[j])  # to say where
    else:
        matrix = np.empty((len(columns), len(frame))).T
        for j, (column, name) in enumerate(zip(columns, names, strict=True)):
            matrix[:, j] = _encode_column(table, column, name, takes_gaps)
    with warnings.catch_warnings(action="ignore"):  # torch warns of read-only arrays, which are never written to
        rows = torch.from_numpy(matrix if min(matrix.strides) >= 0 else matrix.copy())
    _refuse_infinite(table, rows, names, takes_gaps)
    return rows


def rows_of(table: Table, schema: Schema) -> Tensor:
    """Return all rows of the table whose columns the schema describes."""
    return encode(table, schema.columns, schema.value_names)


def _encoded_as(column: Column) -> str:
    return "logged" if column.logged else "count" if column.is_declared_count else column.kind


def _encode_column(table: Table, column: Column, name: str, takes_gaps: bool = True) -> np.ndarray:
    cells = table.frame[name]
    if column.categories and column.bulk is not None:  # a tensor has no place for a wild category
        numbers = _encode_column(table, Column(name), name)
        cells = cells.mask((numbers < column.bulk.low) | (numbers > column.bulk.high))
    if column.is_binned:
        numbers = np.where(cells.isna(), np.nan, _encode_column(table, Column(name), name))
        values, (low, *_, high) = binned(numbers, column), map(float, column.categories)
        values[np.abs(numbers - (low + high) / 2) > _FARTHEST * (high - low)] = np.nan
        problem = (
            f"is far from the values that the model knows, {listed(list(map(str, column.categories)))}. Correct it, "
            f"or fit with {table.type_option(name, 'real')}."
        )
    elif column.categories:
        codes, seen = pd.factorize(cells)
        positions = [position_of(value, column.categories) for value in seen]
        values = np.array([*positions, np.nan], dtype=float)[codes]
        known = listed(list(map(repr, column.categories)), 20)
        what = (
            "none of this column's ordered levels"
            if column.kind == "ordinal"
            else "a category that the model has not seen"
        )
        other = "leave the cell empty" if takes_gaps else "fit again with rows that have it"
        problem = f"is {what}. The model knows {known}; use one, or {other}."
    elif column.kind == "date":
        dates = timestamps(cells, column.date_format)
        values, problem = ((dates - _EPOCH) / _DAY).to_numpy(float), "is no date; write dates as 2024-01-31."
    else:
        values, problem = numbers_in(cells), "is no number; correct it."
        if _encoded_as(column) == "count":
            values = np.where((values >= 0) & (values == np.floor(values)), values, np.nan)
            problem = "is no count (0, 1, 2, ...); correct it."
        elif column.kind == "positive" or column.logged:
            values, problem = np.where(values > 0, values, np.nan), "has no logarithm; it must be a number above 0."
            values = np.log(values) if column.logged else values
    if (lost := np.isnan(values) & cells.notna().to_numpy()).any():
        row = int(lost.argmax())
        raise InputError(f"{table.where(cells.index[row], name)}: {cells.iloc[[row]].tolist()[0]!r} {problem}")
    return values


def binned(numbers: np.ndarray, column: Column) -> np.ndarray:
    """Return the position of each number's nearest category."""
    return np.where(np.isnan(numbers), np.nan, nearest_level(numbers, column.categories))


def _refuse_infinite(table: Table, rows: Tensor, names: Sequence[str], takes_gaps: bool) -> None:
    if rows.sum().abs() < _LARGEST:  # one quick pass settles a table without gaps
        return
    for start in range(0, len(rows), 4096):
        for row, j in (rows[start : start + 4096].abs().double() > _LARGEST).nonzero()[:1].tolist():
            remedy = "list it in data.missing" if table.from_file else "replace it by NaN"
            other = f", or {remedy} to treat it as missing" if takes_gaps else ""
            raise InputError(
                f"{table.where(table.frame.index[start + row], names[j])}: {rows[start + row, j].item()} is infinite "
                f"or too large to model. Correct it{other}."
            )


def possible(schema: Schema, rows: Tensor) -> Tensor:
    """Return the rows with each cell at the nearest value that its column can hold."""
    supports = {j: column.support for j, column in enumerate(schema.columns) if column.support}
    if not supports:
        return rows
    cells = rows.double().numpy().copy()
    for j, support in supports.items():
        cells[:, j] = support.nearest(cells[:, j])
    return torch.from_numpy(cells)


def decode(schema: Schema, rows: Tensor, index: pd.Index | None = None) -> pd.DataFrame:
    """Return named columns in the user's units, categories and order, with the constant ones put back."""
    names = [column.name for column in schema.columns]
    frame = pd.DataFrame(rows.double().cpu().numpy(), index, names, copy=any(c.logged for c in schema.columns))
    for column in schema.columns:
        if column.categories:
            frame[column.name] = pd.Series(column.categories).to_numpy()[frame[column.name].to_numpy(int)]
        elif column.logged:
            frame[column.name] = np.exp(frame[column.name])
        elif column.kind == "date":
            frame[column.name] = _EPOCH + pd.to_timedelta((frame[column.name] * 86400).round(), unit="s")
    if not schema.constants:
        return frame
    frame = pd.concat([frame, pd.DataFrame(schema.constants, frame.index)], axis=1)
    return frame[[name for name in schema.names if name in frame]]
