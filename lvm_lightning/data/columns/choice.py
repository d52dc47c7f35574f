"""Which of a table's columns a model gets, and as what."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace

import pandas as pd
import torch

from lvm_lightning.data.columns import contents, identifiers
from lvm_lightning.data.columns.levels import categories_of, given_order, on_common_scales, ordinal_column
from lvm_lightning.data.files.table import ColumnType, Table
from lvm_lightning.data.parsing.cells import clean_text
from lvm_lightning.data.parsing.dates import date_readings
from lvm_lightning.data.schema import COUNTS, Column, Kind, Needs, Schema, Support, Value
from lvm_lightning.data.statistics.shared_unit import are_alike
from lvm_lightning.data.text import fold, matching, tidy
from lvm_lightning.errors import InputError

MAX_CATEGORIES = 100
_SHORTEST_WORD = 4  # letters
ID, EMPTY = "an id or a row number", "empty in every row"


class NothingToModel(InputError):
    reasons: dict[str, str]  # why each column is unusable


def choose_columns(
    table: Table,
    offered: list[str],
    types: Mapping[str, ColumnType],
    required: Collection[str],
    needs: Needs,
    as_inputs: bool = False,
) -> Schema:
    """Return the schema, without its scales. `required` columns were asked for by name, and are not skipped."""
    columns, skipped = _described(table, offered, types, required, needs)
    may_take_categories = needs.classes and not needs.categories
    if not may_take_categories:
        _require_used(table, required, skipped)
    refused, sample = dict(skipped), contents.sample_of(table, columns)
    meant = {*types, *required, *filter(None, map(table.named_like, needs.columns))}
    ids = _ids(table, columns, meant, as_inputs or bool(needs.target)) if needs.infers else set()
    values_of, keeps_constants = contents.few_values(table, columns, sample), needs.keeps_constant_columns
    if keeps_constants == "if_alike":
        has_constant = any(values and len(values) == 1 for values in values_of)
        keeps_constants = has_constant and are_alike(torch.from_numpy(sample))
    kept, constants = [], {}
    for column, values in zip(columns, values_of, strict=True):
        if column.name in ids:
            option = table.type_option(column.name, "categorical" if column.categories else "real")
            skipped[column.name] = f"{ID}; {option} models it"
        elif values == []:
            skipped[column.name] = EMPTY
        elif values and len(values) == 1 and not keeps_constants:
            constants[column.name] = values[0]
        else:
            kept.append(column if column.name in types else _as_pair(table, column, values, needs))
    if may_take_categories and all(column.categories for column in kept) and skipped:
        return choose_columns(table, offered, types, required, replace(needs, categories=True))
    _require_used(table, required, refused)
    if not kept:
        reasons = skipped | dict.fromkeys(constants, "constant")
        first = "; ".join([f"{name!r} is {why}" for name, why in reasons.items()][:5])
        error = NothingToModel(f"{table.source} has no column to model ({len(table.frame)} sample(s)): {first}.")
        error.reasons = reasons
        raise error
    return Schema((len(kept),), tuple(kept), tuple(offered), table.named, constants, skipped)


def _described(
    table: Table, offered: list[str], types: Mapping[str, ColumnType], required: Collection[str], needs: Needs
) -> tuple[list[Column], dict[str, str]]:
    """Return the columns whose type the model takes, and the reason why each other one is skipped."""
    columns, skipped = [], {}
    dtypes, wanted = table.frame.dtypes.to_dict(), _named_by(needs, table)
    for name in offered:
        plain = dtypes[name].kind in "iuf" and name not in types
        column = Column(name) if plain else describe(table, name, types.get(name), name in required, needs)
        if wanted and name not in wanted:
            skipped[name] = "not named by the model"
        elif isinstance(column, str):
            skipped[name] = column
        elif needs.counts and types.get(name, "count") != "count":
            skipped[name] = "not of the type count, which this likelihood needs"
        else:
            columns.append(Column(name, "count") if needs.counts else column)
    return _with_all_levels(table, columns, needs), skipped


def _named_by(needs: Needs, table: Table) -> set[str]:
    names = dict.fromkeys(table.frame)
    return {name for own in needs.columns for name in matching(own, names) or [table.find(own, "the model")]}


def _require_used(table: Table, required: Collection[str], skipped: Mapping[str, str]) -> None:
    for name in (name for name in skipped if name in required):
        raise InputError(f"{table.source}, column {name!r} cannot be used: it is {skipped[name]}.")


def _as_pair(table: Table, column: Column, values: list[Value] | None, needs: Needs) -> Column:
    """Numbers that are all 0 or 1 are binary for a model with that likelihood, and for a mixture any two are."""
    is_pair = values == [0, 1] or (needs.classes and len(values or ()) == 2)
    if not (is_pair and needs.categories and not needs.target and column.kind == "real"):
        return column
    categories = (0, 1) if values == [0, 1] else categories_of(table.frame[column.name])
    return replace(column, kind="binary", categories=categories, is_binned=needs.classes and needs.infers)


def _ids(table: Table, columns: list[Column], meant: Collection[str], by_name_only: bool) -> set[str]:
    """Return the names of the ids. An input that counts up may be a time or a dose, so there only a name tells."""
    frame = table.frame
    found = [column for column in columns if table.named and identifiers.is_named_as_one(column.name, frame)]
    if not by_name_only:
        for j in identifiers.candidates(contents.numbers_of(frame.head(identifiers.HEAD), columns)).tolist():
            if columns[j].kind in ("real", "count") and not identifiers.is_named_as_a_measure(name := columns[j].name):
                found += [columns[j]] if identifiers.numbers_rows(contents.numbers_in(frame[name])) else []
    ids = {column.name for column in found if column.name not in meant and column.kind != "date"}
    return ids if len(ids) < len(columns) else set()


def _with_all_levels(table: Table, columns: list[Column], needs: Needs) -> list[Column]:
    """Complete the ordinal columns' scales, and record the levels that nobody chose."""
    items = {column.name: column for column in columns if column.kind == "ordinal" and needs.infers}
    numbered = [item for name, item in items.items() if given_order(table, name) is None]
    items |= {item.name: item for item in on_common_scales(numbered)}
    for name, item in items.items():
        chosen = contents.positions_held(table, item)
        items[name] = replace(item, unchosen=tuple(k for k in range(len(item.categories)) if k not in chosen))
    return [items.get(column.name, column) for column in columns]


