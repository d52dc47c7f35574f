"""Encoded rows become the `Splits` that a model is fitted on."""

from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd
from pydantic import InstanceOf
from torch import Tensor

from lvm_lightning._options import checked
from lvm_lightning.data.columns.conditions import as_numbers, encode_conditions
from lvm_lightning.data.columns.new_rows import key_columns
from lvm_lightning.data.files.table import Table
from lvm_lightning.data.parsing.cells import clean_text
from lvm_lightning.data.schema import Needs, Schema, Timing
from lvm_lightning.data.series.timeline import Timeline, lay_out
from lvm_lightning.data.splits import screening
from lvm_lightning.data.splits.division import Division, Holdout, series_stops, split_series
from lvm_lightning.data.splits.measuring import measured
from lvm_lightning.data.splits.new_levels import with_trained_inputs
from lvm_lightning.data.splits.parts import NO_LABEL, Part, Splits, empty_rows
from lvm_lightning.data.splits.units import UnitColumns, units_of


class SetAside(str):
    """A note that rows were left out of the fit. An estimator that predicts passes it on as a warning."""


WildCells = Literal["missing", "keep"]


@checked
def with_wild_cells(needs: InstanceOf[Needs], wild_cells: WildCells | None) -> Needs:
    return needs if wild_cells is None else replace(needs, wild_cells=wild_cells)


def units_in(frame: pd.DataFrame, columns: UnitColumns, needs: Needs, holdout: Holdout) -> np.ndarray | None:
    """Number the units of a table in memory. Copies are sought only for a split, as models find those themselves."""
    if needs.time or not needs.infers:
        return None
    return units_of(lambda: [frame], frame, columns, with_copies=holdout.takes_rows(needs))


def part_of(table: Table, rows: Tensor, schema: Schema, label: str | None) -> Part:
    names = [table.find(column.name, "the model, as its condition,") for column in schema.conditions]
    conditions = encode_conditions(table, schema.conditions, names) if names else None
    labels = None
    if label is not None and (label := table.named_like(label)) is not None:
        labels = clean_text(table.frame[label], schema.reading["missing"]).to_numpy(object, na_value=NO_LABEL)
    factors = None
    if known := schema.reading.get("factors"):
        cells = (table.frame[table.find(name, "data.factors")] for name in known)
        factors = pd.concat([as_numbers(clean_text(own, schema.reading["missing"])) for own in cells], axis=1)
    return Part(rows, labels, key_columns(table, schema.keys), conditions=conditions, factors=factors)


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
        return _split_in_time(source, schema, whole, needs, holdout, line)
    if needs.infers and not needs.target:
        screening.refuse_correlations(source, schema, whole.rows)
    # Empty rows go after the division, so that it does not depend on the columns that a model takes.
    division, notes = Division(len(whole), needs, holdout, whole.units, whole.conditions), list[str]()
    parts = {name: without_empty_rows(part, schema, name, notes) for name, part in division.parts_of(whole).items()}
    if needs.counts:  # counts have long tails by nature, and their likelihood needs no scale
        parts = {name: part for name, part in parts.items() if len(part)}
        return Splits(source, replace(schema, inferred=needs.infers), parts, notes + division.notes)
    return measured(source, schema, parts, needs, notes + division.notes)


def _split_in_time(source: str, schema: Schema, whole: Part, needs: Needs, holdout: Holdout, line: Timeline) -> Splits:
    whole, warnings = screening.screened_series(source, schema, whole, line, needs.wild_cells == "missing")
    has_value = ~whole.rows.isnan().all(1).numpy()
    is_early = line.step < series_stops(line, holdout)["train"][line.series]
    schema, line, of_inputs = with_trained_inputs(schema, line, has_value & is_early, has_value & ~is_early)
    timing, parts, notes = split_series(line, whole, holdout)
    splits = measured(source, replace(schema, timing=timing), parts, needs, notes)
    splits.warnings.extend(warnings + of_inputs + screening.stray_time_warnings(source, line, whole.row_numbers))
    return with_stopping_share(splits, needs, holdout)


def with_stopping_share(splits: Splits, needs: Needs, holdout: Holdout) -> Splits:
    """The series' ends would not do for that, as a forecast starts there."""
    if holdout.val_fraction is not None or not needs.val_fraction:
        return splits
    note = "Pieces of the training series are held out to decide when to stop; val_fraction=0 fits them too."
    return replace(splits, notes=[*splits.notes, note], stopping_share=needs.val_fraction)
