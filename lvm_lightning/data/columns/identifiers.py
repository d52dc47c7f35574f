"""Columns that number the rows or their units, and so measure nothing."""

import re

import numpy as np
import pandas as pd

HEAD = 50  # rows, which rule most columns out
_FEWEST = 13  # different numbers; fewer are the codes of a category
_UNITS = {"respondent", "subject", "participant", "patient", "person", "household", "customer", "user"}
_MEASURES = {"age", "dose"}  # a designed table has each of their values once
_COUNTERS = {"row", "rownames", "rownum", "index", "unnamed", "obs", "observation", "case", "record", "seqn", "serial"}
_NUMBER_WORDS = {"no", "nr", "num", "number"}
_UNSEEN_TIES = 15
_ZEROS_OF_A_COUNT = 0.1  # of the rows, as in the gene ID2; no one of 13 or more units has that share


def _stem(name: str) -> list[str] | None:
    """Return a name's words without a closing "number", or None where it has no letters."""
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Za-z][a-z]*", name)]
    return words[: -1 if words[-1] in _NUMBER_WORDS else None] if words else None


def names_a_person(name: str) -> bool:
    stem = _stem(name) or []
    return "".join(stem) in ("id", "pid", "uid") or "".join(stem).removesuffix("id") in _UNITS


def is_named_as_one(name: str, frame: pd.DataFrame) -> bool:
    """Say whether a column's name marks it as an id, and its cells agree. A unit's id may be repeated.

    Text such as a store's code is a category that a model can learn from, so of text only a person's code counts.
    """
    if (stem := _stem(name)) is None:
        return False
    is_unit = "id" in stem[-1:] or names_a_person(name)
    if not (is_unit or not stem or (len(stem) == 1 and stem[0].removesuffix("id") in _COUNTERS)):
        return False
    cells = pd.to_numeric(frame[name].astype(object), errors="coerce").astype(float)
    if cells.count() < frame[name].count() / 2:
        codes = frame[name].dropna().astype("str").drop_duplicates()
        is_code = stem[-1:] == ["id"] or codes.str.contains(r"\d").all()  # and not a school's subjects
        return bool(names_a_person(name) and is_code and len(codes) >= _FEWEST)
    if (cells.dropna() % 1).any():
        return False
    different = cells.nunique()
    if different == cells.count() > 2:
        return is_unit or "index" not in stem or numbers_rows(cells.to_numpy())
    return is_unit and different >= _FEWEST and (cells == 0).mean() < _ZEROS_OF_A_COUNT


def is_named_as_a_measure(name: str) -> bool:
    return bool(_MEASURES & {*(_stem(name) or ())})


def candidates(head: np.ndarray) -> np.ndarray:
    """Return the positions of the columns whose first cells are whole numbers, nearly all different."""
    head = np.sort(head, 0)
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
