"""What a table shows before any fit: wild cells, spikes in a series, and correlations given in place of rows."""

from collections.abc import Collection, Hashable, Sequence

import numpy as np
import pandas as pd
from torch import Tensor

from lvm_lightning.data.schema import Column, Schema
from lvm_lightning.data.series.sequences import Sequences
from lvm_lightning.data.series.timeline import Timeline
from lvm_lightning.data.splits.parts import Part
from lvm_lightning.data.text import listed
from lvm_lightning.functional.wild_cells import fences


def cells_of(parts: Collection[Part]) -> list[np.ndarray]:
    """Return the cells that are in memory, and for a stream also the extremes of each block."""
    extremes = [part.stream.extremes for part in parts if part.stream is not None]
    return [*(part.rows.numpy() for part in parts), *(np.concatenate([own.cells for own in each]) for each in extremes)]


def wild_cell_warnings(source: str, columns: Sequence[Column], parts: Collection[Part]) -> list[str]:
    lines = []
    for j, column in enumerate(columns):
        if column.bulk is None:
            continue
        wild: dict[Hashable, float] = {}
        for part in parts:
            numbers = np.arange(len(part)) + 1 if part.keys is None else part.keys.index
            found = [(part.rows[:, j].double().numpy(), numbers)]
            found += [(own.cells[:, j], own.rows[:, j]) for own in part.stream.extremes] if part.stream else []
            for cells, rows in found:
                beyond = (cells < column.bulk.low) | (cells > column.bulk.high)
                wild |= dict(zip(rows[beyond], cells[beyond], strict=True))
        if wild:
            lines.append(
                f"{column.name!r} in {listed([f'row {row} ({column.spell(v)})' for row, v in wild.items()], 5)}"
            )
    return [_wild_warning(source, "the rest of their column", lines)] if lines else []


def spike_warnings(source: str, columns: Sequence[Column], series: Sequences, index: pd.Index) -> list[str]:
    """In a series with a trend, a cell may be wild beside its neighbours and still lie within the column's range."""
    x, opens, rows = series.steps.numpy(), series.starts.numpy(), pd.Series(index, series.asked.numpy())
    if len(x) < 3:
        return []
    bend = np.where((opens[1:-1] | opens[2:])[:, None], np.nan, x[1:-1] - (x[:-2] + x[2:]) / 2)
    spikes = []
    for j, (low, high) in fences([bend]).items():
        size = np.pad(np.nan_to_num(np.abs(bend[:, j])), 1)
        # A spike bends its neighbours half as much, and a lasting jump bends two steps alike.
        is_spike = ((bend[:, j] < low) | (bend[:, j] > high)) & (np.maximum(size[:-2], size[2:]) < 0.75 * size[1:-1])
        steps = np.flatnonzero(is_spike) + 1 if columns[j].bulk is None else ()
        spikes += [f"{columns[j].name!r} in row {rows[t]} ({columns[j].spell(x[t, j])})" for t in steps]
    return [_wild_warning(source, "the steps around them", spikes)] if spikes else []


def _wild_warning(source: str, beyond: str, places: list[str]) -> str:
    return (
        f"{source} has wild cells, outliers far beyond {beyond}: {listed(places, 5, '; ')}. One such cell can decide "
        "a fit or its score; if it is a mistake or a code for missing, correct it or make it missing."
    )


def matrix_warnings(source: str, rows: Tensor) -> list[str]:
    """Warn of a table that looks like a correlation or covariance matrix, whole or as one triangle."""
    size, matrix = len(rows), rows.numpy()
    if size < 3 or matrix.shape != (size, size) or not (matrix.diagonal() > 0).all():
        return []
    both = np.where(np.isnan(matrix), matrix.T, matrix) / np.sqrt(np.outer(matrix.diagonal(), matrix.diagonal()))
    if not (np.allclose(both, both.T, rtol=0, atol=0.011) and (np.abs(both) < 1.011).all()):
        return []
    return [
        f"{source} looks like a correlation or covariance matrix, and its {size} lines are fitted as if they were "
        f"{size} observations, which does not analyse those correlations. Give the rows that it was computed from."
    ]


def stray_time_warnings(source: str, line: Timeline, index: pd.Index) -> list[str]:
    """Warn of a time that lies far from the others, where the gap is still short enough to fit."""
    rows = np.bincount(line.series)
    for number in np.flatnonzero((rows >= 10) & (line.lengths > 2 * rows - 2))[:100]:
        steps = pd.Series(line.step, index)[line.series == number].sort_values()
        for end, gap in zip((0, -1), np.diff(steps)[[0, -1]], strict=True):
            if gap > line.lengths[number] / 2:
                return [
                    f"{source}, row {steps.index[end]} lies {gap:,} steps from all other times of its series; look "
                    "for a mistyped time."
                ]
    return []


def id_notes(schema: Schema, rows: Tensor) -> list[str]:
    notes = []
    for column, top in zip(schema.inputs.columns, rows[:1000].T, strict=False):
        counts_up = len(top) > 10 and bool((top.diff() == 1).all())
        meant = column.name in schema.keys or len(schema.inputs.columns) == 1
        if column.kind == "real" and not meant and (counts_up or column.name.lower() == "id"):
            notes.append(f"{column.name!r} is fitted, but looks like an id or a time; see data.id and data.time.")
    return notes


def ordinal_hints(schema: Schema, rows: Tensor) -> list[str]:
    """Name the columns that are fitted as numbers, and hold three to nine neighbouring whole ones."""
    names = []
    for column, cells in zip(schema.columns[:1000], rows[:2000].T, strict=False):
        values = cells[~cells.isnan()].unique()
        if column.kind == "real" and 3 <= len(values) <= min(9, len(cells) / 5) and (values.diff() == 1).all():
            names.append(column.name)
    return [f"These look like ordered answers, which data.ordinal would model as such: {listed(names)}."] * bool(names)
