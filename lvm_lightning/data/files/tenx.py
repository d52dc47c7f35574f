"""A 10x Genomics folder: matrix.mtx, barcodes.tsv, and features.tsv or genes.tsv, gzipped or not."""

import csv
import re
import zlib
from dataclasses import replace
from pathlib import Path

import pandas as pd

from lvm_lightning.data.files.disk import files_below
from lvm_lightning.data.files.matrices import AnnotatedMatrix, annotated, load_sparse
from lvm_lightning.data.text import listed
from lvm_lightning.errors import InputError

_MATRIX = re.compile(r"(.*)matrix\.mtx(\.gz)?", re.IGNORECASE)  # GEO puts the sample's name before each file's
_BARCODES, _FEATURES = ("barcodes",), ("features", "genes")
_GENE = "Gene Expression"


def is_tenx(path: Path) -> bool:
    """Say whether this is such a folder, or the matrix in one."""
    if path.is_dir():
        return bool(_matrices_in(path))
    return bool(_MATRIX.fullmatch(path.name) and _beside(path, _BARCODES) and _beside(path, _FEATURES))


def read_tenx(path: Path) -> AnnotatedMatrix:
    matrix, *others = _matrices_in(path) if path.is_dir() else [path]
    if others:
        shown = listed([str(file) for file in (matrix, *others)], 4)
        raise InputError(f"{path} holds several matrices; in place of the folder, name one of {shown}.")
    barcodes, features = _lines(matrix, _BARCODES), _lines(matrix, _FEATURES)
    values = load_sparse(matrix)
    is_transposed = values.shape == (len(features), len(barcodes))
    if not is_transposed and values.shape != (len(barcodes), len(features)):
        raise InputError(
            f"{matrix} is {values.shape[0]:,} by {values.shape[1]:,}, and the files beside it list {len(features):,} "
            f"features and {len(barcodes):,} barcodes. Use the three files of one sample, without lines of names."
        )
    symbols = features[1].mask(features[1] == "", features[0]) if 1 in features else features[0]
    found = annotated(path, values.T if is_transposed else values, barcodes[0].to_frame("barcode"), symbols, [])
    if 2 in features and (features[2] == _GENE).any() and len(kinds := features[2][features[2] != _GENE]):
        assert found.names is not None
        found.aside = [found.names[j] for j in kinds.index]
        found.about.notes.append(
            f"Features that are no genes are left out, unless data.columns names them: {len(kinds):,} of the type "
            f"{listed(kinds.unique().tolist(), 3)}."
        )
    return replace(found, is_transposed=is_transposed)


def _matrices_in(folder: Path) -> list[Path]:
    """A folder with Parquet files is a table. An unpacked matrix beside its .gz is the same one."""
    files = list(files_below(folder))
    if any(file.suffix.lower() == ".parquet" for file in files):
        return []
    matrices = [file for file in files if _MATRIX.fullmatch(file.name)]
    return [file for file in matrices if file.with_suffix("") not in matrices]


def _beside(matrix: Path, kinds: tuple[str, ...]) -> Path | None:
    prefix = _MATRIX.sub(r"\1", matrix.name)
    files = (matrix.with_name(f"{prefix}{kind}.tsv{packed}") for kind in kinds for packed in ("", ".gz"))
    return next((file for file in files if file.is_file()), None)


def _lines(matrix: Path, kinds: tuple[str, ...]) -> pd.DataFrame:
    if (file := _beside(matrix, kinds)) is None:
        name = _MATRIX.sub(rf"\1{kinds[0]}.tsv", matrix.name)
        raise InputError(f"{matrix} has no {name} or {name}.gz beside it; put that file there.")
    try:
        return pd.read_csv(file, sep="\t", header=None, dtype="str", na_filter=False, quoting=csv.QUOTE_NONE)
    except (OSError, ValueError, EOFError, zlib.error) as error:
        raise InputError(f"{file} cannot be read ({str(error).strip()}); fetch it again.") from error
