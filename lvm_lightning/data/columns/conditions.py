"""The columns that a model's rows are conditioned on. As a tensor they are (rows, conditions), like any other cells."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from lvm_lightning.data.columns.choice import categories_of, describe
from lvm_lightning.data.columns.encoding import encode
from lvm_lightning.data.files.table import ColumnType, Table
from lvm_lightning.data.schema import Column, Needs
from lvm_lightning.errors import InputError

_FEW_LEVELS = 20


def choose_conditions(
    table: Table, names: Sequence[str], types: Mapping[str, ColumnType]
) -> tuple[tuple[Column, ...], Tensor]:
    """Describe and encode these columns. Whole numbers with few values, such as labels or batches, are categories."""
    columns = []
    for name in names:
        cells = table.frame[name]
        is_whole = cells.dtype.kind in "iuf" and (cells.dropna() % 1 == 0).all()
        if name not in types and is_whole and 0 < cells.nunique() <= _FEW_LEVELS:
            column: Column | str = Column(name, "categorical", categories=categories_of(cells))
        else:
            column = describe(table, name, types.get(name), True, Needs(categories=True))
        if isinstance(column, Column) and cells.nunique() == 1:
            raise InputError(
                f"{table.source}: the condition {name!r} is {cells.dropna().tolist()[0]!r} in every row, so it tells "
                "nothing; give the name of a column that varies, or a value for each row."
            )
        if isinstance(column, str):
            raise InputError(f"{table.source}, column {name!r} cannot be a condition: it is {column}.")
        columns.append(column)
    values = encode_conditions(table, columns, names)
    scaled = (
        replace(c, center=v.mean().item(), scale=v.std(correction=0).item() or 1.0)
        for c, v in zip(columns, values.T, strict=True)
    )
    return tuple(scaled), values


def encode_conditions(table: Table, columns: Sequence[Column], names: Sequence[str]) -> Tensor:
    for name in names:
        if (gaps := table.frame[name].isna().to_numpy()).any():
            raise InputError(
                f"{table.where(table.frame.index[gaps.argmax()], name)} is missing, and every row needs its condition; "
                f"{gaps.sum():,} row(s) lack it. Fill it in, perhaps as a category of its own, or leave those rows out."
            )
    try:
        return encode(table, columns, names).double()
    except InputError as error:
        raise InputError(str(error).replace(", or leave the cell empty", " of those")) from None


def as_condition_table(given: Any, rows: int, names: Sequence[str] = ()) -> Table:
    """Return what a user gave as `condition`, with a line for each row.

    It is a value, a sequence, a data frame, or a dictionary of values or sequences. One line serves all rows.
    """
    given = given.detach().cpu().numpy() if isinstance(given, Tensor) else given
    if len(names) > 1 and isinstance(given, list | tuple | pd.Series | np.ndarray) and np.shape(given) == (len(names),):
        given = given.to_dict() if isinstance(given, pd.Series) else dict(zip(names, given, strict=True))
    named = isinstance(given, Mapping | pd.DataFrame)
    try:
        if isinstance(given, Mapping):
            frame = pd.DataFrame(
                {key: np.resize(np.asarray(v), rows) if np.size(v) == 1 else np.asarray(v) for key, v in given.items()}
            )
        else:
            frame = pd.DataFrame([given] if np.ndim(given) == 0 else given).reset_index(drop=True)
    except ValueError as error:
        raise InputError(f"condition must have one value, or one for each row: {error}.") from None
    if len(frame) not in (1, rows):
        raise InputError(f"condition has {len(frame):,} rows; give one value, or one for each of the {rows:,} rows.")
    if not named and names and frame.shape[1] != len(names):
        raise InputError(
            f"condition has {frame.shape[1]} column(s), and the model has {list(names)}; "
            "give a dictionary or a data frame."
        )
    if not named and not (isinstance(given, pd.Series) and isinstance(given.name, str) and not names):
        width = frame.shape[1]
        frame.columns = list(names) or (["condition"] if width == 1 else [f"condition {j + 1}" for j in range(width)])
    frame = frame.rename(columns=str).infer_objects()
    return Table(frame if len(frame) == rows else frame.iloc[np.zeros(rows, int)].reset_index(drop=True), "condition")


def conditions_from(given: Any, columns: Sequence[Column], rows: int) -> Tensor:
    """Encode what a user gave as `condition` for a fitted model."""
    table = as_condition_table(given, rows, [column.name for column in columns])
    return encode_conditions(table, columns, [table.find(column.name, "the model") for column in columns])


def conditions_of_tensor(values: Tensor) -> tuple[Column, ...]:
    """Describe the conditions of a DataLoader. Integers are the numbers of categories, from 0."""
    values = values.reshape(len(values), -1)
    table = as_condition_table(values, len(values))
    if values.is_floating_point():
        return choose_conditions(table, list(table.frame), dict.fromkeys(table.frame, "real"))[0]
    sizes = zip(table.frame, values.long().amax(0).tolist(), strict=True)
    return tuple(Column(name, "categorical", categories=tuple(range(most + 1))) for name, most in sizes)