def describe(table: Table, name: str, asked: ColumnType | None, required: bool, needs: Needs) -> Column | str:
    """Return the column's description, or the reason why it is skipped."""
    cells = table.frame[name]
    if asked == "positive":
        if needs.time and needs.infers:  # a model of series takes logarithms itself
            return Column(name, "positive", log_range=(0.0, math.inf) if needs.logarithms else None)
        return Column(name, logged=not (needs.target or needs.time), support=Support())
    if asked == "ordinal" and needs.ordinal and not cells.isna().all():
        return ordinal_column(table, name, masks_wild_cells=needs.wild_cells == "missing")
    asked = None if asked == "ordinal" else asked
    if asked == "count":
        if needs.categories or (needs.declared and needs.infers):
            return Column(name, "count")
        return Column(name, support=COUNTS, is_declared_count=True) if needs.infers else Column(name)
    if asked == "real":
        return Column(name, support=Support())
    usable = asked or required or needs.target
    forms = _date_formats(table, name) if asked in (None, "date") and needs.infers else []
    if asked == "date" or (asked is None and (cells.dtype.kind == "M" or forms)):
        if usable and len(forms) > 1:
            raise InputError(
                f"{table.source}, column {name!r} could have the day or the month first; convert it with "
                "pandas.to_datetime."
            )
        if usable:
            return Column(name, "date", date_format=forms[0] if forms else None)
        return f"dates; {table.type_option(name, 'date')} models them as days"
    if cells.isna().all():
        return EMPTY
    held = pd.api.types.infer_dtype(cells.cat.categories if cells.dtype == "category" else cells, skipna=True)
    is_number = held in ("floating", "integer", "mixed-integer-float", "decimal") and cells.dtype != "category"
    if asked is None and (is_number or (held == "boolean" and not needs.categories)):
        return Column(name)
    if not (needs.categories or (needs.declared and asked and needs.infers)):
        if needs.classes:
            unless = " unless categories=true"
        else:
            unless = " unless they are declared ordinal" if needs.ordinal else ""
        unless += " or categorical" if needs.declared else ""
        return f"text or categories, and this model takes numbers only{unless}"
    if asked is None and held.startswith("mixed") and cells.dtype != "category":
        return f"a mixture of kinds of value; {table.type_option(name, 'categorical')} makes them categories"
    categories = categories_of(cells)
    if asked is None and not required and len(categories) > min(MAX_CATEGORIES, max(2, cells.count() / 2)):
        advice = table.type_option(name, "categorical")
        return f"text with {len(categories):,} different values, like names or ids; {advice} models it"
    distinct = _one_spelling_each(cells, categories) if asked is None and needs.infers else categories
    if asked is None:
        refuse_respellings(table, name, distinct)
    kind: Kind = "binary" if len(distinct) == 2 else "categorical"
    return Column(name, kind, categories=distinct, is_respelled=distinct != categories)


def _one_spelling_each(cells: pd.Series, categories: tuple[Value, ...]) -> tuple[Value, ...]:
    """Of words that differ only in case or spacing, keep the commonest. In a code such as Aa, case may matter."""
    if len({fold(str(category)) for category in categories}) == len(categories):
        return categories
    counts = cells.dropna().astype("str").map(tidy).value_counts().sort_index()
    commonest = {fold(word): word for word in counts.sort_values(kind="stable").index}
    return tuple(c for c in categories if len(key := fold(str(c))) < _SHORTEST_WORD or commonest[key] == c)


def _date_formats(table: Table, name: str) -> list[str]:
    """Return the formats in which all of a data frame's text reads as dates. A file's dates are parsed already."""
    cells = table.frame[name]
    if table.from_file or cells.dtype.kind != "O":
        return []
    if cells.dtype == "category":
        if cells.cat.ordered or cells.cat.categories.dtype.kind != "O":
            return []
        cells = cells.drop_duplicates().astype(object)
    text = clean_text(cells, ()).dropna()
    return [reading.form for reading in date_readings(text, None) if not reading.dates.hasnans]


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


def choose_inputs(
    table: Table, offered: list[str], types: Mapping[str, ColumnType], required: Collection[str], infers: bool
) -> tuple[tuple[Column, ...], dict[str, str]]:
    """Return the columns of numbers and categories, and the reason why each other column is skipped."""
    for name in (name for name in offered if table.frame[name].hasnans and table.frame[name].nunique() == 1):
        raise InputError(  # such as a flag that is 1 or empty, which would pass for a constant
            f"{table.where(table.frame[name].isna().idxmax(), name)} is missing (NaN), and that input has only one "
            "value. If its gaps mean 0, fill them in; else leave the column out."
        )
    try:
        schema = choose_columns(table, offered, types, required, Needs(categories=True, infers=infers), as_inputs=True)
    except NothingToModel as error:
        return (), error.reasons
    columns = tuple(Column(c.name) if c.categories == (0, 1) and c.name not in types else c for c in schema.columns)
    return columns, schema.skipped | dict.fromkeys(schema.constants, "constant")
