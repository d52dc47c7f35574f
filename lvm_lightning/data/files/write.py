"""Results to a file, whole or not at all, with text staying text."""

import datetime
import io
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import infer_dtype
from pyarrow import parquet

from lvm_lightning.data.files.disk import atomic_write
from lvm_lightning.data.files.options import TEXT_SUFFIXES
from lvm_lightning.data.files.table import as_objects
from lvm_lightning.data.text import spell_time
from lvm_lightning.errors import InputError

SUFFIXES = (*TEXT_SUFFIXES, ".xlsx", ".parquet", ".npy")
_FORMULA = r"(?s)[ ]*[=+\-@\t\r].+"
_SIGNED_NUMBER = r"(?i) *[-+]([\d.,' \xa0$€£¥₹]+(e[-+]?\d+)?|inf|infinity|-) *"
_SHEET_ROWS, _SHEET_COLUMNS, _CELL_LENGTH = 1_048_575, 16_384, 32_767


def write_table(
    table: pd.DataFrame | Iterable[pd.DataFrame], path: Path, delimiter: str | None = None, decimal: str | None = None
) -> int:
    """Write a table, whole or in blocks, and return its number of rows. `delimiter` and `decimal` apply to text."""
    suffix, lengths = path.suffix.lower(), []

    def blocks() -> Iterator[pd.DataFrame]:
        for block in [table] if isinstance(table, pd.DataFrame) else table:
            lengths.append(len(block))
            if suffix == ".xlsx" and (sum(lengths) > _SHEET_ROWS or block.shape[1] > _SHEET_COLUMNS):
                raise InputError(
                    f"{path}: {sum(lengths):,} x {block.shape[1]:,} cells do not fit a sheet; write .csv or .parquet."
                )
            yield block

    with atomic_write(path) as file:
        if suffix == ".xlsx":
            _write_xlsx(pd.concat(blocks()), path, file)
        elif suffix == ".parquet":
            _write_parquet(blocks(), path, file)
        elif suffix == ".npy":
            _write_npy(blocks(), path, file)
        else:
            for number, block in enumerate(blocks()):
                separator = "\t" if suffix in (".tsv", ".tab") else delimiter or ","
                write_text(block, file, separator, decimal, header=not number)
    return sum(lengths)


def _write_parquet(blocks: Iterator[pd.DataFrame], path: Path, file: BinaryIO) -> None:
    def as_arrow(frame: pd.DataFrame) -> pa.Table:
        mixed = [name for name in frame if frame[name].dtype == object and "mixed" in infer_dtype(frame[name])]
        cells = pa.Table.from_pandas(frame.astype(dict.fromkeys(mixed, "str")), preserve_index=False)
        # pandas cannot read a file whose notes name one of Arrow's own types.
        plain = frame.head(0)[[name for name in frame if not isinstance(frame[name].dtype, pd.ArrowDtype)]]
        return cells.replace_schema_metadata(pa.Schema.from_pandas(plain, preserve_index=False).metadata)

    first = as_arrow(next(blocks))
    with parquet.ParquetWriter(file, first.schema) as writer:
        for block in chain([first], map(as_arrow, blocks)):
            try:
                writer.write_table(block.cast(first.schema))
            except pa.ArrowException as error:
                raise InputError(f"{path}: a column changes its type along the table ({error}); write .csv.") from None


def _write_npy(blocks: Iterator[pd.DataFrame], path: Path, file: BinaryIO) -> None:
    rows = 0
    for block in blocks:
        if text := [name for name in block if block[name].dtype.kind not in "biuf"]:
            raise InputError(f"{path} can hold only numbers, and {text[0]!r} is not; write .csv or .parquet.")
        if large := [n for n, dtype in block.dtypes.items() if dtype.kind in "iu" and block[n].abs().gt(2**53).any()]:
            raise InputError(f"{path} holds floats, which would round {large[0]!r}; write .csv or .parquet.")
        rows += len(block)
        file.seek(0)  # the header keeps its length as the rows grow
        header = {"descr": "<f8", "fortran_order": False, "shape": (rows, block.shape[1])}
        np.lib.format.write_array_header_1_0(file, header)
        file.seek(0, io.SEEK_END)
        file.write(block.to_numpy("<f8", na_value=np.nan).tobytes())


def write_text(frame: pd.DataFrame, file: Any, delimiter: str, decimal: str | None, **layout: Any) -> None:
    safe = pd.DataFrame({j: _as_csv(frame.iloc[:, j], decimal) for j in range(frame.shape[1])})
    safe.columns = _as_csv(pd.Series(frame.columns), None)
    # With CRLF as the line end, a cell that holds either character gets its quotes.
    safe.to_csv(file, sep=delimiter, decimal=decimal or ".", index=False, **{"lineterminator": "\r\n"} | layout)


def _as_csv(cells: pd.Series, decimal: str | None) -> pd.Series:
    """Text that a spreadsheet would run gets a leading apostrophe."""
    if (cells := as_objects(cells)).dtype.kind != "O":
        return cells
    if cells.dtype == object:
        cells = cells.map(lambda cell: _cell_text(cell, decimal), na_action="ignore")
    text = cells.astype("str")
    return text.mask(text.str.fullmatch(_FORMULA) & ~text.str.fullmatch(_SIGNED_NUMBER), "'" + text)


def _cell_text(cell: Any, decimal: str | None) -> str:
    if isinstance(cell, float):
        return str(cell).removesuffix(".0").replace(".", decimal or ".")
    return spell_time(cell) if isinstance(cell, datetime.datetime) else str(cell)


class _AllDigits(float):
    """XlsxWriter formats a number with 16 digits, and some need 17 to be read back as they were."""

    def __format__(self, spec: str) -> str:
        return repr(float(self)).removesuffix(".0").upper()


def _write_xlsx(frame: pd.DataFrame, path: Path, file: BinaryIO) -> None:
    import xlsxwriter

    with xlsxwriter.Workbook(file, {"in_memory": True, "remove_timezone": True, "nan_inf_to_errors": True}) as book:
        sheet = book.add_worksheet()
        forms = "yyyy-mm-dd", "yyyy-mm-dd hh:mm:ss", "hh:mm:ss", "[h]:mm:ss"
        day, instant, time, duration = (book.add_format({"num_format": form}) for form in forms)
        for j, name in enumerate(frame):
            sheet.set_column(j, j, min(40, max(12, len(name) + 2)))
            for i, cell in enumerate([name, *as_objects(frame[name]).astype(object).where(frame[name].notna(), "")]):
                if isinstance(cell, datetime.timedelta):
                    sheet.write_number(i, j, cell / datetime.timedelta(days=1), duration)
                elif isinstance(cell, datetime.time):
                    sheet.write_datetime(i, j, cell, time)
                elif isinstance(cell, datetime.date) and (cell.year, cell.month) < (1900, 3):  # Excel has no such date
                    sheet.write_string(i, j, _cell_text(cell, None))
                elif isinstance(cell, datetime.date):
                    sheet.write_datetime(i, j, cell, day if len(_cell_text(cell, None)) == 10 else instant)
                elif isinstance(cell, float) or (isinstance(cell, int) and abs(cell) < 10**15):
                    sheet.write(i, j, _AllDigits(cell) if isinstance(cell, float) else cell)
                elif len(text := str(cell)) > _CELL_LENGTH:
                    raise InputError(f"{path}, row {i + 1}, column {name!r}: too long for a sheet; write .csv.")
                elif text:
                    sheet.write_string(i, j, text)
