"""The columns that a model's rows are conditioned on. As a tensor they are (rows, conditions), like any other cells."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import scipy.stats
from torch import Tensor

from lvm_lightning.data.columns.choice import describe
from lvm_lightning.data.columns.encoding import encode
from lvm_lightning.data.columns.levels import as_number, categories_of
from lvm_lightning.data.files.table import ColumnType, Table
from lvm_lightning.data.schema import Column, Needs
from lvm_lightning.data.statistics.sampling import thin
from lvm_lightning.errors import InputError

_FEW_LEVELS = 20
_JUDGED_ROWS, _JUDGED_COLUMNS = 20_000, 100
_REPEATS, _DEGREE = 4, 5  # the fewest rows of a level that is judged; of the curve that a quantity may follow


def choose_conditions(
    table: Table, names: Sequence[str], types: Mapping[str, ColumnType], rows: Any = None
) -> tuple[tuple[Column, ...], Tensor]:
    """Describe and encode these columns. Whole numbers with few values, such as labels or batches, are categories.

    So are those with many, if the modelled `rows`, an array or a sparse matrix, differ from each number to the next.
    """
    columns = []
    for name in names:
        cells = table.frame[name]
        is_whole = cells.dtype.kind in "iuf" and (cells.dropna() % 1 == 0).all()
        if name not in types and is_whole and (0 < cells.nunique() <= _FEW_LEVELS or _are_labels(cells, rows)):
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


def _are_labels(cells: pd.Series, rows: Any) -> bool:
    """Test whether the levels' means leave any smooth curve in their number, by the F statistic for lack of fit."""
    if rows is None or not rows.shape[1] or cells.hasnans or cells.nunique() > len(cells) / _REPEATS:
        return False
    at, columns = thin(np.arange(len(cells)), _JUDGED_ROWS), thin(np.arange(rows.shape[1]), _JUDGED_COLUMNS)
    sample = rows[np.ix_(at, columns)]
    ranks = pd.DataFrame(sample.toarray() if scipy.sparse.issparse(sample) else sample).rank(pct=True).fillna(0.5)
    levels = ranks.groupby(cells.to_numpy(float)[at])
    sizes, means = levels.size(), levels.mean()
    within = (ranks - levels.transform("mean")).pow(2).sum().to_numpy() / (len(ranks) - len(sizes) or 1)
    weights, means = np.sqrt(sizes[sizes >= _REPEATS].to_numpy())[:, None], means[sizes >= _REPEATS].to_numpy()
    if (dof := len(means) - _DEGREE - 1) < 2 or not (varies := ranks.std().to_numpy() > 0).any():
        return False
    curves = weights * np.polynomial.legendre.legvander(np.linspace(-1, 1, len(means)), _DEGREE)
    lack_of_fit = np.linalg.lstsq(curves, weights * means)[1] / dof
    return np.mean((lack_of_fit / within.clip(1e-12))[varies]) > max(2, scipy.stats.chi2.isf(1e-3, dof) / dof)


def encode_conditions(table: Table, columns: Sequence[Column], names: Sequence[str]) -> Tensor:
    for name in names:
        if (gaps := table.frame[name].isna().to_numpy()).any():
            raise InputError(
                f"{table.where(table.frame.index[gaps.argmax()], name)} is missing, and every row needs its condition; "
                f"{gaps.sum():,} row(s) lack it. Fill it in, perhaps as a category of its own, or leave those rows out."
            )
    numeric = [
        name
        for name, column in zip(names, columns, strict=True)
        if column.kind != "date" and not any(isinstance(level, str) for level in column.categories)
    ]
    frame = table.frame[list(names)]
    for name in numeric:
        frame[name] = as_numbers(frame[name])
    return encode(replace(table, frame=frame), columns, names, takes_gaps=False).double()


def as_numbers(cells: pd.Series) -> pd.Series:
    """Return the cells with numbers in place of the text that spells them."""
    return cells.astype(object).map(as_number) if cells.dtype.kind == "O" else cells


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
