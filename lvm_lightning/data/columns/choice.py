"""Which of a table's columns a model gets, and as what."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lvm_lightning.data.columns.encoding import decode, encode
from lvm_lightning.data.files.table import ColumnType, Table
from lvm_lightning.data.schema import Column, Needs, Schema, Value
from lvm_lightning.data.text import fold, listed, tidy
from lvm_lightning.errors import InputError
from lvm_lightning.functional.scaling import column_sample

_MOST_LEVELS = 30
MAX_CATEGORIES = 100


class NothingToModel(InputError):
    reasons: dict[str, str]  # why each column is unusable


def choose_columns(
    table: Table, offered: list[str], types: Mapping[str, ColumnType], required: Collection[str], needs: Needs
) -> tuple[Schema, Tensor]:
    """Return the unscaled schema and all rows. `required` columns were asked for by name, and are not skipped."""
    columns, skipped, refused = [], {}, []
    dtypes, wanted = table.frame.dtypes.to_dict(), {fold(table.find(name, "the model")) for name in needs.columns}
    for name in offered:
        plain = dtypes[name].kind in "iuf" and name not in types
        column = Column(name) if plain else describe(table, name, types.get(name), name in required, needs)
        if wanted and fold(name) not in wanted:
            column = "not named by the model"
        if needs.counts and isinstance(column, Column):
            column = (
                replace(column, kind="count")
                if types.get(name, "count") == "count"
                else "not of the type count, which this likelihood needs"
            )
        if isinstance(column, Column):
            columns.append(column)
        elif name in required and needs.classes and not needs.categories:
            refused.append(name)
            skipped[name] = column
        elif name in required:
            raise InputError(f"{table.source}, column {name!r} cannot be used: it is {column}.")
        else:
            skipped[name] = column
    rows = encode(table, columns, [column.name for column in columns])

    kept, constants = [], {}
    for j, levels in enumerate(_few_levels(rows)):
        column = columns[j]
        if levels == []:
            skipped[column.name] = "empty in every row"
        elif levels and len(levels) == 1 and not needs.keeps_constant_columns:
            value = decode(Schema((1,), (column,)), torch.tensor([levels], dtype=torch.float64)).iloc[:, 0].tolist()[0]
            constants[column.name] = str(value) if column.kind == "date" else value
        else:
            kept.append(j)
            has_likelihood = needs.categories and not needs.target
            is_pair = levels == [0, 1] or (needs.classes and len(levels or ()) == 2)
            if is_pair and has_likelihood and column.kind == "real" and column.name not in types:
                columns[j] = replace(
                    column,
                    kind="binary",
                    categories=(0, 1) if levels == [0, 1] else categories_of(table.frame[column.name]),
                )
                if levels != [0, 1]:
                    rows = rows.index_copy(1, torch.tensor([j]), encode(table, [columns[j]], [column.name]).to(rows))
    if needs.classes and not needs.categories and all(columns[j].categories for j in kept) and skipped:
        return choose_columns(table, offered, types, required, replace(needs, categories=True))
    for name in refused:
        raise InputError(f"{table.source}, column {name!r} cannot be used: it is {skipped[name]}; try categories=true.")
    if not kept:
        reasons = skipped | dict.fromkeys(constants, "constant")
        first = "; ".join([f"{name!r} is {why}" for name, why in reasons.items()][:5])
        error = NothingToModel(f"{table.source} has no column to model ({len(rows)} sample(s)): {first}.")
        error.reasons = reasons
        raise error
    schema = Schema((len(kept),), tuple(columns[j] for j in kept), tuple(offered), table.named, constants, skipped)
    return schema, rows if len(kept) == len(columns) else rows[:, kept]


def describe(table: Table, name: str, asked: ColumnType | None, required: bool, needs: Needs) -> Column | str:
    """Return the column's description, or the reason why it is skipped."""
    cells = table.frame[name]
    if asked == "positive":
        return Column(name, logged=not (needs.target or needs.time))
    if asked == "ordinal" and needs.ordinal and not cells.isna().all():
        return Column(name, "ordinal", categories=_levels(table, name))
    asked = None if asked == "ordinal" else asked
    if asked in ("real", "count"):
        return Column(name, asked if needs.categories else "real")
    if asked == "date" or (asked is None and cells.dtype.kind == "M"):
        usable = asked or required or needs.target
        return Column(name, "date") if usable else f"dates; {table.type_option(name, 'date')} models them as days"
    if cells.isna().all():
        return "empty in every row"
    held = pd.api.types.infer_dtype(cells.cat.categories if cells.dtype == "category" else cells, skipna=True)
    is_number = held in ("floating", "integer", "mixed-integer-float", "decimal") and cells.dtype != "category"
    if asked is None and (is_number or (held == "boolean" and not needs.categories)):
        return Column(name)
    if not needs.categories:
        unless = " unless categories=true" if needs.classes else " unless they are declared ordinal" * needs.ordinal
        return f"text or categories, and this model takes numbers only{unless}"
    if asked is None and held.startswith("mixed") and cells.dtype != "category":
        return f"a mixture of kinds of value; {table.type_option(name, 'categorical')} makes them categories"
    categories = categories_of(cells)
    if asked is None and not required and len(categories) > min(MAX_CATEGORIES, max(2, cells.count() / 2)):
        advice = table.type_option(name, "categorical")
        return f"text with {len(categories):,} different values, like names or ids; {advice} models it"
    if asked is None:
        refuse_respellings(table, name, categories)
    return Column(name, "binary" if len(categories) == 2 else "categorical", categories=categories)


