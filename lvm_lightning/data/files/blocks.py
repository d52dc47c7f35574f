"""Files that can be read a block of rows at a time: a .npy, a Parquet file, or a folder of those."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from lvm_lightning.data.files.arrow_tables import StoredIndex, frame_of
from lvm_lightning.data.files.disk import files_below, natural_order
from lvm_lightning.data.files.header import column_names
from lvm_lightning.data.files.table import Table, require_size
from lvm_lightning.data.text import listed
from lvm_lightning.errors import InputError

BLOCK_CELLS = 2**21  # of a stream, at a time
_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class Piece(NamedTuple):
    """Rows that can be read without those before them."""

    start: int
    stop: int
    file: int = 0
    row_group: int = 0


class BlockFile:
    path: Path
    size: int
    names: list[str]

    def pieces(self, rows: int) -> list[Piece]:
        raise NotImplementedError

    def read(self, piece: Piece, rows: int) -> Iterator[Table]:
        """Yield at most `rows` rows at a time, numbered from 1 through all the files."""
        raise NotImplementedError

    def whole(self) -> Table:
        raise NotImplementedError

    def rows_in(self, cells: int) -> int:
        return max(1, cells // len(self.names))

    def blocks(self, cells: int = BLOCK_CELLS) -> Iterator[Table]:
        rows = self.rows_in(cells)
        return (block for piece in self.pieces(rows) for block in self.read(piece, rows))


def open_blocks(path: Path, infers: bool = True) -> BlockFile | None:
    """Open a .npy or Parquet source for reading in blocks. Return None for a file of another kind."""
    suffix = path.suffix.lower()
    if not (path.is_dir() or (path.exists() and suffix in (".npy", ".parquet"))):
        return None
    file = _Npy(path) if suffix == ".npy" and not path.is_dir() else _Parquet(path, infers)
    if not file.size or not file.names:
        raise InputError(f"{path} has no rows.")
    require_size(str(path), 0, len(file.names))
    return file


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, EOFError, pa.ArrowException) as error:
        raise InputError(f"{path} cannot be read as a {path.suffix} file ({error}); save it again.") from error


class _Npy(BlockFile):
    def __init__(self, path: Path) -> None:
        self.path = path
        self.size, width = self._mapped().shape
        self.names = column_names(str(path), None, width)

    def _mapped(self) -> np.ndarray:
        """Map the file anew for each block: pages of a mapping that stayed open would count as used memory."""
        with _reading(self.path):
            array = np.lib.format.open_memmap(self.path, mode="r")
        if array.ndim not in (1, 2) or array.dtype.kind not in "biuf":
            raise InputError(
                f"{self.path} holds {array.dtype} of shape {array.shape}; save numbers as (rows, columns)."
            )
        return array[:, None] if array.ndim == 1 else array

    def pieces(self, rows: int) -> list[Piece]:
        return [Piece(start, min(self.size, start + rows)) for start in range(0, self.size, rows)]

    def read(self, piece: Piece, rows: int) -> Iterator[Table]:
        stored = self._mapped()[piece.start : piece.stop]
        values = np.array(stored, stored.dtype.newbyteorder("="))
        del stored
        frame = pd.DataFrame(values, range(piece.start + 1, piece.stop + 1), self.names, copy=False)
        yield Table(frame, str(self.path), from_file=True, named=False)

    def whole(self) -> Table:
        return next(self.read(Piece(0, self.size), self.size))


class _Parquet(BlockFile):
    """A folder's files follow each other by name. A subfolder named key=value gives its files a column."""

    def __init__(self, path: Path, infers: bool) -> None:
        self.path, self.size, self._pieces, self._first_rows = path, 0, [], {}
        self._files, self._notes = _parquet_files(path) if path.is_dir() else ([path], [])
        self._indexes: list[StoredIndex] = []
        schemas = []
        for number, name in enumerate(self._files):
            with _reading(name), parquet.ParquetFile(name) as file:
                self._indexes.append(index := StoredIndex(file.schema_arrow, file.metadata.num_rows, infers))
                schemas.append(self._with_keys(index.as_columns(file.schema_arrow.empty_table(), 0), name).schema)
                self._first_rows[self.size + 1] = str(name)
                for group in range(file.num_row_groups):
                    start, self.size = self.size, self.size + file.metadata.row_group(group).num_rows
                    self._pieces.append(Piece(start, self.size, number, group))
        self.names = column_names(str(path), schemas[0].names, len(schemas[0]))
        self._schema = schemas[0]
        for name, schema in zip(self._files[1:], schemas[1:], strict=True):
            if odd := sorted(set(schema.names) ^ set(self._schema.names)):
                raise InputError(f"Only one of {name} and {self._files[0]} has {odd[0]!r}; give all the same columns.")
            try:
                self._schema = pa.unify_schemas([self._schema, schema], promote_options="permissive")
            except pa.ArrowException as error:
                raise InputError(f"{name} differs from the files before it ({error}); save them alike.") from None

    def _with_keys(self, cells: pa.Table, name: Path) -> pa.Table:
        for key, equals, value in (part.partition("=") for part in name.relative_to(self.path).parts[:-1]):
            if equals and unquote(key) not in cells.column_names:
                cell = pa.scalar(None if value == _NO_PARTITION else unquote(value), pa.string())
                cells = cells.append_column(unquote(key), pa.repeat(cell, len(cells)))
        return cells

    def _in_common_form(self, cells: pa.Table, number: int, start: int = 0) -> pa.Table:
        """`start` counts within the file of that number."""
        cells = self._with_keys(self._indexes[number].as_columns(cells, start), self._files[number])
        return cells.select(self._schema.names).cast(self._schema)

    def _table(self, cells: pa.Table, start: int) -> Table:
        frame, index = frame_of(cells, self.names, start), self._indexes[0].names
        return Table(
            frame, str(self.path), from_file=True, notes=list(self._notes), first_rows=self._first_rows, index=index
        )

    def pieces(self, rows: int) -> list[Piece]:
        return self._pieces

    def read(self, piece: Piece, rows: int) -> Iterator[Table]:
        start, name = piece.start, self._files[piece.file]
        before = next(other.start for other in self._pieces if other.file == piece.file)
        with _reading(name), parquet.ParquetFile(name, buffer_size=2**16, pre_buffer=False) as file:
            for batch in file.iter_batches(rows, [piece.row_group]):
                yield self._table(self._in_common_form(pa.table(batch), piece.file, start - before), start)
                start += len(batch)

    def whole(self) -> Table:
        parts = []
        for number, name in enumerate(self._files):
            with _reading(name), parquet.ParquetFile(name) as file:
                parts.append(self._in_common_form(file.read(), number))
        with _reading(self.path):
            return self._table(pa.concat_tables(parts), 0)


def _parquet_files(folder: Path) -> tuple[list[Path], list[str]]:
    """Names that start with . or _ are the writer's own bookkeeping."""
    found = sorted(files_below(folder), key=natural_order)
    found = [name for name in found if not any(part[0] in "._" for part in name.relative_to(folder).parts)]
    files = [name for name in found if name.suffix.lower() == ".parquet"]
    if not files:
        raise InputError(
            f"{folder} is a folder without .parquet files or a 10x matrix.mtx; name a table's file, or a folder "
            "of those."
        )
    others = [name.name for name in found if name.suffix.lower() != ".parquet"]
    return files, ([f"Only .parquet files are read, so not {listed(others, 3)}."] if others else [])
