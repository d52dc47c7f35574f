"""Columns that number the rows or their units, and so measure nothing."""

import re

import numpy as np
import pandas as pd

_FEWEST = 13  # different numbers; fewer are the codes of a category
_UNITS = {"respondent", "subject", "participant", "patient", "person", "household", "customer"}
_COUNTERS = {"row", "rownames", "rownum", "index", "unnamed", "obs", "observation", "case", "record", "seqn", "serial"}
_NUMBER_WORDS = {"no", "nr", "num", "number"}
_UNSEEN_TIES = 15


def is_named_as_one(name: str, frame: pd.DataFrame) -> bool:
    """Say whether a column's name marks it as an id, and its cells agree. A unit's id may be repeated."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Za-z][a-z]*", name)
    stem = [word.lower() for word in words[: -1 if words and words[-1].lower() in _NUMBER_WORDS else None]]
    is_unit = "id" in stem[-1:] or (len(stem) == 1 and stem[0].removesuffix("id") in _UNITS)
    is_counter = bool(words) and (not stem or (len(stem) == 1 and stem[0].removesuffix("id") in _COUNTERS))
    if not (is_unit or is_counter):
        return False
    cells = pd.to_numeric(frame[name].astype(object), errors="coerce").astype(float)
    if (cells.dropna() % 1).any():
        return False
    different = cells.nunique()
    if different == cells.count() > 2:
        return is_unit or "index" not in stem or numbers_rows(cells.to_numpy())
    return is_unit and different >= _FEWEST


def candidates(rows: np.ndarray) -> np.ndarray:
    """Return the positions of the columns whose first cells are whole numbers, nearly all different."""
    head = np.sort(rows[:50], 0)
    return np.flatnonzero(~(np.floor(head) < head).any(0) & ((head[1:] == head[:-1]).sum(0) <= len(head) // 10))


def numbers_rows(cells: np.ndarray) -> bool:
    """Say whether whole numbers lie so close together that measurements would often tie, and yet hardly do.

    Calendar years do that too, but they say when a row was taken.
    """
    cells = cells[~np.isnan(cells)][:100_000]
    if len(cells) < _FEWEST or (cells % 1).any() or 1500 <= cells.min() <= cells.max() <= 2100:
        return False
    if (np.diff(cells[:1000]) == 1).all():
        return True
    gaps = np.diff(np.unique(cells))
    if len(gaps) < len(cells) / 2:
        return False
    expected_ties = len(cells) / (2 * np.median(gaps))
    return expected_ties > _UNSEEN_TIES + 10 * (len(cells) - 1 - len(gaps))
