"""A file to its cells, as they stand in it."""

import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from python_calamine import CalamineError

from lvm_lightning.data.files.arrow_tables import FEATHER_SUFFIXES, read_feather
from lvm_lightning.data.files.blocks import open_blocks
from lvm_lightning.data.files.delimited import read_csv, unpacked_size
from lvm_lightning.data.files.excel import read_xlsx
from lvm_lightning.data.files.h5ad import read_h5ad
from lvm_lightning.data.files.header import UNNAMED
from lvm_lightning.data.files.options import SPSS_STATA_SUFFIXES, TEXT_SUFFIXES, ReadOptions, suffix_of
from lvm_lightning.data.files.spss_stata import read_spss_or_stata
from lvm_lightning.data.files.table import Table, require_bytes, require_size
from lvm_lightning.data.files.tenx import is_tenx, read_tenx
from lvm_lightning.errors import InputError

MAX_TEXT_BYTES = 4 * 2**30


def read_cells(path: Path, options: ReadOptions, keep_as_text: Collection[str] | None = None) -> Table:
    """Read everything but the title, the empty rows, and the empty columns without a name."""
    suffix = suffix_of(path)
    if not path.exists():
        raise InputError(f"There is no file at {path}; check the path.")
    try:
        if is_tenx(path):
            table = read_tenx(path).as_table()
        elif (file := open_blocks(path, options.infers)) is not None:
            require_size(str(path), file.size, len(file.names))
            table = file.whole()
        elif suffix in TEXT_SUFFIXES:
            require_bytes(path, size := unpacked_size(path, MAX_TEXT_BYTES), MAX_TEXT_BYTES)
            table = read_csv(path, size, options, keep_as_text)
        elif suffix == ".xlsx":
            table = read_xlsx(path, options)
        elif suffix in FEATHER_SUFFIXES:
            table = read_feather(path)
        elif suffix in SPSS_STATA_SUFFIXES:
            table = read_spss_or_stata(path, options)
        elif suffix == ".h5ad":
            table = read_h5ad(path, options).as_table()
        else:
            raise InputError(
                f"{path} is of no kind that can be read; save it as .csv, .tsv, .xlsx, .parquet, .feather, .npy, .sav, "
                ".dta or .h5ad."
            )
    except InputError:
        raise
    except (OSError, ValueError, EOFError, zlib.error, zipfile.BadZipFile, CalamineError, pa.ArrowException) as error:
        raise InputError(f"{path} cannot be read as a {suffix} file ({error}); save it again.") from error
    if table.header_row is not None:
        _drop_empty(table, columns_too=not options.may_be_empty)
    _drop_footer(table, options.footer_rows or 0)
    if table.frame.empty and not options.may_be_empty:
        raise InputError(f"{table.source} has no rows.")
    return table


def _is_blank(cells: pd.Series) -> np.ndarray:
    return (cells.isna() if cells.dtype.kind == "f" else cells.astype("str").str.strip() == "").to_numpy()


def _drop_empty(table: Table, columns_too: bool) -> None:
    frame = table.frame
    unnamed = [name for j, name in enumerate(frame, 1) if columns_too and name == UNNAMED.format(j)]
    frame = frame.drop(columns=[name for name in unnamed if _is_blank(frame[name]).all()])
    empty = np.arange(len(frame))
    for name in frame:
        empty = empty[_is_blank(frame[name].iloc[empty])]
        if not len(empty):
            break
    if len(empty):
        table.notes.append(f"Empty rows are skipped: {len(empty):,}, the first at row {frame.index[empty[0]]}.")
        frame = frame.drop(index=frame.index[empty])
    table.frame = frame


def _drop_footer(table: Table, rows: int) -> None:
    if rows:
        table.frame = table.frame.iloc[:-rows]
        table.notes.append(f"Rows skipped at the end, as data.footer_rows asks: {rows}.")
