"""The levels of ordered answers."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from math import isfinite
from typing import Any

import numpy as np
import pandas as pd

from lvm_lightning.data.files.table import Table
from lvm_lightning.data.schema import Bulk, Column, Value
from lvm_lightning.data.statistics.wild_cells import fences
from lvm_lightning.data.text import fold, listed, tidy
from lvm_lightning.errors import InputError

_MOST_LEVELS = 30
_MOST_FOUND_LEVELS = 12  # of numbers that nobody declared ordinal
_MOST_UNCHOSEN = 2


def categories_of(cells: pd.Series) -> tuple[Value, ...]:
    values = [value.item() if isinstance(value, np.generic) else value for value in cells.dropna().unique().tolist()]
    if all(isinstance(value, int | float) for value in values):
        return tuple(sorted(int(v) if isinstance(v, float) and v.is_integer() else v for v in values))
    return tuple(sorted({tidy(str(value)) for value in values}))


def position_of(value: Value, categories: tuple[Value, ...]) -> float:
    """Find a category's position. Files differ in how they store one: 1, 1.0 and "1", or True and "TRUE"."""
    if (exact := tidy(value) if isinstance(value, str) else value) in categories:
        return categories.index(exact)
    if len(same := [code for code, category in enumerate(categories) if str(category) == str(exact)]) == 1:
        return same[0]
    alike = [code for code, category in enumerate(categories) if _spelling(category) == _spelling(value)]
    return alike[0] if len(alike) == 1 else np.nan


def _spelling(value: Value) -> str:
    return fold(str(value)).removesuffix(".0")


def as_number(cell: Any) -> Any:
    """Return the number that a text spells, or else the cell itself. A level on the command line arrives as text."""
    if not isinstance(cell, str):
        return cell
    if fold(cell) in ("true", "false"):
        return fold(cell) == "true"
    for kind in (int, float):
        with suppress(ValueError, OverflowError):
            return number if isfinite(number := kind(cell)) else cell
    return cell


def given_order(table: Table, name: str) -> list[Value] | None:
    cells, order = table.frame[name], table.orders.get(name)
    return cells.cat.categories.tolist() if order is None and cells.dtype == "category" and cells.cat.ordered else order


def declared_levels(table: Table, name: str) -> tuple[Value, ...]:
    """Return the levels that the user gave, or else the numbers that occur, in their order."""
    if (order := given_order(table, name)) is not None:
        given = tuple(tidy(level) if isinstance(level, str) else level for level in order)
        if table.frame[name].dtype.kind in "iuf" and table.from_file:
            given = tuple(map(as_number, given))
        if len({fold(str(level)) for level in given}) < len(given):
            raise InputError(f"The order of {name!r} names a level twice; name each once.")
        return given
    found = categories_of(table.frame[name])
    if pd.to_numeric(pd.Series(found), errors="coerce").hasnans:  # numbers may be held as text
        key = re.sub(r"[\\()\[\]{}:=,]", r"\\\g<0>", name)  # Hydra takes no quotes around a key
        example = (
            f"'data.ordinal={{{key}:[low,high]}}'" if table.from_file else f"column_types={{{name!r}: ['low', 'high']}}"
        )
        raise InputError(
            f"{table.source}, column {name!r} is text, whose order cannot be guessed. Give that of "
            f"{listed(list(map(str, found)))}, as in {example}."
        )
    if len(found) > _MOST_LEVELS:
        raise InputError(
            f"{table.source}, column {name!r} has {len(found):,} different values, and an ordinal one can have "
            f"{_MOST_LEVELS}; leave it as a number."
        )
    return tuple(sorted(found, key=float))


def ordinal_column(table: Table, name: str, masks_wild_cells: bool) -> Column:
    """A number far from the other answers, such as a code of 99, is no level unless the user lists it."""
    levels, bulk = declared_levels(table, name), None
    if masks_wild_cells and given_order(table, name) is None:
        numbers = pd.to_numeric(table.frame[name].astype(object)).to_numpy(float, na_value=np.nan)
        for low, high in fences([numbers[:, None]]).values():
            levels, bulk = tuple(level for level in levels if low <= float(level) <= high), Bulk(low, high, 0.0, 1.0)
    return Column(name, "ordinal", categories=levels, bulk=bulk)


def on_common_scales(items: Sequence[Column]) -> list[Column]:
    """Give numbered answers the levels that nobody chose, so that a threshold has the same place in every item.

    Such a level is a hole in the item's own numbers, or one that another item on the same scale has.
    """
    chosen = [{float(level): level for level in item.categories} for item in items]
    scales, completed = list({frozenset(own): own for own in chosen}.values()), []
    for item, own in zip(items, chosen, strict=True):
        (least, *_), greatest = own, max(own)
        is_short = all(value.is_integer() for value in own) and greatest - least < len(own) + _MOST_UNCHOSEN
        spell = str if isinstance(item.categories[0], str) else int
        unbroken = {float(k): spell(k) for k in range(int(least), int(greatest))} if is_short and len(own) > 2 else {}
        wider = [
            scale
            for scale in scales
            if own.keys() < scale.keys()
            and len(scale) - len(own) <= (len(own) if greatest == max(scale) else min(len(own) - 2, _MOST_UNCHOSEN))
        ]
        levels = sorted((unbroken | max(wider, key=len, default={}) | own).items())
        categories = tuple(level for value, level in levels if value <= greatest)
        completed.append(replace(item, categories=categories) if len(own) > 1 else item)
    return completed


def found_levels(cells: np.ndarray) -> tuple[Value, ...]:
    """Return the values of a column of numbers if they are few and each recurs, as a rating's or a year's do."""
    cells = cells[~np.isnan(cells)]
    if len(np.unique(cells[:100])) > _MOST_FOUND_LEVELS:
        return ()
    levels = categories_of(pd.Series(cells))
    return levels if len(levels) == 2 or 2 < len(levels) <= min(_MOST_FOUND_LEVELS, len(cells) / 5) else ()
