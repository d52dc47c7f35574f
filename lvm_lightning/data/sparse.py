"""A sparse count matrix, which is made dense one batch at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse
import torch
from torch import Tensor

from lvm_lightning.data.files.header import column_names
from lvm_lightning.data.schema import Column, Needs, Schema
from lvm_lightning.data.splits.division import Division, Holdout
from lvm_lightning.data.splits.parts import Extremes, Part, Splits
from lvm_lightning.errors import InputError
from lvm_lightning.functional.copies import joined
from lvm_lightning.functional.sampling import thin

SUFFIXES = (".npz", ".mtx", ".mtx.gz")
_BLOCK_CELLS = 2**22
_HELD_CELLS = 2**23
_UNLIKELY_TIE = 20  # cells above 0


def rows_held_dense(width: int) -> int:
    """Return the most rows of counts that are held dense. Of more, only a sample is."""
    return max(100, _HELD_CELLS // width)


def is_sparse_file(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES)


def read_matrix(path: Path, transpose: bool) -> Any:
    if not path.exists():
        raise InputError(f"There is no file at {path}; check the path.")
    is_npz = path.suffix.lower() == ".npz"
    try:
        matrix = scipy.sparse.load_npz(path) if is_npz else scipy.io.mmread(path)
    except Exception as error:  # NumPy, zipfile, gzip and SciPy share no narrower base
        writer = "scipy.sparse.save_npz" if is_npz else "scipy.io.mmwrite"
        raise InputError(f"{path} cannot be read as a sparse matrix ({error}); save it with {writer}.") from error
    return as_counts(matrix.T if transpose else matrix, str(path), first_row=1)


def as_counts(matrix: Any, source: str, first_row: int = 0) -> Any:
    """Return the matrix in CSR form, if it holds only counts. A stored NaN is a gap."""
    matrix = scipy.sparse.csr_array(matrix)
    if matrix.ndim != 2 or 0 in matrix.shape or matrix.dtype.kind not in "biuf":
        raise InputError(
            f"{source} has shape {matrix.shape} and type {matrix.dtype}; it needs rows and columns of counts."
        )
    for start in range(0, matrix.nnz, _BLOCK_CELLS):
        values = matrix.data[start : start + _BLOCK_CELLS].astype(float)
        for at in start + np.flatnonzero((values < 0) | np.isinf(values) | (np.floor(values) < values))[:1]:
            row, name = np.searchsorted(matrix.indptr, at, "right") - 1, names_of(matrix)[matrix.indices[at]]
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


def split_matrix(source: str, matrix: Any, about: Part, needs: Needs, holdout: Holdout) -> Splits:
    """Divide a count matrix's rows. `about` has their labels, keys and conditions, and rows of no width."""
    units = joined([own for own in (about.units, _copies(matrix)) if own is not None]) if needs.infers else None
    division = Division(matrix.shape[0], needs, holdout, units, about.conditions)
    names, parts = tuple(names_of(matrix)), {}
    for name in (name for name, size in division.sizes.items() if size):
        index = np.flatnonzero(division.holds(name, 0, division.n))
        rows = SparseRows(matrix, index, about.take(index).conditions)
        held = thin(np.arange(len(index)), rows_held_dense(len(names)))
        parts[name] = replace(
            about.take(index[held]), rows=rows.at(held), stream=rows if len(held) < len(index) else None
        )
    schema = Schema((len(names),), tuple(Column(name, "count") for name in names), names, inferred=needs.infers)
    return Splits(source, schema, parts, division.notes)
