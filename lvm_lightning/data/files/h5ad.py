"""An AnnData file, by anndata's published layout. h5py reads it, as anndata itself would downgrade pandas."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from lvm_lightning.data.files.libraries import library
from lvm_lightning.data.files.matrices import AnnotatedMatrix, annotated, are_counts
from lvm_lightning.data.files.options import ReadOptions
from lvm_lightning.errors import InputError

_SPARSE = {"csr_matrix": scipy.sparse.csr_array, "csc_matrix": scipy.sparse.csc_array}
_BLOCK_CELLS = 2**22


def read_h5ad(path: Path, options: ReadOptions, as_counts: bool = False) -> AnnotatedMatrix:
    h5py = library("h5py", path)
    try:
        with h5py.File(path, "r") as file:
            layers = {name: file[place] for name, place in (("X", "X"), ("raw", "raw/X")) if place in file}
            layers |= dict(file.get("layers", {}))
            layer, notes = _chosen_layer(path, layers, options, as_counts)
            values, cells = _matrix(layers[layer]), _annotations(file["obs"])
            var = layers[layer].parent["var"] if layers[layer].name == "/raw/X" else file["var"]
            genes = _column(var[var.attrs["_index"]]).astype("str")
        if values.shape != (len(cells), len(genes)):
            raise ValueError(f"its matrix has shape {values.shape}, for {len(cells)} cells and {len(genes)} genes")
    except InputError:
        raise
    except (OSError, KeyError, ValueError, TypeError) as error:
        raise InputError(
            f"{path} cannot be read as an AnnData file ({error}); write it again with anndata 0.8 or later."
        ) from error
    found = annotated(path, values, cells, genes, notes)
    found.about.layer = layer
    return found


def _chosen_layer(path: Path, layers: dict[str, Any], options: ReadOptions, as_counts: bool) -> tuple[str, list[str]]:
    """Scanpy's users normalize X, and keep the counts in a layer or in raw."""
    usual = options.as_in_training.layer
    if options.layer is None and as_counts and "X" in layers and not _holds_counts(layers["X"]):
        candidates = [name for name, stored in layers.items() if _holds_counts(stored)]
        candidates = next(([name] for name in (usual, "counts") if name in candidates), candidates)
        if not candidates:
            raise InputError(
                f"{path} holds no counts (0, 1, 2, ...) in {', '.join(layers)}. Give the raw counts, or fit these "
                "values with a model that takes any numbers, such as model=ppca."
            )
        if len(candidates) > 1:
            raise InputError(
                f"{path}: X holds no counts, and several layers do; set data.layer to one of {candidates}."
            )
        return candidates[0], [f"X holds no counts, so {candidates[0]!r} is read; data.layer chooses another."]
    if options.layer is None and usual not in (None, "X") and usual in layers:
        return usual, [f"As in training, {usual!r} is read; data.layer chooses another."]
    if (layer := options.layer or "X") not in layers:
        raise InputError(f"{path} has no layer {layer!r}; set data.layer to one of {list(layers)}.")
    return layer, []


def _holds_counts(stored: Any) -> bool:
    """Look at the first values. All are checked once they are read."""
    if stored.attrs.get("encoding-type") in _SPARSE:
        return bool(are_counts(stored["data"][:_BLOCK_CELLS]).all())
    return bool(are_counts(stored[: _block_rows(stored)]).all())


def _block_rows(dense: Any) -> int:
    return max(1, _BLOCK_CELLS // max(1, dense.shape[1]))


def _matrix(stored: Any) -> Any:
    if (kind := stored.attrs.get("encoding-type")) in _SPARSE:
        matrix = _SPARSE[kind](tuple(stored[key][()] for key in ("data", "indices", "indptr")), stored.attrs["shape"])
        matrix.check_format()  # SciPy's routines trust the indices
        return matrix
    rows = _block_rows(stored)
    kind = np.promote_types(stored.dtype, np.float32)  # SciPy has no float16
    blocks = [scipy.sparse.csr_array(stored[at : at + rows].astype(kind)) for at in range(0, len(stored), rows)]
    return scipy.sparse.vstack(blocks, "csr")


def _annotations(obs: Any) -> pd.DataFrame:
    """Return the index, and then the columns. An index without a name is called barcode, as in a 10x folder."""
    index, names = obs.attrs["_index"], list(obs.attrs["column-order"])
    title = "barcode" if index in ("_index", "index") else index
    title = "obs_names" if title in names else title
    return pd.DataFrame({title: _column(obs[index])} | {name: _column(obs[name]) for name in names})


def _column(stored: Any) -> pd.Series:
    kind = stored.attrs.get("encoding-type", "")
    if kind == "categorical":
        return _categories(stored["codes"], stored["categories"])
    if "categories" in stored.attrs:  # anndata 0.7
        return _categories(stored, stored.file[stored.attrs["categories"]])
    if kind.startswith("nullable-"):
        values = _column(stored["values"])
        return (values if values.dtype == "str" else values.convert_dtypes()).mask(stored["mask"][()])
    return pd.Series(stored.asstr()[()], dtype="str") if stored.dtype.kind in "OS" else pd.Series(stored[()])


def _categories(codes: Any, categories: Any) -> pd.Series:
    return pd.Series(pd.Categorical.from_codes(codes[()], _column(categories).astype("str")))
