"""predict.py's task=impute on a table, in which only the gaps change."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from decimal import Decimal
from functools import partial
from typing import Any

import pandas as pd
import torch

from lvm_lightning.cli.inputs import Input, Reader, conditions_of
from lvm_lightning.core import imputations, tasks
from lvm_lightning.core.numerics.memory import require_memory
from lvm_lightning.data.columns.exact import floats_would_round, is_decimal, rounded_like
from lvm_lightning.data.text import counted


def drawn(
    module: Any, blocks: Reader, condition: Any, draws: int, seed: int | None, as_text: bool
) -> Iterator[pd.DataFrame]:
    """Yield each completed table, with its number in a first column."""
    given = _whole(blocks)
    module = tasks.given(module, conditions_of(module.schema, given.values, condition, False)[0])
    for number, completed in enumerate(imputations.completions(module, given.rows, draws, seed), 1):
        (table,) = imputed(completed, partial(iter, [given]), condition, False, as_text, is_quiet=number > 1)
        table = tasks.beside(table, pd.DataFrame({"draw": number}, table.index))
        yield table[[table.columns[-1], *table.columns[:-1]]]
    if caveat := imputations.caveat(module, given.rows):
        print(f"Warning: {caveat}")


def _whole(blocks: Reader) -> Input:
    """Join the blocks of a sparse matrix, as a draw of the parameters must serve all rows."""
    parts: list[Input] = []
    for block in blocks():
        if parts:
            cells = (len(parts) + 1) * parts[0].rows.numel()
            require_memory(32 * cells, block.rows.device, "A dense copy of the input", "impute fewer rows at a time")
        parts.append(block)
    if len(parts) == 1:
        return parts[0]
    table = replace(parts[0].cells, frame=pd.concat([part.cells.frame for part in parts]))
    return Input(table, table, torch.cat([part.rows for part in parts]))


def imputed(
    module: Any, blocks: Reader, condition: Any, uncertainty: bool, as_text: bool, is_quiet: bool = False
) -> Iterator[pd.DataFrame]:
    """Yield each block with its gaps filled. A first pass settles the columns and types, which all blocks share."""
    module = module if uncertainty else tasks.for_point_estimates(module)
    counts: Any = 0
    exact: set[str] = set()
    for given in blocks():
        counts, frame = counts + given.values.frame.isna().sum(), given.cells.frame
        converted = [
            name for name, dtype in frame.dtypes.items() if dtype.kind != "f" and not (as_text and dtype == "str")
        ]
        exact |= {name for name in converted if floats_would_round(frame[name])}
    for given in blocks():
        conditions = conditions_of(module.schema, given.values, condition, False)[0]
        values, spreads = tasks.impute(tasks.given(module, conditions), given.values, given.rows)
        typed, cells = given.values.frame, given.cells.frame.copy()
        gappy = [name for name in values if counts[name]]
        for name, dtype in cells.dtypes.items():
            if dtype != "str":
                if name in gappy and name not in exact and _takes_fractions(dtype, values[name]):
                    cells[name] = cells[name].astype(float)
            elif as_text:
                cells[name] = cells[name].astype(object) if name in gappy else cells[name]
            elif name in values and typed[name].dtype.kind != "O":  # a sheet holds a number, and not its spelling
                cells[name] = _integers(cells[name].where(typed[name].notna())) if name in exact else typed[name]
            elif given.cells.delimiter is not None:
                cells[name] = _numbers_if_lossless(cells[name])
        for name in gappy:
            if name in exact and _takes_fractions(cells[name].dtype, values[name]):
                values[name] = rounded_like(values[name].to_numpy(), cells[name]).array
            elif cells[name].dtype == object and cells[name].map(type).eq(timedelta).any():  # they were read as days
                values[name] = pd.to_timedelta((86400 * values[name]).round(), "s").astype(object)
        filled = tasks.fill_gaps(cells, typed[values.columns].isna(), values)
        # Constants come last, and are certain.
        modelled = dict(zip(values.columns, module.schema.columns, strict=False))
        titles = {n: f"{n}_probability" if c.categories else f"{n}_std" for n, c in modelled.items() if n in gappy}
        yield tasks.beside(filled, spreads[list(titles)].rename(columns=titles)) if uncertainty else filled
    if not is_quiet:
        print(f"Filled {counted(counts[gappy].sum(), 'cell')} in {counted(len(gappy), 'column')}.")


def _takes_fractions(dtype: Any, guesses: pd.Series) -> bool:
    return (is_decimal(dtype) or dtype.kind in "biu") and guesses.dtype.kind == "f"


def _integers(text: pd.Series) -> pd.Series:
    """Return text as 64-bit integers, or as it is where they cannot hold it."""
    try:
        return pd.Series([int(cell) if isinstance(cell, str) else None for cell in text], text.index, "Int64")
    except (ValueError, TypeError, OverflowError):
        return text.astype(object)


def _numbers_if_lossless(text: pd.Series) -> pd.Series:
    """Return text as numbers if they keep all its digits, and keep labels such as 1.1 and 1.10 apart."""
    if not text.str.fullmatch(r"(-?(0|[1-9]\d{0,14})(\.\d+)?)?").all():
        return text
    given = text.mask(text == "")
    if given.str.fullmatch(r"-?\d+").all():
        return given.astype("int64")
    numbers = given.astype(float)
    long = given[given.str.len() > 15]
    has_all_digits = all(Decimal(repr(float(cell))) == Decimal(cell) for cell in long)
    return numbers if has_all_digits and numbers.nunique() == given.nunique() else text