def _levels(table: Table, name: str) -> tuple[Value, ...]:
    """Return the levels that the user gave, or else the numbers that occur, in their order."""
    cells, order = table.frame[name], table.orders.get(name)
    if order is None and cells.dtype == "category" and cells.cat.ordered:
        order = cells.cat.categories.tolist()
    found = categories_of(cells)
    if order is not None:
        given = tuple(tidy(level) if isinstance(level, str) else level for level in order)
        if len({fold(str(level)) for level in given}) < len(given):
            raise InputError(f"The order of {name!r} names a level twice; name each once.")
        return given
    if not pd.to_numeric(pd.Series(found), errors="coerce").hasnans:  # numbers may be held as text
        found = tuple(sorted(found, key=float))
    else:
        example = (
            f"'data.ordinal={{{name}:[low,high]}}'"
            if table.from_file
            else f"column_types={{{name!r}: ['low', 'high']}}"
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
    return found


def categories_of(cells: pd.Series) -> tuple[Value, ...]:
    values = [value.item() if isinstance(value, np.generic) else value for value in cells.dropna().unique().tolist()]
    if all(isinstance(value, int | float) for value in values):
        return tuple(sorted(int(v) if isinstance(v, float) and v.is_integer() else v for v in values))
    return tuple(sorted({tidy(str(value)) for value in values}))


def refuse_respellings(table: Table, name: str, categories: tuple[Value, ...]) -> None:
    spellings: dict[str, Value] = {}
    for category in categories:
        if (other := spellings.setdefault(fold(str(category)), category)) != category:
            text = table.frame[name].astype("str").map(tidy, na_action="ignore")
            rare, common = sorted((category, other), key=lambda spelling: (text == spelling).sum())
            raise InputError(
                f"{table.where((text == rare).idxmax(), name)}: {rare!r} looks like another spelling of {common!r}. "
                f"Correct it, or keep them apart with {table.type_option(name, 'categorical')}."
            )


def _few_levels(rows: Tensor) -> list[list[float] | None]:
    """Return each column's distinct values if they are at most two, else None. A sample rules most columns out."""

    def extremes(block: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        low, high = block.nan_to_num(math.inf).amin(0), block.nan_to_num(-math.inf).amax(0)
        return low, high, ((block > low) & (block < high)).any(0)

    levels: list[list[float] | None] = [None] * rows.shape[1]
    for j in (~extremes(column_sample(rows))[2]).nonzero()[:, 0].tolist():
        low, high, between = (value.item() for value in extremes(rows[:, j].contiguous()))
        levels[j] = None if between else sorted({low, high}) if low <= high else []
    return levels


def choose_inputs(
    table: Table, offered: list[str], types: Mapping[str, ColumnType], required: Collection[str]
) -> tuple[tuple[Column, ...], dict[str, str]]:
    """Return the columns of numbers and categories, and the reason why each other column is skipped."""
    for name in (name for name in offered if table.frame[name].hasnans and table.frame[name].nunique() == 1):
        raise InputError(  # such as a flag that is 1 or empty, which would pass for a constant
            f"{table.where(table.frame[name].isna().idxmax(), name)} is missing (NaN), and that input has only one "
            "value. If its gaps mean 0, fill them in; else leave the column out."
        )
    try:
        schema = choose_columns(table, offered, types, required, Needs(categories=True))[0]
    except NothingToModel as error:
        return (), error.reasons
    columns = tuple(Column(c.name) if c.categories == (0, 1) and c.name not in types else c for c in schema.columns)
    return columns, schema.skipped | dict.fromkeys(schema.constants, "constant")
