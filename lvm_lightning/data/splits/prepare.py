"""Encoded rows become the `Splits` that a model is fitted on."""

from dataclasses import replace

import numpy as np
import pandas as pd
from torch import Tensor

from lvm_lightning.data.columns.conditions import encode_conditions
from lvm_lightning.data.columns.new_rows import key_columns
from lvm_lightning.data.columns.targets import of_pictures
from lvm_lightning.data.files.table import Table
from lvm_lightning.data.parsing.cells import clean_text
from lvm_lightning.data.schema import Column, Needs, Schema, Timing, with_bulk
from lvm_lightning.data.series.timeline import Timeline, lay_out
from lvm_lightning.data.splits import screening
from lvm_lightning.data.splits.division import Division, Holdout, split_series
from lvm_lightning.data.splits.parts import Part, Splits
from lvm_lightning.errors import InputError
from lvm_lightning.functional.scaling import center_and_scale, column_sample, pooled_center_and_scale


class SetAside(str):
    """A note that rows were left out of the fit. An estimator that predicts passes it on as a warning."""


def part_of(table: Table, rows: Tensor, schema: Schema, label: str | None) -> Part:
    names = [table.find(column.name, "the model, as its condition,") for column in schema.conditions]
    conditions = encode_conditions(table, schema.conditions, names) if names else None
    labels = None
    if label is not None and (label := table.named_like(label)) is not None:
        labels = clean_text(table.frame[label], schema.reading["missing"]).to_numpy(object, na_value="(missing)")
    return Part(rows, labels, key_columns(table, schema.keys), conditions=conditions)


def empty_rows(rows: Tensor, schema: Schema) -> np.ndarray:
    """Return the positions of rows without a value, or without a target. They say nothing, and would score 0."""
    suspects = rows[:, -1].isnan().nonzero()[:, 0]
    return suspects[rows[suspects][:, -len(schema.targets) :].isnan().all(1)].numpy()


def set_aside_note(schema: Schema, count: int, part: str, first: int) -> SetAside:
    what = "a target" if schema.target else "any value"
    return SetAside(f"Rows without {what} are set aside: {count:,} of {part}, the first at row {first}.")


def without_empty_rows(part: Part, schema: Schema, name: str, notes: list[str]) -> Part:
    empty = empty_rows(part.rows, schema)
    if len(empty) and part.keys is not None:
        notes.append(set_aside_note(schema, len(empty), name, part.keys.index[empty[0]]))
    return part.take(np.delete(np.arange(len(part)), empty))


def split_rows(
    source: str, schema: Schema, whole: Part, needs: Needs, holdout: Holdout, line: Timeline | None = None
) -> Splits:
    """Divide all rows of a table into parts. `line` lays them out in time, for a model of series."""
    if needs.time:
        line = line or lay_out(Table(pd.DataFrame(index=range(len(whole)))), Timing())
        return _split_in_time(source, schema, whole, holdout, line)
    # Empty rows go after the division, so that it does not depend on the columns that a model takes.
    division, notes = Division(len(whole), needs, holdout), list[str]()
    parts = {name: without_empty_rows(part, schema, name, notes) for name, part in division.parts_of(whole).items()}
    if needs.counts:  # counts have long tails by nature, and their likelihood needs no scale
        return Splits(source, schema, {name: part for name, part in parts.items() if len(part)}, notes + division.notes)
    splits = measured(source, schema, parts, notes + division.notes)
    splits.warnings.extend(screening.matrix_warnings(source, whole.rows))
    return splits


def _split_in_time(source: str, schema: Schema, whole: Part, holdout: Holdout, line: Timeline) -> Splits:
    timing, parts, notes = split_series(line, whole, holdout)
    splits = measured(source, replace(schema, timing=timing), parts, notes)
    index = pd.RangeIndex(1, len(whole) + 1) if whole.keys is None else whole.keys.index
    splits.warnings.extend(screening.stray_time_warnings(source, line, index))
    if line.inputs is None:  # an input might explain a spike
        series = line.sequences(whole.rows)
        splits.warnings.extend(screening.spike_warnings(source, splits.schema.columns, series, index))
    else:
        inputs = with_bulk(timing.inputs, [line.inputs.numpy()], line.inputs)
        splits.warnings.extend(screening.wild_cell_warnings(source, inputs, [Part(line.inputs, keys=whole.keys)]))
    return splits


def measured(source: str, schema: Schema, parts: dict[str, Part], notes: list[str]) -> Splits:
    """Give the schema the training rows' centres and scales, and warn of wild cells in any part."""
    if not len(parts["train"]):
        raise InputError(f"{source}: no training row has a value; lower val_fraction or test_fraction.")
    parts = {name: part for name, part in parts.items() if len(part)}
    train = parts["train"]
    columns = with_bulk(_scaled_columns(schema, train), screening.cells_of(parts.values()), train.rows)
    if schema.picture:  # a pixel that is seldom lit is not wild
        columns = (
            of_pictures(schema.picture, columns[: (pixels := len(schema.input_columns))]).columns + columns[pixels:]
        )
    if schema.targets and schema.targets[0].kind in ("positive", "count"):  # these have long tails by nature
        count = schema.target_count
        columns = (*columns[:-count], *(replace(target, bulk=None) for target in columns[-count:]))
    warnings = screening.wild_cell_warnings(source, columns, parts.values())
    return Splits(source, replace(schema, columns=columns), parts, notes, warnings)


def _scaled_columns(schema: Schema, train: Part) -> tuple[Column, ...]:
    """Measure the columns on a sample, as their scales only condition the arithmetic. A flat one uses all rows."""
    center, scale = center_and_scale(column_sample(train.rows))
    if (flat := scale == 0).any():
        center[flat], scale[flat] = pooled_center_and_scale(block[:, flat] for block in train.blocks())
    for j in range(-len(schema.targets), 0):  # a constant target has no spread to take its unit from
        scale[j] = scale[j] or center[j].abs()
    moments = zip(schema.columns, center.tolist(), scale.tolist(), strict=True)
    return tuple(replace(column, center=c, scale=s or 1.0) for column, c, s in moments)
