"""A sparse count matrix, which is made dense one batch at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from torch import Tensor

from lvm_lightning.data.files.h5ad import read_h5ad
from lvm_lightning.data.files.header import column_names
from lvm_lightning.data.files.matrices import AnnotatedMatrix, are_counts, load_sparse
from lvm_lightning.data.files.options import ReadOptions
from lvm_lightning.data.files.read import read_cells
from lvm_lightning.data.files.table import Table
from lvm_lightning.data.files.tenx import is_tenx, read_tenx
from lvm_lightning.data.schema import Column, Needs, Schema
from lvm_lightning.data.splits.division import Division, Holdout
from lvm_lightning.data.splits.parts import Extremes, Part, Splits
from lvm_lightning.data.statistics.copies import joined
from lvm_lightning.data.statistics.sampling import thin
from lvm_lightning.errors import InputError

SUFFIXES = (".npz", ".mtx", ".mtx.gz")
_MOST_ROWS, _MOST_COLUMNS = 10**8, 10**6
_BLOCK_CELLS = 2**22
_HELD_CELLS = 2**23
_UNLIKELY_TIE = 20  # cells above 0


def rows_held_dense(width: int) -> int:
    """Return the most rows of counts that are held dense. Of more, only a sample is."""
    return max(100, _HELD_CELLS // width)


def has_names(path: Path) -> bool:
    """Say whether a matrix comes with the names of its genes and cells. Then any model can take it, as a table."""
    return path.suffix.lower() == ".h5ad" or is_tenx(path)


def is_sparse_file(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES) or has_names(path)


def read_matrix(path: Path, transpose: bool | None, options: ReadOptions) -> AnnotatedMatrix:
    """Read a matrix of counts. A file with names shows which way round it is."""
    if not path.exists():
        raise InputError(f"There is no file at {path}; check the path.")
    if options.infers and has_names(path):
        found = read_tenx(path) if is_tenx(path) else read_h5ad(path, options, as_counts=True)
        if transpose not in (None, found.is_transposed):
            raise InputError(f"{path} shows itself which are its cells and its genes; leave data.transpose out.")
    else:
        values = load_sparse(path).T if transpose else load_sparse(path)
        about = Table(pd.DataFrame(index=range(1, values.shape[0] + 1)), str(path))
        found = AnnotatedMatrix(values, about, is_transposed=bool(transpose))
    return replace(found, values=as_counts(found.values, str(path), 1, found.names))


def describing_rows(matrix: AnnotatedMatrix, row_table: str | None, options: ReadOptions, as_text: list[str]) -> Table:
    """Return the table that has a line for each row of a matrix: the file's own columns, and those of `row_table`."""
    own, rows = matrix.about, matrix.values.shape[0]
    if row_table is None:
        for name in ("footer_rows", "decimal", "dayfirst", "first_year"):
            if options.infers and getattr(options, name) is not None:
                raise InputError(f"data.{name} does not apply to a sparse matrix; leave it out.")
        return own
    cells = read_cells(Path(row_table).expanduser(), options, keep_as_text=as_text)
    if own.index:
        cells = _by_barcode(cells, own)
    if len(cells.frame) != rows:
        remedy = "in the same order; if the matrix has them as columns, set data.transpose=true"
        raise InputError(
            f"{row_table} has {len(cells.frame):,} rows, and {own.source} has {rows:,}. Give a line for each, "
            f"{'with its barcode or in the same order' if own.index else remedy}."
        )
    added = own.frame.drop(columns=cells.frame.columns, errors="ignore").set_axis(cells.frame.index)
    frame = pd.concat([added, cells.frame], axis=1)
    return replace(cells, frame=frame, index=own.index, layer=own.layer, notes=own.notes + cells.notes)


def _by_barcode(cells: Table, own: Table) -> Table:
    """Put a table's lines in the matrix's order, if one of its columns holds the barcodes."""
    barcodes = pd.Index(own.frame[own.index[0]])
    for name in cells.frame.select_dtypes(exclude="number"):
        given = pd.Index(cells.frame[name].astype("str").str.strip())
        if given.equals(barcodes):
            break
        if given.nunique() < len(given) / 2 or given.isin(barcodes).sum() <= min(len(given), len(barcodes)) / 2:
            continue
        for row in cells.frame.index[given.duplicated()][:1]:
            raise InputError(f"{cells.where(row, name)}: this barcode is there twice; remove one of its lines.")
        for absent in barcodes[~barcodes.isin(given)][:1]:
            raise InputError(f"{cells.source} has no line for {absent!r} of {own.source}; give one for each barcode.")
        note = f"The lines of {cells.source} are matched to the cells by the barcodes in {name!r}."
        return replace(cells, frame=cells.frame.iloc[given.get_indexer(barcodes)], notes=[*cells.notes, note])
    return cells


