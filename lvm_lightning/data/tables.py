"""`data=table`: from a user's file, or a table in memory, to the parts that a model is fitted on."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import pandas as pd
import pyarrow as pa
from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, StringConstraints

from lvm_lightning._options import Fraction, Seed, checked
from lvm_lightning.data.block_files import BlockFile
from lvm_lightning.data.columns import choose_columns, with_scaling
from lvm_lightning.data.reading import read_cells
from lvm_lightning.data.roles import Roles, id_notes, understand
from lvm_lightning.data.rows import as_in_training, observed, part_of, rows_for
from lvm_lightning.data.schema import Schema, Timing, with_bulk
from lvm_lightning.data.screening import cells_of, matrix_warnings, spike_warnings, wild_cell_warnings
from lvm_lightning.data.splits import Division, Needs, Part, Splits, divide
from lvm_lightning.data.streams import STREAMED, Streaming, file_to_stream, streamed_parts, telling_rows
from lvm_lightning.data.table import ColumnType, ReadOptions, Table
from lvm_lightning.data.targets import require_inputs, with_target
from lvm_lightning.data.timeline import Timeline, lay_out, split_series, stray_time_warnings
from lvm_lightning.data.unused import unused_reading, unused_types
from lvm_lightning.errors import InputError

# data.drop=age means data.drop=[age].
Names = Annotated[list[str], BeforeValidator(lambda names: names if isinstance(names, list | tuple) else [names])]
_MARKS = {"point": ".", "comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "space": " "}


@checked
def read_options(
    *,
    encoding: str | None = None,
    delimiter: Literal["comma", "semicolon", "tab", "\\t", "space"]
    | Annotated[str, StringConstraints(pattern=r"^[\t -~]$")]
    | None = None,
    decimal: Literal["point", "comma", ".", ","] | None = None,
    dayfirst: bool | None = None,
    first_year: Annotated[int, Field(ge=1, le=9900)] | None = None,
    header_row: NonNegativeInt | None = None,
    footer_rows: NonNegativeInt | None = None,
    sheet: str | None = None,
    missing: Names | None = None,
) -> ReadOptions:
    delimiter, mark = (_MARKS.get(name or "", name) for name in (delimiter, decimal))
    spellings = None if missing is None else tuple(missing)
    return ReadOptions(
        encoding or "utf-8-sig",
        delimiter,
        mark,
        dayfirst,
        header_row,
        footer_rows,
        sheet,
        spellings,
        first_year=first_year,
    )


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
    target: str | None = None,
    noise_std: str | None = None,
    time: str | None = None,
    group: str | None = None,
    time_step: PositiveFloat | None = None,
    real: Names | None = None,
    categorical: Names | None = None,
    count: Names | None = None,
    date: Names | None = None,
    val_fraction: Fraction | None = None,
    test_fraction: Fraction | None = None,
    split_seed: Seed = 0,
    stream: Streaming = "auto",
    **reading: Any,
) -> Splits:
    if test_path and test_fraction:
        raise InputError("data.test_path and data.test_fraction both give test rows; set one of them.")
    if needs.target and target is None:
        raise InputError("This model predicts one column from the others; name it with data.target=<column>.")
    options = read_options(**reading)
    given = {"id": id, "label": label, "target": target, "noise_std": noise_std, "time": time, "group": group}
    types: dict[ColumnType, Any] = {"real": real, "categorical": categorical, "count": count, "date": date}
    asked = Roles({role: name for role, name in given.items() if name is not None}, types, columns, drop or [])
    file = file_to_stream(Path(path).expanduser(), stream, needs, options)
    if file is None:
        as_text = [*asked.single.values(), *asked.drop, *(categorical or ())]
        cells = read_cells(Path(path).expanduser(), options, keep_as_text=as_text)
    else:
        cells = telling_rows(file, asked, options)
    roles = asked.found_in(cells)
    cells, schema, rows, unused = understand(cells, asked, needs, options)
    unused += unused_reading(Path(path), options)
    if time_step is not None and not (needs.time and time):
        unused.append("data.time_step is not used: it applies only to kalman, beside data.time.")
    notes, label = cells.notes + id_notes(schema, rows), roles.get("label")
    if file is None:
        line = None if schema.timing is None else lay_out(cells, schema.timing, time_step)
        whole = part_of(cells, rows, schema, label)
        cells.frame = pd.DataFrame()  # so that a large table is never held three times
        pa.default_memory_pool().release_unused()
        splits = split_rows(path, schema, whole, needs, val_fraction, test_fraction, split_seed, notes, line)
    else:
        division = Division(file.size, needs, val_fraction, test_fraction, split_seed)
        parts = streamed_parts(file, schema, replace(options, decimal=cells.decimal), division, label, notes)
        splits = _splits(path, schema, parts, notes + division.notes + [STREAMED])
    if split_seed and (needs.time or len(splits.parts) == 1):
        unused.append("data.split_seed is not used: it applies only where rows are held out at random.")
    splits.warnings[:0] = unused
    if test_path:
        file = file_to_stream(Path(test_path).expanduser(), "auto" if stream else False, needs, options)
        splits.parts["test"] = _test_part(test_path, file, splits, options, label)
        screened = with_bulk(splits.schema.columns, cells_of(splits.parts.values()), splits.train.rows)
        splits.warnings.extend(wild_cell_warnings(test_path, screened, [splits.parts["test"]]))
    return splits


def _test_part(path: str, file: BlockFile | None, splits: Splits, options: ReadOptions, label: str | None) -> Part:
    schema, notes, options = splits.schema, splits.notes, as_in_training(splits.schema, options)
    if file is not None:
        undivided = Division(file.size, Needs(), None, None, 0)
        part = streamed_parts(file, schema, options, undivided, label, notes, path)["train"]
    else:
        values, rows = rows_for(schema, read_cells(Path(path).expanduser(), options), options)
        notes.extend(f"{path}: {note}" for note in values.notes)
        part = part_of(values, rows, schema, label)
        if schema.timing is None:
            part = observed(part, schema, path, notes)
        else:
            part = split_series(lay_out(values, schema.timing), part, None, None, [])[1]["train"]
            notes.append(f"{path} is scored as new series; data.test_fraction continues the training ones.")
    if not len(part):
        raise InputError(f"{path} has no row that can be scored; leave data.test_path out.")
    return part


def table_in_memory(
    table: Table,
    needs: Needs,
    types: Mapping[str, ColumnType],
    val_fraction: float | None = None,
    targets: pd.DataFrame | None = None,
    line: Timeline | None = None,
) -> Splits:
    """`targets` has the target as its first column, and may have its known noise as a second."""
    types = {table.find(name, "column_types"): kind for name, kind in types.items()}
    keys = () if line is None else tuple(name for name in (line.timing.group, line.timing.time) if name is not None)
    schema, rows = choose_columns(table, [name for name in table.frame if name not in keys], types, (), needs)
    schema = replace(schema, keys=keys)
    if targets is not None:
        target, noise_std = targets.columns[0], next(iter(targets.columns[1:]), None)
        schema, rows = with_target(schema, rows, Table(targets, "y"), target, noise_std, needs)
        require_inputs(schema, rows, table)
    whole = Part(rows, keys=pd.DataFrame(index=table.frame.index))
    splits = split_rows(table.source, schema, whole, needs, val_fraction, None, 0, [], line)
    splits.warnings.extend(unused_types(table, types, schema, needs))
    return splits


def split_rows(
    source: str,
    schema: Schema,
    whole: Part,
    needs: Needs,
    val_fraction: float | None,
    test_fraction: float | None,
    seed: int,
    notes: list[str],
    line: Timeline | None = None,
) -> Splits:
    if needs.time:
        line = line or lay_out(Table(pd.DataFrame(index=range(len(whole)))), Timing())
        timing, parts = split_series(line, whole, val_fraction, test_fraction, notes)
        splits = _splits(source, replace(schema, timing=timing), parts, notes)
        index = pd.RangeIndex(1, len(whole) + 1) if whole.keys is None else whole.keys.index
        splits.warnings.extend(stray_time_warnings(source, line, index))
        if line.inputs is None:  # else an input may explain a spike
            splits.warnings.extend(spike_warnings(source, splits.schema.columns, line.sequences(whole.rows), index))
        else:
            inputs = with_bulk(timing.inputs, [line.inputs.numpy()], line.inputs)
            splits.warnings.extend(wild_cell_warnings(source, inputs, [Part(line.inputs, keys=whole.keys)]))
        return splits
    # Rows without a value go after the division, which so does not depend on the columns that a model takes.
    index, held_out = divide(len(whole), needs, val_fraction, test_fraction, seed)
    parts = {name: observed(whole.take(rows), schema, name, notes) for name, rows in index.items()}
    splits = _splits(source, schema, parts, notes + held_out)
    splits.warnings.extend(matrix_warnings(source, whole.rows))
    return splits


def _splits(source: str, schema: Schema, parts: dict[str, Part], notes: list[str]) -> Splits:
    if not len(parts["train"]):
        raise InputError(f"{source}: no training row has a value; lower val_fraction or test_fraction.")
    parts = {name: part for name, part in parts.items() if len(part)}
    columns = with_bulk(with_scaling(schema, parts["train"]).columns, cells_of(parts.values()), parts["train"].rows)
    warnings = wild_cell_warnings(source, columns, parts.values())
    return Splits(source, replace(schema, columns=columns), parts, notes, warnings)
