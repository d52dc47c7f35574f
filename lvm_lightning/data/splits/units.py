"""Rows that must stay on one side of a split: those of one unit, such as a patient, and the copies of a row."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lvm_lightning.data.columns.identifiers import is_named_as_one, names_a_person
from lvm_lightning.data.files.table import as_objects
from lvm_lightning.data.statistics.copies import joined
from lvm_lightning.data.text import tidy

Frames = Callable[[], Iterable[pd.DataFrame]]  # each call goes through the table again, a block at a time
_JUDGED_CELLS = 2**22
_BEYOND_CHANCE = 10  # times the ties that independent columns would have


class UnitColumns(NamedTuple):
    named: Sequence[str] = ()  # as the id or the group
    modelled: Collection[str] = ()  # at the user's word, so they are no ids whatever their names


def units_of(frames: Frames, sample: pd.DataFrame, columns: UnitColumns, with_copies: bool) -> np.ndarray | None:
    """Number the rows' units from 0, or return None where each row is its own.

    Rows belong together if they agree in a named column. Where those never repeat, one that is named as an id takes
    their place: crossed ids would link all rows. All columns of the table are looked at, so that the split does not
    depend on those that a model takes.
    """
    names = list(columns.named)
    ids = [name for name in sample if name not in (*names, *columns.modelled) and is_named_as_one(name, sample)]
    compared = _compared_columns(sample, names + ids) if with_copies else []
    if not any(sample[name].dropna().duplicated().any() for name in names):
        names += sorted(
            ids, key=lambda name: (sample[name].is_unique, not names_a_person(name), sample[name].nunique())
        )[:1]
    if not (names or compared):
        return None
    blocks = [([_key(frame[name]) for name in names], _row_hashes(frame, compared)) for frame in frames()]
    keys = [np.concatenate(column) for column in zip(*(own for own, _ in blocks), strict=True)]
    codes = [np.where(key == 0, -1 - np.arange(len(key)), pd.factorize(key)[0]) for key in keys]
    if compared and _are_copies(rows := np.concatenate([own for _, own in blocks]), sample[compared]):
        codes.append(rows)
    return joined(codes)


def copied_pictures(images: Tensor) -> np.ndarray | None:
    """Number the different pictures, by a weighted sum of their pixels. None says that no picture is there twice."""
    weights = torch.rand(images[0].numel(), generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    blocks = (block.flatten(1).double().nan_to_num(-1) for block in images.split(max(1, 2**20 // len(weights))))
    return joined([torch.cat([(block * weights).sum(1) for block in blocks]).numpy()])


def _key(cells: pd.Series) -> np.ndarray:
    """Hash a unit's name, with 0 where it is missing."""
    text = as_objects(cells).astype("str").map(tidy, na_action="ignore")
    return np.where(text.isna() | (text == ""), 0, _hashes(text))


def _hashes(cells: pd.Series) -> np.ndarray:
    if cells.dtype.kind in "biuf":
        return pd.util.hash_array(np.nan_to_num(cells.to_numpy(float, na_value=np.nan) + 0.0, nan=np.inf))
    return pd.util.hash_array(as_objects(cells).astype("str").fillna("").to_numpy(object))


def _column_hashes(frame: pd.DataFrame, names: list[str]) -> Iterable[np.ndarray]:
    return (_hashes(frame[name]) * np.uint64(2 * j + 1) for j, name in enumerate(names))


def _row_hashes(frame: pd.DataFrame, names: list[str]) -> np.ndarray:
    return sum(_column_hashes(frame, names), np.zeros(len(frame), np.uint64))


def _compared_columns(sample: pd.DataFrame, ids: list[str]) -> list[str]:
    """Leave out the ids and the like, since a copy often has an id of its own."""

    def is_label(cells: pd.Series) -> bool:
        if not (pd.Index(_hashes(cells.head(100))).is_unique and pd.Index(_hashes(cells)).is_unique):
            return False
        numbers = cells.head(100).astype(object).astype("str").str.fullmatch(r"-?[\d ]*[.,]\d*[1-9]\d*([eE].*)?")
        return not numbers.any()

    return [name for name in sample if name not in ids and not is_label(sample[name])]


def _tied_pairs(hashes: np.ndarray) -> float:
    counts = np.bincount(pd.factorize(hashes)[0]).astype(float)
    return float(counts @ (counts - 1)) / 2


def _are_copies(rows: np.ndarray, sample: pd.DataFrame) -> bool:
    """Say whether equal rows are too common to be the ties that a table of few values has by chance.

    Chance ties more rows where the columns depend on each other. But such a row has neighbours, which differ from it in
    just one column, and a copied row seldom has.
    """
    if not (ties := _tied_pairs(rows)):
        return False
    columns = list(_column_hashes(sample.head(max(100, _JUDGED_CELLS // sample.shape[1])), list(sample)))
    whole, pairs = sum(columns[1:], columns[0]), len(columns[0]) * (len(columns[0]) - 1) / 2
    if_independent = len(rows) * (len(rows) - 1) / 2 * np.prod([_tied_pairs(own) / pairs for own in columns])
    _, first, counts = np.unique(whole, return_index=True, return_counts=True)
    has_neighbour = np.any([pd.Index((whole - own)[first]).duplicated(keep=False) for own in columns], 0)[counts > 1]
    return ties > _BEYOND_CHANCE * if_independent and has_neighbour.sum() <= len(has_neighbour) / 2