def with_columns(matrix: AnnotatedMatrix, names: Sequence[str], asked_by: str) -> AnnotatedMatrix:
    """Return these columns of a matrix that has names, in this order."""
    if list(names) == matrix.names:
        return matrix
    own = Table(pd.DataFrame(columns=matrix.names), matrix.about.source)
    found = list(dict.fromkeys(own.find(name, asked_by) for name in names))
    return replace(matrix, values=matrix.values[:, own.frame.columns.get_indexer(found)], names=found, aside=[])


def as_counts(matrix: Any, source: str, first_row: int = 0, names: Sequence[str] | None = None) -> Any:
    """Return the matrix in CSR form, if it holds only counts. A stored NaN is a gap."""
    if scipy.sparse.issparse(matrix) and (matrix.shape[0] > _MOST_ROWS or matrix.shape[-1] > _MOST_COLUMNS):
        raise InputError(
            f"{source} has {matrix.shape[0]:,} rows and {matrix.shape[-1]:,} columns, and the limits are "
            f"{_MOST_ROWS:,} and {_MOST_COLUMNS:,}. Keep fewer of them, such as those with the most counts."
        )
    matrix = scipy.sparse.csr_array(matrix)
    if matrix.ndim != 2 or 0 in matrix.shape or matrix.dtype.kind not in "biuf":
        raise InputError(
            f"{source} has shape {matrix.shape} and type {matrix.dtype}; it needs rows and columns of counts."
        )
    for start in range(0, matrix.nnz, _BLOCK_CELLS):
        for at in start + np.flatnonzero(~are_counts(matrix.data[start : start + _BLOCK_CELLS]))[:1]:
            row, name = np.searchsorted(matrix.indptr, at, "right") - 1, (names or names_of(matrix))[matrix.indices[at]]
            raise InputError(
                f"{source}, row {row + first_row}, column {name!r}: {matrix.data[at]:g} is no count (0, 1, 2, ...); "
                "give raw counts."
            )
    return matrix


def names_of(matrix: Any) -> list[str]:
    return column_names("", None, matrix.shape[1])


@dataclass
class SparseRows:
    """Some rows of a matrix, as a part's stream."""

    matrix: Any
    index: np.ndarray
    conditions: Tensor | None = None
    extremes: list[Extremes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.size, gaps = len(self.index), np.flatnonzero(np.isnan(self.matrix.data))
        own = np.isin(np.searchsorted(self.matrix.indptr, gaps, "right") - 1, self.index)
        self.missing: np.ndarray = np.bincount(self.matrix.indices[gaps[own]], minlength=self.matrix.shape[1])

    def at(self, positions: Any) -> Tensor:
        return torch.from_numpy(self.matrix[self.index[np.asarray(positions)]].astype(np.float32).toarray())

    def places(self) -> list[np.ndarray]:
        """Return the positions of each block's rows."""
        size = max(1, _BLOCK_CELLS // self.matrix.shape[1])
        return np.split(np.arange(self.size), range(size, self.size, size))

    def blocks(self, generator: torch.Generator | None = None) -> Iterator[Tensor]:
        return map(self.at, self.places())


def _copies(matrix: Any) -> np.ndarray:
    """Return a number that is equal in copies of a row. Rows with only a few counts may be equal by chance."""
    sums = matrix @ np.random.default_rng(0).random(matrix.shape[1])
    return np.where((np.diff(matrix.indptr) >= _UNLIKELY_TIE) & (sums > 0), sums, -1.0 - np.arange(len(sums)))


def split_matrix(
    source: str, matrix: Any, about: Part, needs: Needs, holdout: Holdout, given_names: Sequence[str] | None = None
) -> Splits:
    """Divide a count matrix's rows. `about` has their labels, keys and conditions, and rows of no width."""
    units = joined([own for own in (about.units, _copies(matrix)) if own is not None]) if needs.infers else None
    division = Division(matrix.shape[0], needs, holdout, units, about.conditions)
    names, parts = tuple(given_names or names_of(matrix)), {}
    for name in (name for name, size in division.sizes.items() if size):
        index = np.flatnonzero(division.holds(name, 0, division.n))
        rows = SparseRows(matrix, index, about.take(index).conditions)
        held = thin(np.arange(len(index)), rows_held_dense(len(names)))
        parts[name] = replace(
            about.take(index[held]), rows=rows.at(held), stream=rows if len(held) < len(index) else None
        )
    columns = tuple(Column(name, "count") for name in names)
    schema = Schema((len(names),), columns, names, named=given_names is not None, inferred=needs.infers)
    return Splits(source, schema, parts, division.notes)
