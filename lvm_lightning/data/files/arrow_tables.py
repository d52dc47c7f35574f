"""An Arrow table, from a Parquet or a Feather file, becomes cells. The index that pandas stored is no measurement."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import feather

from lvm_lightning.data.files.header import column_names
from lvm_lightning.data.files.table import Table, require_size
from lvm_lightning.data.text import tidy

FEATHER_SUFFIXES = (".feather", ".arrow")
_UNNAMED_LEVEL = "__index_level_"


def read_feather(path: Path) -> Table:
    stored = feather.read_table(path)
    require_size(str(path), len(stored), stored.num_columns)
    index = StoredIndex(stored.schema, len(stored))
    cells = index.as_columns(stored, 0)
    frame = frame_of(cells, column_names(str(path), cells.column_names, cells.num_columns), 0)
    return Table(frame, str(path), from_file=True, index=index.names)


def frame_of(cells: pa.Table, names: list[str], start: int) -> pd.DataFrame:
    frame = cells.to_pandas(ignore_metadata=True, date_as_object=False, types_mapper=_lossless)
    frame.index, frame.columns = pd.RangeIndex(start + 1, start + 1 + len(frame)), names
    return frame


def _lossless(kind: pa.DataType) -> Any:
    """Keep Arrow's type where pandas would lose something, as the digits of long ids in a column with gaps."""
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        return pd.array(np.empty(0, kind.to_pandas_dtype())).dtype
    is_bytes = "binary" in str(kind) and not pa.types.is_dictionary(kind)
    only_in_arrow = is_bytes or pa.types.is_decimal(kind) or pa.types.is_time(kind) or pa.types.is_nested(kind)
    return pd.ArrowDtype(kind) if only_in_arrow or isinstance(kind, pa.BaseExtensionType) else None


class StoredIndex:
    """The levels of the index that have a name or hold dates, as pandas' notes in the file describe them.

    Unless it `infers`, it disregards those notes.
    """

    def __init__(self, schema: pa.Schema, rows: int, infers: bool = True) -> None:
        notes = (schema.pandas_metadata if infers else None) or {}
        columns = {column.get("field_name"): column for column in notes.get("columns", ())}
        self._periods = {
            field: column["numpy_type"]
            for field, column in columns.items()
            if str(column.get("numpy_type")).startswith("period[") and field in schema.names
        }
        self._fields: dict[str, str] = {}  # the name that each stored level gets
        self._ranges: dict[str, range] = {}  # evenly spaced whole numbers are stored in the notes alone
        for level in notes.get("index_columns", ()):
            if isinstance(level, dict):
                numbers = range(level["start"], level["stop"], level["step"])
                if level["name"] is not None and str(level["name"]) not in schema.names and len(numbers) == rows:
                    self._ranges[str(level["name"])] = numbers
            elif level not in schema.names:  # another program dropped the column and kept the notes
                continue
            elif not level.startswith(_UNNAMED_LEVEL):
                self._fields[level] = level
            elif (level in self._periods or _is_date(schema.field(level).type)) and (
                "date" not in (*schema.names, *self._fields.values())
            ):
                self._fields[level] = "date"
        self.names = tuple(map(tidy, [*self._ranges, *self._fields.values()]))

    def as_columns(self, cells: pa.Table, start: int) -> pa.Table:
        """Return rows of the file, from `start` on, with these levels as columns and without the other levels."""
        for field, kind in self._periods.items():
            ordinals = cells[field].cast(pa.int64()).fill_null(pd.NaT.value).to_numpy()
            dates = pd.PeriodIndex.from_ordinals(ordinals, freq=pd.PeriodDtype(kind).freq).to_timestamp()
            cells = cells.set_column(cells.column_names.index(field), field, pa.array(dates))
        cells = cells.rename_columns([self._fields.get(field, field) for field in cells.column_names])
        cells = cells.drop_columns([field for field in cells.column_names if field.startswith(_UNNAMED_LEVEL)])
        for name, numbers in self._ranges.items():
            own = numbers[start : start + len(cells)]
            cells = cells.append_column(name, pa.array(np.arange(own.start, own.stop, own.step)))
        return cells


def _is_date(kind: pa.DataType) -> bool:
    return pa.types.is_timestamp(kind) or pa.types.is_date(kind)
