"""Levels of a condition, or of a series' input, that occur only in held-out rows. They count as the average level."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lvm_lightning.data.columns.levels import categories_of, position_of
from lvm_lightning.data.columns.new_rows import as_in_training, conditions_in, rows_for
from lvm_lightning.data.files.options import ReadOptions
from lvm_lightning.data.files.read import read_cells
from lvm_lightning.data.schema import Column, Schema
from lvm_lightning.data.series.timeline import Timeline
from lvm_lightning.data.splits.parts import Part, Splits
from lvm_lightning.data.text import Quoting, listed


def with_levels_of(cells: pd.Series, column: Column) -> Column:
    """Return a condition with the cells' new levels after its own."""
    levels = categories_of(cells) if column.categories else ()
    new = tuple(level for level in levels if np.isnan(position_of(level, column.categories)))
    return replace(column, kind="categorical", categories=column.categories + new) if new else column


def with_levels_in(path: Path, splits: Splits, options: ReadOptions) -> Splits:
    """Add to the conditions the levels that only this file of test rows has."""
    schema, options = splits.schema, as_in_training(splits.schema, options)
    if not any(column.categories for column in schema.conditions):
        return splits
    values, columns = rows_for(schema, read_cells(path, options), options)[0], {c.name: c for c in schema.conditions}
    for name, column in conditions_in(values, schema).items():
        columns[column.name] = with_levels_of(values.frame[name], column)
    return replace(splits, schema=replace(schema, conditions=tuple(columns.values())))


def with_untrained_levels(splits: Splits) -> Splits:
    """Mark the conditions' levels that no training row has, and warn of those that held-out rows have."""
    if not splits.schema.conditions:
        return splits
    held_out = [_conditions_of(part) for name, part in splits.parts.items() if name != "train"]
    columns, warnings = marked(splits.schema.conditions, _conditions_of(splits.train), held_out)
    return replace(splits, schema=replace(splits.schema, conditions=columns), warnings=[*splits.warnings, *warnings])


def marked(
    columns: tuple[Column, ...], train: Tensor | None, held_out: list[Tensor | None]
) -> tuple[tuple[Column, ...], list[str]]:
    """Return the conditions with their untrained levels as `unchosen`, and the warnings.

    A DataLoader numbers its levels, so held-out rows may bring higher numbers than the training rows have.
    """
    given = [values.reshape(len(values), -1).cpu().double() for values in (train, *held_out) if values is not None]
    if len(given) < 2:
        return columns, []
    result, warnings, held = list(columns), [], torch.cat(given[1:])
    for j, column in enumerate(columns):
        is_new = ~torch.isin(held[:, j], given[0][:, j]) & (held[:, j] >= 0)
        if not (column.categories and is_new.any()):
            continue
        new, trained = held[is_new, j].unique().long().tolist(), set(given[0][:, j].unique().tolist())
        levels = (*column.categories, *range(len(column.categories), max(new) + 1))
        result[j] = replace(
            column, categories=levels, unchosen=tuple(k for k in range(len(levels)) if k not in trained)
        )
        warnings.append(_warning(f"the condition {column.name!r}", [levels[k] for k in new], int(is_new.sum())))
    return tuple(result), warnings


def _conditions_of(part: Part) -> Tensor | None:
    return getattr(part.stream, "conditions", part.conditions)


def with_trained_inputs(
    schema: Schema, line: Timeline, is_trained: np.ndarray, is_held_out: np.ndarray
) -> tuple[Schema, Timeline, list[str]]:
    """Take from a series' inputs the levels whose effect no training step shows. A flag of 0 and 1 has two levels."""
    if line.inputs is None:
        return schema, line, []
    kept, skipped, warnings = {}, dict(schema.skipped), list[str]()
    for column, cells in zip(line.timing.inputs, line.inputs.numpy().T, strict=True):
        levels = column.categories or ((0, 1) if np.isin(cells, (0, 1)).all() else ())
        trained = np.unique(cells[is_trained])
        is_new = is_held_out & ~np.isin(cells, trained)
        if not (levels and is_new.any()):
            kept[column] = cells
            continue
        new = [levels[int(k)] for k in np.unique(cells[is_new])]
        warnings.append(_warning(f"the input {column.name!r}", new, int(is_new.sum())))
        if len(trained) < 2:
            skipped[column.name] = "constant in the training steps"
        else:
            positions = np.where(np.isin(cells, trained), np.searchsorted(trained, cells), np.nan)
            kept[replace(column, categories=tuple(levels[int(k)] for k in trained))] = positions
    if not warnings:
        return schema, line, []
    inputs = torch.from_numpy(np.column_stack(list(kept.values()))) if kept else None
    line = replace(line, timing=replace(line.timing, inputs=tuple(kept)), inputs=inputs)
    return replace(schema, skipped=skipped), line, warnings


def _warning(what: str, levels: list, rows: int) -> str:
    def said(which: str) -> str:
        return (
            f"No training row has {which} of {what}, so the {rows:,} held-out row(s) that do are scored as if they "
            "had the average of the other levels. To learn a level, fit to some of its rows."
        )

    return Quoting.of(said(f"the level(s) {listed(list(map(repr, levels)))}"), said(f"{len(levels):,} level(s)"))
