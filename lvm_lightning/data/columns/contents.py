"""What a described column holds, as read from its cells before anything is encoded."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from lvm_lightning.data.columns.levels import position_of
from lvm_lightning.data.files.table import Table
from lvm_lightning.data.parsing.dates import timestamps
from lvm_lightning.data.schema import Column, Value
from lvm_lightning.data.statistics.scaling import column_sample


def numbers_in(cells: pd.Series) -> np.ndarray:
    """Return the cells as floats, with NaN for those that are missing or are no number."""
    numbers = cells if cells.dtype.kind in "biuf" else pd.to_numeric(cells.astype(object), errors="coerce")
    return numbers.to_numpy(float, na_value=np.nan)


def numbers_of(rows: pd.DataFrame, columns: Sequence[Column]) -> np.ndarray:
    """Return a few rows as a matrix, in which a column of categories or dates is NaN."""
    rows = rows[[column.name for column in columns]]
    is_number = np.array([not column.categories and column.kind != "date" for column in columns], bool)
    if all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in set(rows.dtypes)):  # often thousands
        return np.where(is_number, rows.to_numpy(float), np.nan)
    matrix = np.full(rows.shape, np.nan)
    for j in np.flatnonzero(is_number):
        matrix[:, j] = numbers_in(rows.iloc[:, j])
    return matrix


def sample_of(table: Table, columns: Sequence[Column]) -> np.ndarray:
    return numbers_of(column_sample(table.frame), columns)


def positions_held(table: Table, column: Column) -> set[float]:
    """Return the position of each category that a cell has, and NaN if one has none. Wild cells do not count."""
    held = table.frame[column.name].dropna().drop_duplicates()
    if column.bulk is not None:
        held = held[~(((numbers := numbers_in(held)) < column.bulk.low) | (numbers > column.bulk.high))]
    return {position_of(value, column.categories) for value in held.tolist()}


def few_values(table: Table, columns: Sequence[Column], sample: np.ndarray) -> list[list[Value] | None]:
    """Return each column's values if they are at most two, and else None. The `sample` rules most columns out.

    A column with a cell that it cannot hold has None too, so that it is kept and its encoding names the cell.
    """
    low, high = np.fmin.reduce(sample, 0, initial=np.inf), np.fmax.reduce(sample, 0, initial=-np.inf)
    has_more = ((sample > low) & (sample < high)).any(0)
    return [None if more else _few_values(table, column) for column, more in zip(columns, has_more, strict=True)]


def _few_values(table: Table, column: Column) -> list[Value] | None:
    cells = table.frame[column.name]
    if column.categories:
        if column.kind != "ordinal":  # its cells gave the categories
            return list(column.categories) if len(column.categories) <= 2 else None
        held = positions_held(table, column)
        is_few = len(held) <= 2 and not any(map(math.isnan, held))
        return [column.categories[int(k)] for k in sorted(held)] if is_few else None
    if column.kind == "date":
        dates = timestamps(cells.dropna().drop_duplicates(), column.date_format).drop_duplicates()
        return [str(date) for date in dates] if len(dates) <= 2 and not dates.hasnans else None
    numbers = numbers_in(cells)
    if len(numbers := numbers[~np.isnan(numbers)]) < cells.count():
        return None
    ends = sorted({float(numbers.min()), float(numbers.max())}) if len(numbers) else []
    return [*ends] if np.isin(numbers, ends).all() and all(_can_hold(column, end) for end in ends) else None


def _can_hold(column: Column, number: float) -> bool:
    if column.kind == "count" or column.is_declared_count:
        return number >= 0 and number.is_integer()
    return math.isfinite(number) and (number > 0 or not (column.logged or column.kind == "positive"))
