"""A table in memory, and the options for reading one from a file."""

import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pandas as pd
import pyarrow as pa

from lvm_lightning.data.text import fold, listed
from lvm_lightning.errors import InputError

ColumnType = Literal["real", "categorical", "count", "date", "ordinal", "positive"]

MAX_COLUMNS = 20_000
MAX_CELLS = 500_000_000
_HYDRAS_VALUES = ("null", "true", "false", "inf", "nan")


class ValueLabels(NamedTuple):
    """What an SPSS or a Stata file says about a column of codes."""

    by_code: dict[float, str]
    measure: str  # nominal, ordinal, scale or unknown


@dataclass
class Table:
    """Named columns. A file's rows are indexed by their number as a spreadsheet shows it."""

    frame: pd.DataFrame
    source: str = "X"
    from_file: bool = False
    named: bool = True  # False where the columns had only positions
    delimiter: str | None = None
    decimal: str | None = None
    dayfirst: bool | None = None
    by_convention: tuple[str, ...] = ()  # columns whose decimal mark only the training table settled
    notes: list[str] = field(default_factory=list)
    orders: dict[str, list[Any]] = field(default_factory=dict)  # of ordinal columns' levels, where the user gave them
    first_rows: dict[int, str] = field(default_factory=dict)  # of each file, where there are several
    header_row: int | None = None  # of a text file or a sheet
    layer: str | None = None  # of an AnnData file
    index: tuple[str, ...] = ()  # the columns by which the file names its rows
    aside: dict[str, str] = field(default_factory=dict)  # others that it shows to be no measurements, with the reason
    value_labels: dict[str, ValueLabels] = field(default_factory=dict)

    def unmeasured(self) -> dict[str, str]:
        """Return the columns that are fitted only if the user asks for them, each with the reason."""
        why = "the file's index; data.columns or a type models it"
        return self.aside | dict.fromkeys(self.index, why)

    def where(self, row: Any, column: str) -> str:
        if self.first_rows:
            first = max(first for first in self.first_rows if first <= row)
            return f"{self.first_rows[first]}, row {row - first + 1}, column {column!r}"
        return f"{self.source}, row {row}, column {column!r}"

    def type_option(self, column: str, kind: str) -> str:
        """Return the option that sets a column's type, as the user would type it."""
        if not self.from_file:
            return f"column_types={{{column!r}: {kind!r}}}"
        is_plain = column.isascii() and column.isidentifier() and column.lower() not in _HYDRAS_VALUES
        escaped = column.replace('"', '\\"').replace("${", "\\${")
        return shlex.quote(f"data.{kind}=[{column}]" if is_plain else f'data.{kind}=["{escaped}"]')

    def named_like(self, name: str) -> str | None:
        """Return the column of that name, or the only one that differs from it just in case or spacing."""
        names = self.frame.columns
        if name in names:
            return name
        alike = [other for other in names if fold(other) == fold(name)]
        return alike[0] if len(alike) == 1 else None

    def find(self, name: str, asked_by: str) -> str:
        if (found := self.named_like(name)) is not None:
            return found
        shown = listed(list(map(repr, self.frame.columns)), 30)
        raise InputError(f"{self.source} has no column {name!r}, which {asked_by} needs. Its columns: {shown}.")


def require_size(source: str, rows: int, columns: int) -> None:
    if columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise InputError(
            f"{source} has about {rows:,} rows and {columns:,} columns, and the limits are {MAX_COLUMNS:,} columns "
            f"and {MAX_CELLS:,} cells in memory; save a part of it. "
            "Most models can stream a .npy or Parquet file of any length."
        )


def require_bytes(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise InputError(f"{path} holds {size / 2**30:.1f} GiB, and the limit is {limit // 2**30}; save it as Parquet.")


def as_objects(cells: pd.Series) -> pd.Series:
    """Return python's values for a column that has one of Arrow's own types, with bytes in hexadecimal."""
    if not isinstance(cells.dtype, pd.ArrowDtype):
        return cells
    values = pa.array(cells).to_pylist()
    return pd.Series([cell.hex() if isinstance(cell, bytes) else cell for cell in values], cells.index, object)
