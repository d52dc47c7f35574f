"""`data=table`: from a user's file, or a table in memory, to the parts that a model is fitted on."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from pydantic import Field, PositiveFloat, StrictBool
from torch import Tensor

from lvm_lightning._options import Fraction, Seed, checked
from lvm_lightning.data import sparse
from lvm_lightning.data.columns.choice import choose_columns
from lvm_lightning.data.columns.new_rows import as_in_training, rows_for
from lvm_lightning.data.columns.roles import Assignment, Roles
from lvm_lightning.data.columns.targets import noise_column, with_targets
from lvm_lightning.data.columns.unusable import UNUSABLE_CONDITION, refuse, unusable_roles, unusable_types
from lvm_lightning.data.files.blocks import BlockFile
from lvm_lightning.data.files.options import Names, ReadOptions, read_options, unusable_reading
from lvm_lightning.data.files.read import read_cells
from lvm_lightning.data.files.table import ColumnType, Table
from lvm_lightning.data.parsing.cells import typed
from lvm_lightning.data.schema import Needs, Schema, with_bulk
from lvm_lightning.data.series.timeline import Timeline, lay_out
from lvm_lightning.data.splits.division import Division, Holdout, split_series
from lvm_lightning.data.splits.measuring import measured, without_wild_cells
from lvm_lightning.data.splits.new_levels import with_levels_in
from lvm_lightning.data.splits.parts import Part, Splits
from lvm_lightning.data.splits.prepare import (
    WildCells,
    part_of,
    split_rows,
    units_in,
    with_wild_cells,
    without_empty_rows,
)
from lvm_lightning.data.splits.screening import fences_in, ordinal_hints, screened_series, wild_cell_warnings
from lvm_lightning.data.splits.units import UnitColumns, units_of
from lvm_lightning.data.streams import STREAMED, Streaming, file_to_stream, streamed_parts, telling_rows
from lvm_lightning.errors import InputError


@checked
def table(
    needs: Needs,
    *,
    path: str,
    test_path: str | None = None,
    columns: Names | None = None,
    drop: Names | None = None,
    id: str | None = None,
    label: str | None = None,
    target: str | Annotated[list[str], Field(min_length=1)] | None = None,
    noise_std: str | None = None,
    condition: Names | None = None,
    time: str | None = None,
    group: str | None = None,
    time_step: PositiveFloat | None = None,
    real: Names | None = None,
    categorical: Names | None = None,
    count: Names | None = None,
    date: Names | None = None,
    positive: Names | None = None,
    ordinal: StrictBool | dict[str, list[Any] | None] | Names | None = None,
    val_fraction: Fraction | None = None,
    test_fraction: Fraction | None = None,
    split_seed: Seed = 0,
    wild_cells: WildCells | None = None,
    stream: Streaming = "auto",
    transpose: bool = False,
    row_table: str | None = None,
    **reading: Any,
) -> Splits:
    if test_path and test_fraction:
        raise InputError("data.test_path and data.test_fraction both give test rows; set one of them.")
    if needs.target and target is None:
        raise InputError("This model predicts one column from the others; name it with data.target=<column>.")
    options, needs = read_options(**reading), with_wild_cells(needs, wild_cells)
    first_target, *more_targets = target if isinstance(target, list) else [target]
    given = {"id": id, "label": label, "target": first_target, "noise_std": noise_std, "time": time, "group": group}
    types: dict[ColumnType, Any] = {"real": real, "categorical": categorical, "count": count, "date": date}
    single = {role: name for role, name in given.items() if name is not None}
    types["positive"] = positive
    types["ordinal"] = None if isinstance(ordinal, bool) else ordinal and list(ordinal)
    orders = {name: order for name, order in ordinal.items() if order} if isinstance(ordinal, dict) else {}
    asked = Roles(single, types, columns, drop or [], condition or [], orders, more_targets, ordinal is True)  # type: ignore[arg-type]
    holdout = Holdout(val_fraction, test_fraction, split_seed)

    if sparse.is_sparse_file(source := Path(path).expanduser()):
        others = {
            "test_path": test_path,
            "columns": columns,
            "drop": drop,
            "time_step": time_step,
            "stream": stream is True,
        }
        others |= {role: given[role] for role in ("target", "noise_std", "time")}
        for name in (name for name, value in others.items() if value):
            raise InputError(f"data.{name} does not apply to a sparse matrix; leave it out.")
        return _count_matrix(source, transpose, row_table, asked, options, needs, holdout)
    if transpose or row_table:
        raise InputError(
            "data.transpose and data.row_table apply only to a sparse matrix, in .npz or .mtx; leave them out."
        )
    if condition and needs.conditions:
        if stream is True:
            raise InputError("data.stream=true cannot serve data.condition; leave one of them out.")
        stream = False
    file = file_to_stream(source, stream, needs, options)
    as_text = [*asked.single.values(), *asked.more_targets, *asked.drop, *(categorical or ())]
    cells = read_cells(source, options, keep_as_text=as_text) if file is None else telling_rows(file, asked, options)
    assignment = Assignment(cells, asked, needs)
    cells = typed(cells, assignment.to_parse(), options)
    schema, rows = assignment.encode(cells, options)

    notes, label = list(cells.notes), assignment.roles.get("label")
    problems = unusable_roles(assignment.roles, needs) + unusable_types(cells, assignment.types, schema, needs)
    problems += unusable_reading(source, options) + [UNUSABLE_CONDITION] * bool(condition and not needs.conditions)
    if time_step is not None and not (needs.time and time):
        problems.append("data.time_step applies only to kalman, beside data.time; leave it out.")
    if split_seed and (needs.time or not holdout.takes_rows(needs)):
        problems.append("data.split_seed applies only where rows are held out at random; leave it out.")
    refuse(problems, needs)
    if file is None:
        line = None if schema.timing is None else lay_out(cells, schema.timing, time_step)
        units = units_in(cells.frame, _unit_columns(assignment), needs, holdout)
        whole = replace(part_of(cells, rows, schema, label), units=units)
        cells.frame = pd.DataFrame()  # so that a large table is never held three times
        pa.default_memory_pool().release_unused()
        splits = split_rows(path, schema, whole, needs, holdout, line)
        splits.notes[:0] = notes
    else:
        division = Division(file.size, needs, holdout, _streamed_units(file, cells, assignment, holdout))
        parts = streamed_parts(file, schema, replace(options, decimal=cells.decimal), division, label, notes)
        splits = measured(path, schema, parts, needs, notes + division.notes + [STREAMED])
        if (keys := splits.train.keys) is not None:  # those of its sample say whether a row can be left out alone
            splits.parts["train"] = replace(
                splits.train, units=units_in(keys, _unit_columns(assignment), needs, Holdout(0))
            )
    splits.notes.extend(ordinal_hints(splits.schema) if needs.ordinal else [])
    if test_path:
        splits = with_levels_in(Path(test_path).expanduser(), splits, options)
        file = file_to_stream(Path(test_path).expanduser(), "auto" if stream else False, needs, options)
        splits.parts["test"] = _test_part(test_path, file, splits, options, label, needs)
        _warn_of_shared_units(test_path, splits, [] if needs.time else assignment.units)
    return splits


def _unit_columns(assignment: Assignment) -> UnitColumns:
    return UnitColumns(assignment.units, [*assignment.types, *assignment.conditions, *assignment.targets])


def _streamed_units(file: BlockFile, sample: Table, assignment: Assignment, holdout: Holdout) -> np.ndarray | None:
    if not (assignment.needs.infers and holdout.takes_rows(assignment.needs)):
        return None
    return units_of(lambda: (block.frame for block in file.blocks()), sample.frame, _unit_columns(assignment), True)


def _warn_of_shared_units(path: str, splits: Splits, names: list[str]) -> None:
    train, test = splits.train.keys, splits.parts["test"].keys
    assert train is not None and test is not None
    for name in (name for name in names if name in test and train[name].dropna().duplicated().any()):
        if count := int(test[name].dropna().astype("str").isin(train[name].astype("str")).sum()):
            splits.warnings.append(
                f"{count:,} rows of {path} have a {name!r} that training rows have too, so the test scores are not "
                "those of new units."
            )


def _count_matrix(
    path: Path,
    transpose: bool,
    row_table: str | None,
    asked: Roles,
    options: ReadOptions,
    needs: Needs,
    holdout: Holdout,
) -> Splits:
    if not needs.counts:
        raise InputError(
            f"{path} is a sparse matrix, which needs model=vae with model.likelihood=negative_binomial or poisson."
        )
    matrix = sparse.read_matrix(path, transpose)
    if row_table is None and (asked.single or asked.conditions or any(asked.types.values())):
        raise InputError(
            f"{path} has no named columns; give ids, labels and conditions in a table, as data.row_table=<file>."
        )
    cells = describing_rows(row_table, path, matrix.shape[0], options, [*asked.single.values()])
    assignment = Assignment(cells, replace(asked, columns=[]), needs)
    cells = typed(cells, assignment.to_parse(), options)
    keys = tuple(name for role, name in assignment.roles.items() if role in ("id", "group"))
    reading = {"missing": options.missing, "transpose": transpose}
    about = Schema((0,), keys=keys, reading=reading, conditions=assignment.described_conditions(cells, matrix))
    described = part_of(cells, torch.empty(matrix.shape[0], 0), about, assignment.roles.get("label"))
    refuse(unusable_reading(Path(row_table or path), options), needs)
    units = units_of(lambda: [cells.frame], cells.frame, _unit_columns(assignment), False) if needs.infers else None
    splits = sparse.split_matrix(str(path), matrix, replace(described, units=units), needs, holdout)
    return replace(splits, schema=replace(splits.schema, keys=keys, reading=reading, conditions=about.conditions))


def describing_rows(row_table: str | None, matrix: Path, rows: int, options: ReadOptions, as_text: list[str]) -> Table:
    """Read the table that has a line for each row of a matrix, or return one without columns."""
    if row_table is None:
        return Table(pd.DataFrame(index=range(1, rows + 1)), str(matrix))
    cells = read_cells(Path(row_table).expanduser(), options, keep_as_text=as_text)
    if len(cells.frame) != rows:
        raise InputError(
            f"{row_table} has {len(cells.frame):,} rows, and {matrix} has {rows:,}. Give a line for each, in the same "
            "order; if the matrix has them as columns, set data.transpose=true."
        )
    return cells


def _test_part(
    path: str, file: BlockFile | None, splits: Splits, options: ReadOptions, label: str | None, needs: Needs
) -> Part:
    schema, notes, options = splits.schema, splits.notes, as_in_training(splits.schema, options)
    if file is not None:
        undivided = Division(file.size, Needs(), Holdout())
        part = streamed_parts(file, schema, options, undivided, label, notes, path)["train"]
    else:
        values, rows = rows_for(schema, read_cells(Path(path).expanduser(), options), options)
        notes.extend(f"{path}: {note}" for note in values.notes)
        part = part_of(values, rows, schema, label)
        if schema.timing is None:
            part = without_empty_rows(part, schema, path, notes)
        else:
            line = lay_out(values, schema.timing)
            part, warnings = screened_series(path, schema, part, line, schema.masks_wild_cells)
            part = split_series(line, part, Holdout())[1]["train"]
            splits.warnings.extend(warnings)
            notes.append(f"{path} is scored as new series; data.test_fraction continues the training ones.")
    if not len(part):
        raise InputError(f"{path} has no row that can be scored; leave data.test_path out.")
    if needs.time or needs.counts or needs.wild_cells == "keep":
        return part
    fences = fences_in(schema, [*splits.parts.values(), part])
    screened = replace(schema, columns=with_bulk(schema.columns, fences, splits.train.rows))
    splits.warnings.extend(warnings := wild_cell_warnings(path, screened, [part]))
    return without_wild_cells(part, screened) if warnings else part


def table_in_memory(
    table: Table,
    needs: Needs,
    given_types: Mapping[str, ColumnType | list[Any]] | ColumnType,
    val_fraction: float | None = None,
    targets: pd.DataFrame | None = None,
    line: Timeline | None = None,
    conditions: Tensor | None = None,
) -> Splits:
    """`targets` has a column for each, and may have their known noise after them, as `noise_std`."""
    given = dict.fromkeys(table.frame, given_types) if isinstance(given_types, str) else given_types
    of_targets: dict[str, Any] = {
        n: kind for n, kind in given.items() if targets is not None and n in targets and n not in table.frame
    }
    named = {table.find(name, "column_types"): kind for name, kind in given.items() if name not in of_targets}
    table = replace(table, orders={name: order for name, order in named.items() if isinstance(order, list)})
    types: dict[str, Any] = named | dict.fromkeys(table.orders, "ordinal")
    keys = () if line is None else tuple(name for name in (line.timing.group, line.timing.time) if name is not None)
    schema, rows = choose_columns(table, [name for name in table.frame if name not in keys], types, (), needs)
    schema = replace(schema, keys=keys)
    if targets is not None:
        schema, rows = with_targets(schema, rows, Table(targets, "y"), needs, noise_column(targets), of_targets)
    if isinstance(given_types, str):  # one type for all is not about those that the model leaves out
        types = {name: kind for name, kind in types.items() if name not in schema.skipped}
    refuse(unusable_types(table, types | of_targets, schema, needs), needs)
    units = units_in(table.frame, UnitColumns(modelled=types), needs, holdout := Holdout(val_fraction))
    whole = Part(rows, keys=pd.DataFrame(index=table.frame.index), conditions=conditions, units=units)
    return split_rows(table.source, schema, whole, needs, holdout, line)
