"""What a table shows before any fit: wild cells, spikes in a series, and correlations given in place of rows."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lvm_lightning.data.schema import Column, Schema, with_bulk
from lvm_lightning.data.series.timeline import Timeline
from lvm_lightning.data.splits.parts import Part
from lvm_lightning.data.statistics.wild_cells import Fences, fences_of_rows, in_series
from lvm_lightning.data.text import Quoting, listed
from lvm_lightning.errors import InputError

_AS_MISSING = "They are taken for missing, and no output changes them; wild_cells=keep fits them as they are."


def cells_of(parts: Collection[Part]) -> list[np.ndarray]:
    """Return the cells that are in memory, and for a stream also the extremes of each block."""
    extremes = [part.stream.extremes for part in parts if part.stream is not None]
    return [*(part.rows.numpy() for part in parts), *(np.concatenate([own.cells for own in each]) for each in extremes)]


def fences_in(schema: Schema, parts: Collection[Part], ends: np.ndarray | None = None) -> Fences:
    """Return the limits of each column that has wild cells. Categories, pixels and a known noise have none."""
    pixels = len(schema.input_columns) if schema.picture else 0
    return {
        j: limits
        for j, limits in fences_of_rows(cells_of(parts), ends).items()
        if j >= pixels and not schema.columns[j].categories and schema.columns[j].name != schema.noise_std
    }


def wild_cell_warnings(source: str, schema: Schema, parts: Collection[Part]) -> list[str]:
    wild: dict[Column, dict[Hashable, float]] = {}
    for j, column in enumerate(schema.columns):
        if column.bulk is None or column.categories:
            continue
        for part in parts:
            found = [(part.rows[:, j].double().numpy(), part.row_numbers)]
            found += [(own.cells[:, j], own.rows[:, j]) for own in part.stream.extremes] if part.stream else []
            for cells, rows in found:
                if (beyond := (cells < column.bulk.low) | (cells > column.bulk.high)).any():
                    wild.setdefault(column, {}).update(zip(rows[beyond], cells[beyond], strict=True))
    if schema.masks_wild_cells:
        items = [c for c in schema.columns if c.bulk and c.categories]
        ranges = listed([f"{c.name!r} outside {c.categories[0]} to {c.categories[-1]}" for c in items], 5, "; ")
        warnings = _wild_warnings(source, "the rest of their column", wild, _AS_MISSING)
        if items:
            warnings.append(f"{source} has wild cells, numbers far from the other answers: {ranges}. {_AS_MISSING}")
        return warnings
    advice = "One such cell can decide a fit or its score; if it is a mistake or a code, correct it or make it missing."
    return _wild_warnings(source, "the rest of their column", wild, advice)


def screened_series(source: str, schema: Schema, whole: Part, line: Timeline, masks: bool) -> tuple[Part, list[str]]:
    """Return the rows of series with gaps in place of their wild cells, and the warnings that name those."""
    if not masks:
        return whole, []
    rows, warnings = without_wild_steps(whole.rows, line), []
    wild = _by_column(schema.columns, whole.rows, rows.isnan() & ~whole.rows.isnan(), whole.row_numbers)
    if line.inputs is not None:  # an input can have no gap, so its step is left out
        inputs = Schema((0,), line.timing.inputs)
        inputs = replace(inputs, columns=with_bulk(inputs.columns, fences_in(inputs, [Part(line.inputs)]), line.inputs))
        if (is_wild := inputs.is_wild(line.inputs)).any():
            rows = rows.masked_fill(is_wild.any(1, keepdim=True), torch.nan)
            of_inputs = _by_column(inputs.columns, line.inputs, is_wild, whole.row_numbers)
            outcome = "Their steps are fitted as missing; wild_cells=keep fits them as they are."
            warnings = _wild_warnings(source, "the rest of their input", of_inputs, outcome)
    return replace(whole, rows=rows), _wild_warnings(source, "the steps around them", wild, _AS_MISSING) + warnings


def without_wild_steps(rows: Tensor, line: Timeline) -> Tensor:
    """Return the rows of series with gaps in place of their wild cells."""
    series = line.sequences(rows)
    inputs = None if series.inputs is None else series.inputs.numpy()
    is_wild = torch.from_numpy(in_series(series.steps.numpy(), series.starts.numpy(), inputs))
    return rows.masked_fill(is_wild[series.asked], torch.nan) if is_wild.any() else rows


def as_fitted(schema: Schema, rows: Tensor, line: Timeline | None = None) -> Tensor:
    """Return new rows with gaps in place of their wild cells, if the fit took them so."""
    if line is None:
        return schema.without_wild_cells(rows)
    return without_wild_steps(rows, line) if schema.masks_wild_cells else rows


def _by_column(
    columns: Sequence[Column], rows: Tensor, is_wild: Tensor, numbers: pd.Index
) -> dict[Column, dict[Hashable, float]]:
    wild: dict[Column, dict[Hashable, float]] = {}
    for row, j in is_wild.nonzero().tolist():
        wild.setdefault(columns[j], {})[numbers[row]] = rows[row, j].item()
    return wild


def _wild_warnings(source: str, beyond: str, wild: dict[Column, dict[Hashable, float]], outcome: str) -> list[str]:
    def saying(places: list[str]) -> str:
        return f"{source} has wild cells, outliers far beyond {beyond}: {listed(places, 5, '; ')}. {outcome}"

    quoted = [
        f"{column.name!r} in {listed([f'row {row} ({column.spell(value)})' for row, value in cells.items()], 5)}"
        for column, cells in wild.items()
    ]
    counted = [f"{len(cells):,} in {column.name!r}" for column, cells in wild.items()]
    return [Quoting.of(saying(quoted), saying(counted))] if wild else []


def refuse_correlations(source: str, schema: Schema, rows: Tensor) -> None:
    """Refuse a table that is a correlation or covariance matrix, whole or as one triangle."""
    size, matrix = len(rows), rows.numpy()
    if size < 3 or all(column.support for column in schema.columns):  # the user has said what the columns are
        return
    if matrix.shape == (size, size - 1) and schema.constants:  # a triangle's shortest column has only one value
        (name, value), *_ = schema.constants.items()
        is_last = schema.names.index(name) > schema.names.index(schema.columns[0].name)
        column = np.where(np.arange(size) == is_last * (size - 1), value if isinstance(value, float) else 0, np.nan)
        matrix = np.insert(matrix, is_last * (size - 1), column, axis=1)
    side, spare = min(matrix.shape), abs(size - matrix.shape[1])  # a paper adds the means and standard deviations
    starts = range(spare + 1) if (spare <= 3 and side > 3) or not spare else ()
    tall = matrix if size >= matrix.shape[1] else matrix.T
    if any(_is_symmetric(tall[start : start + side]) for start in starts):
        raise InputError(
            f"{source} looks like a correlation or covariance matrix, and a model needs the rows that it was computed "
            f"from; give those. If its {size} lines are observations, give all columns the type real."
        )


def _is_symmetric(square: np.ndarray) -> bool:
    """Say whether it could be a covariance matrix, to the two digits that papers print."""
    if not (square.diagonal() > 0).all():
        return False
    both = np.where(np.isnan(square), square.T, square) / np.sqrt(np.outer(square.diagonal(), square.diagonal()))
    return bool(np.allclose(both, both.T, 0, 0.011) and (np.abs(both) < 1.011).all() and np.triu(both, 1).any())


def stray_time_warnings(source: str, line: Timeline, index: pd.Index) -> list[str]:
    """Warn of a time that lies far from the others, where the gap is still short enough to fit."""
    rows = np.bincount(line.series)
    for number in np.flatnonzero((rows >= 10) & (line.lengths > 2 * rows - 2))[:100]:
        steps = pd.Series(line.step, index)[line.series == number].sort_values()
        for end, gap in zip((0, -1), np.diff(steps)[[0, -1]], strict=True):
            if gap > line.lengths[number] / 2:
                rest = f"lies {gap:,} steps from all other times of its series; look for a mistyped time."
                return [Quoting.of(f"{source}, row {steps.index[end]} {rest}", f"A row of {source} {rest}")]
    return []


def ordinal_hints(schema: Schema) -> list[str]:
    """Name the columns that are fitted as numbers, and hold three to nine neighbouring whole ones."""
    levels = {column.name: column.support.levels for column in schema.columns if column.support}
    names = [name for name, own in levels.items() if 3 <= len(own) <= 9 and (np.diff(own) == 1).all()]
    if not names:
        return []
    return [f"These look like ordered answers, which data.ordinal would model as such: {listed(names)}."]
