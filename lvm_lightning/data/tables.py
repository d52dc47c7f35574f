"""`data=table`: from a user's file, or a table in memory, to the parts that a model is fitted on."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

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
from lvm_lightning.data.columns.unused import UNUSED_CONDITION, unused_roles, unused_types
from lvm_lightning.data.files.blocks import BlockFile
from lvm_lightning.data.files.options import Names, ReadOptions, read_options, unused_reading
from lvm_lightning.data.files.read import read_cells
from lvm_lightning.data.files.table import ColumnType, Table
from lvm_lightning.data.parsing.cells import typed
from lvm_lightning.data.schema import Needs, Schema, with_bulk
from lvm_lightning.data.series.timeline import Timeline, lay_out
from lvm_lightning.data.splits.division import Division, Holdout, split_series
from lvm_lightning.data.splits.parts import Part, Splits
from lvm_lightning.data.splits.prepare import measured, part_of, split_rows, without_empty_rows
from lvm_lightning.data.splits.screening import cells_of, id_notes, ordinal_hints, wild_cell_warnings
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
    stream: Streaming = "auto",
    transpose: bool = False,
    row_table: str | None = None,
    **reading: Any,
) -> Splits:
    if test_path and test_fraction:
        raise InputError("data.test_path and data.test_fraction both give test rows; set one of them.")
    if needs.target and target is None:
        raise InputError("This model predicts one column from the others; name it with data.target=<column>.")
    options = read_options(**reading)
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
        others |= {role: given[role] for role in ("target", "noise_std", "time", "group")}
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

    notes, label = cells.notes + id_notes(schema, rows), assignment.roles.get("label")
    notes += ordinal_hints(schema, rows) if needs.ordinal else []
    unused = unused_roles(assignment.roles, needs) + unused_types(cells, assignment.types, schema, needs)
    unused += unused_reading(source, options) + [UNUSED_CONDITION] * bool(condition and not needs.conditions)
    if file is None:
        line = None if schema.timing is None else lay_out(cells, schema.timing, time_step)
        whole = part_of(cells, rows, schema, label)
        cells.frame = pd.DataFrame()  # so that a large table is never held three times
        pa.default_memory_pool().release_unused()
        splits = split_rows(path, schema, whole, needs, holdout, line)
        splits.notes[:0] = notes
    else:
        division = Division(file.size, needs, holdout)
        parts = streamed_parts(file, schema, replace(options, decimal=cells.decimal), division, label, notes)
        splits = measured(path, schema, parts, notes + division.notes + [STREAMED])
    if time_step is not None and not (needs.time and time):
        unused.append("data.time_step is not used: it applies only to kalman, beside data.time.")
    if split_seed and (needs.time or len(splits.parts) == 1):
        unused.append("data.split_seed is not used: it applies only where rows are held out at random.")
    splits.warnings[:0] = unused
    if test_path:
        file = file_to_stream(Path(test_path).expanduser(), "auto" if stream else False, needs, options)
        splits.parts["test"] = _test_part(test_path, file, splits, options, label)
        screened = with_bulk(splits.schema.columns, cells_of(splits.parts.values()), splits.train.rows)
        splits.warnings.extend(wild_cell_warnings(test_path, screened, [splits.parts["test"]]))
    return splits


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
    keys = tuple(name for role, name in assignment.roles.items() if role == "id")
    reading = {"missing": options.missing, "transpose": transpose}
    about = Schema((0,), keys=keys, reading=reading, conditions=assignment.described_conditions(cells))
    described = part_of(cells, torch.empty(matrix.shape[0], 0), about, assignment.roles.get("label"))
    splits = sparse.split_matrix(str(path), matrix, described, needs, holdout)
    splits.warnings.extend(unused_reading(Path(row_table or path), options))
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


def _test_part(path: str, file: BlockFile | None, splits: Splits, options: ReadOptions, label: str | None) -> Part:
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
            part = split_series(lay_out(values, schema.timing), part, Holdout())[1]["train"]
            notes.append(f"{path} is scored as new series; data.test_fraction continues the training ones.")
    if not len(part):
        raise InputError(f"{path} has no row that can be scored; leave data.test_path out.")
    return part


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
    named = {table.find(name, "column_types"): kind for name, kind in given.items()}
    table = replace(table, orders={name: order for name, order in named.items() if isinstance(order, list)})
    types: dict[str, Any] = named | dict.fromkeys(table.orders, "ordinal")
    keys = () if line is None else tuple(name for name in (line.timing.group, line.timing.time) if name is not None)
    schema, rows = choose_columns(table, [name for name in table.frame if name not in keys], types, (), needs)
    schema = replace(schema, keys=keys)
    if targets is not None:
        schema, rows = with_targets(schema, rows, Table(targets, "y"), needs, noise_column(targets))
    whole = Part(rows, keys=pd.DataFrame(index=table.frame.index), conditions=conditions)
    splits = split_rows(table.source, schema, whole, needs, Holdout(val_fraction), line)
    splits.warnings.extend(unused_types(table, types, schema, needs))
    return splits
