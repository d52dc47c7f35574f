"""A matrix of cells by genes, or of documents by words, with what its file says about its rows and columns."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.io
import scipy.sparse

from lvm_lightning.data.files.table import MAX_CELLS, MAX_COLUMNS, Table
from lvm_lightning.data.text import listed
from lvm_lightning.errors import InputError


@dataclass
class AnnotatedMatrix:
    values: Any  # a sparse array
    about: Table  # has a line for each row; its `index` is the column of barcodes, if there is one
    names: list[str] | None = None  # of the columns
    aside: list[str] = field(default_factory=list)  # columns that are fitted only if they are asked for
    is_transposed: bool = False  # the file has a column for each of these rows

    def as_table(self) -> Table:
        """Return the dense cells, beside the columns that describe the rows."""
        about, (rows, columns) = self.about, self.values.shape
        if columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
            raise InputError(
                f"{about.source} has {rows:,} rows and {columns:,} columns, too many for a dense table. Counts stay "
                "sparse with model=vae model.likelihood=negative_binomial; for another model, save fewer of them."
            )
        cells = pd.DataFrame(self.values.astype(float).toarray(), about.frame.index, self.names, copy=False)
        aside = dict.fromkeys(about.frame, "an annotation of the cells; data.columns or a type models it")
        aside |= dict.fromkeys(self.aside, "not a gene; data.columns or a type models it")
        frame = pd.concat([about.frame, cells], axis=1)
        return replace(about, frame=frame, aside=aside)


def load_sparse(path: Path) -> Any:
    is_npz = path.suffix.lower() == ".npz"
    try:
        return scipy.sparse.load_npz(path) if is_npz else scipy.sparse.coo_array(scipy.io.mmread(path))
    except Exception as error:  # NumPy, zipfile, gzip and SciPy share no narrower base
        writer = "scipy.sparse.save_npz" if is_npz else "scipy.io.mmwrite"
        raise InputError(f"{path} cannot be read as a sparse matrix ({error}); save it with {writer}.") from error


def annotated(path: Path, values: Any, about: pd.DataFrame, genes: Iterable[str], notes: list[str]) -> AnnotatedMatrix:
    """Name a matrix's columns. The first column of `about` names its rows."""
    given = list(genes)
    names = _distinct(given, taken=set(about))
    if changed := [name for name, old in zip(names, given, strict=True) if name != old]:
        notes = [*notes, f"Genes whose name was taken are numbered: {listed(changed, 5)}."]
    about = about.set_axis(pd.RangeIndex(1, len(about) + 1))
    return AnnotatedMatrix(
        values, Table(about, str(path), from_file=True, notes=notes, index=(about.columns[0],)), names
    )


def _distinct(given: list[str], taken: set[str]) -> list[str]:
    """Number the repeats as scanpy does, TBCE and TBCE-1, so that its files have the same names."""
    names, all_given, repeats = [], set(given), Counter[str]()
    for name in given:
        new = name
        while new in taken or (new != name and new in all_given):
            repeats[name] += 1
            new = f"{name}-{repeats[name]}"
        taken.add(new)
        names.append(new)
    return names


def are_counts(values: np.ndarray) -> np.ndarray:
    """Say for each value whether it is 0, 1, 2, ... or a gap."""
    values = values.astype(float)
    return ~((values < 0) | np.isinf(values) | (np.floor(values) < values))
