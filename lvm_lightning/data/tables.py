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
from lvm_lightning.data.columns.encoding import rows_of
from lvm_lightning.data.columns.new_rows import as_in_training, rows_for
from lvm_lightning.data.columns.roles import Assignment, Roles
from lvm_lightning.data.columns.targets import noise_column, with_targets
from lvm_lightning.data.columns.unusable import UNUSABLE_CONDITION, refuse, unusable_roles, unusable_types
from lvm_lightning.data.files.blocks import BlockFile
from lvm_lightning.data.files.matrices import AnnotatedMatrix
from lvm_lightning.data.files.options import Names, ReadOptions, read_options, unusable_reading
from lvm_lightning.data.files.read import read_cells
from lvm_lightning.data.files.table import ColumnType, Table
from lvm_lightning.data.joined import read_joined
from lvm_lightning.data.parsing.cells import typed
from lvm_lightning.data.parsing.value_labels import is_fully_labelled, with_value_labels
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
from lvm_lightning.data.text import fold
from lvm_lightning.errors import InputError

_NAMES_OF_TIMES = ("time", "t", "step", "year", "quarter", "month", "week", "day", "date", "period", "timestamp")


@checked
def table(
    needs: Needs,
    *,
    path: str | Annotated[list[str] | dict[str, str], Field(min_length=1)],
    test_path: str | None = None,
    columns: Names | None = None,
    drop: Names | None = None,
    id: str | None = None,
    label: str | None = None,
    factors: Names | None = None,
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
    options, needs = replace(read_options(**reading), infers=needs.infers), with_wild_cells(needs, wild_cells)
    first_target, *more_targets = target if isinstance(target, list) else [target]
    given = {"id": id, "label": label, "target": first_target, "noise_std": noise_std, "time": time, "group": group}
    types: dict[ColumnType, Any] = {"real": real, "categorical": categorical, "count": count, "date": date}
    single = {role: name for role, name in given.items() if name is not None}
    types["positive"] = positive
    types["ordinal"] = None if isinstance(ordinal, bool) else ordinal and list(ordinal)
    orders = {name: order for name, order in ordinal.items() if order} if isinstance(ordinal, dict) else {}
    asked = Roles(single, types, columns, drop or [], condition or [], orders, more_targets, ordinal is True)  # type: ignore[arg-type]
    asked.factors = factors or []
    holdout = Holdout(val_fraction, test_fraction, split_seed)

    source = Path(path).expanduser() if isinstance(path, str) else None
    if source and sparse.is_sparse_file(source) and (needs.counts or not sparse.has_names(source)):
        others = {"test_path": test_path, "time_step": time_step, "stream": stream is True, "factors": factors}
        others |= {role: given[role] for role in ("target", "noise_std", "time")}
        for name in (name for name, value in others.items() if value):
            raise InputError(f"data.{name} does not apply to a sparse matrix; leave it out.")
        return _count_matrix(source, transpose, row_table, asked, options, needs, holdout)
    if transpose or row_table:
        raise InputError(
            "data.transpose and data.row_table apply only to a sparse matrix, with a model of counts; leave them out."
        )
    if in_memory := "factors" if factors else "condition" if condition and needs.conditions else None:
        if stream is True:
            raise InputError(f"data.stream=true cannot serve data.{in_memory}; leave one of them out.")
        stream = False
    if source is None and (test_path or stream is True):
        raise InputError("data.test_path and data.stream=true apply only to one file; leave them out.")
    file, views = file_to_stream(source, stream, needs, options) if source else None, dict[str, list[str]]()
    as_text = [*asked.single.values(), *asked.more_targets, *asked.drop, *asked.factors, *(categorical or ())]
    if source is None:
        cells, views = read_joined(path, id, options, as_text)
        path = cells.source
    else:
        cells = (
            read_cells(source, options, keep_as_text=as_text) if file is None else telling_rows(file, asked, options)
        )
    assert isinstance(path, str)
    if needs.time and time is None:
        asked = _with_time_from_index(cells, asked)
    assignment = Assignment(cells, asked, needs)
    cells = typed(cells, _types_to_parse(cells, assignment, asked), options)
    schema, rows = assignment.encode(cells, options)
    schema = _with_views(_with_layer(schema, cells), views, assignment.roles.get("id"))

    notes, label = list(cells.notes), assignment.roles.get("label")
    problems = unusable_roles(assignment.roles, needs) + unusable_types(cells, assignment.types, schema, needs)
    problems += unusable_reading(source, options) if source else []
    if condition and not needs.conditions:
        problems.append(UNUSABLE_CONDITION)
    if time_step is not None and not (needs.time and "time" in assignment.roles):
        problems.append("data.time_step applies only to kalman and sequence_vae, beside data.time; leave it out.")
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


def _with_time_from_index(cells: Table, asked: Roles) -> Roles:
    """A level of the file's index is the time if it holds dates or is named as a time. One more level is the group."""
    named = [*asked.single.values(), *asked.drop, *(asked.columns or ())]
    levels = [name for name in cells.index if name not in map(cells.named_like, named)]
    times = [name for name in levels if cells.frame[name].dtype.kind == "M" or fold(name) in _NAMES_OF_TIMES]
    if len(times) > 1:
        raise InputError(f"{cells.source} has the times {times} in its index; choose one with data.time.")
    if not times:
        return asked
    roles = {"time": times[0]}
    if len(levels) == 2 and "group" not in asked.single:
        roles["group"] = next(name for name in levels if name not in times)
    cells.notes += [
        f"The {role} is the file's index {name!r}; data.{role} chooses another." for role, name in roles.items()
    ]
    return replace(asked, single={**asked.single, **roles})


def _types_to_parse(cells: Table, assignment: Assignment, asked: Roles) -> dict[str, ColumnType | None]:
    """Where a column has value labels, its role may say whether they or its codes are wanted."""
    types, roles = assignment.to_parse(), assignment.roles
    classes = assignment.targets if assignment.needs.target == "categorical" else []
    of_categories = {roles.get("label", ""), *assignment.conditions, *classes} - set(assignment.types)
    ordinal = set(map(cells.named_like, asked.types["ordinal"] or ()))
    for name, labels in cells.value_labels.items():
        if name in ordinal and name in types:
            is_by_label = any(isinstance(level, str) for level in assignment.orders.get(name, ()))
            types[name] = "categorical" if is_by_label else "real"
        elif name in of_categories and is_fully_labelled(cells.frame[name], labels.by_code):
            types[name] = "categorical"
    if cells.layer is not None:  # AnnData's categories, such as clusters, are often numbered
        types |= {name: "categorical" for name in of_categories & set(types) if cells.frame[name].dtype == "category"}
    return types


def _with_layer(schema: Schema, cells: Table) -> Schema:
    """Have the same layer read from new files."""
    if cells.layer is None:
        return schema
    conventions = schema.reading.get("conventions", {}) | {"layer": cells.layer}
    return replace(schema, reading=schema.reading | {"conventions": conventions})


def _with_views(schema: Schema, views: dict[str, list[str]], key: str | None) -> Schema:
    """Record which of the modelled columns came from which file."""
    modelled = set(schema.value_names)
    kept = {view: own for view, names in views.items() if (own := [name for name in names if name in modelled])}
    return replace(schema, reading=schema.reading | {"views": kept, "joined_on": key}) if views else schema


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
    matrix = sparse.read_matrix(path, transpose or None, options)
    if matrix.names is None and row_table is None and (asked.single or asked.conditions or any(asked.types.values())):
        raise InputError(
            f"{path} has no named columns; give ids, labels and conditions in a table, as data.row_table=<file>."
        )
    cells = sparse.describing_rows(matrix, row_table, options, [*asked.single.values()])
    matrix = _chosen_genes(matrix, asked, cells)
    assignment = Assignment(cells, replace(asked, columns=[], drop=[]), needs)
    cells = typed(cells, _types_to_parse(cells, assignment, asked), options)
    keys = tuple(name for role, name in assignment.roles.items() if role in ("id", "group"))
    reading = {"missing": options.missing, "transpose": matrix.is_transposed}
    conditions = assignment.described_conditions(cells, matrix.values)
    about = _with_layer(Schema((0,), keys=keys, reading=reading, conditions=conditions), cells)
    described = part_of(cells, torch.empty(len(cells.frame), 0), about, assignment.roles.get("label"))
    unused = [name for name in assignment.types if name not in assignment.conditions]
    problems = [
        f"{name!r} is no condition, so data.{assignment.types[name]} does not apply; leave it out." for name in unused
    ]
    refuse(unusable_reading(path, options, row_table) + problems, needs)
    units = units_of(lambda: [cells.frame], cells.frame, _unit_columns(assignment), False) if needs.infers else None
    splits = sparse.split_matrix(
        str(path), matrix.values, replace(described, units=units), needs, holdout, matrix.names
    )
    schema = replace(splits.schema, keys=keys, reading=about.reading, conditions=conditions)
    return replace(splits, schema=schema, notes=cells.notes + splits.notes)


def _chosen_genes(matrix: AnnotatedMatrix, asked: Roles, about: Table) -> AnnotatedMatrix:
    if matrix.names is None:
        for option in (option for option in ("columns", "drop") if getattr(asked, option)):
            raise InputError(f"data.{option} does not apply to a sparse matrix without names; leave it out.")
        return matrix
    dropped = [name for name in asked.drop if name not in about.frame]  # an annotation is not fitted in any case
    left_out = set(sparse.with_columns(matrix, dropped, "data.drop").names or ())
    if asked.columns:
        matrix = sparse.with_columns(matrix, asked.columns, "data.columns")
    left_out.update(matrix.aside if not asked.columns else ())
    if not (kept := [name for name in matrix.names or () if name not in left_out]):
        raise InputError(f"data.drop leaves no column of {matrix.about.source}; name fewer.")
    return sparse.with_columns(matrix, kept, "the model")


def _test_part(
    path: str, file: BlockFile | None, splits: Splits, options: ReadOptions, label: str | None, needs: Needs
) -> Part:
    schema, notes, options = splits.schema, splits.notes, as_in_training(splits.schema, options)
    if file is not None:
        undivided = Division(file.size, Needs(), Holdout())
        part = streamed_parts(file, schema, options, undivided, label, notes, path)["train"]
    else:
        values, rows = rows_for(schema, read_cells(Path(path).expanduser(), options), options)
        if (labels := values.value_labels.get(label or "")) and is_fully_labelled(values.frame[label], labels.by_code):
            values = with_value_labels(values, {label or "": "categorical"}, options)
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
    holdout: Holdout = Holdout(),  # noqa: B008  (a tuple)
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
    schema = choose_columns(table, [name for name in table.frame if name not in keys], types, (), needs)
    schema, rows = replace(schema, keys=keys), rows_of(table, schema)
    if targets is not None:
        schema, rows = with_targets(schema, rows, Table(targets, "y"), needs, noise_column(targets), of_targets)
    if isinstance(given_types, str):  # one type for all is not about those that the model leaves out
        types = {name: kind for name, kind in types.items() if name not in schema.skipped}
    refuse(unusable_types(table, types | of_targets, schema, needs), needs)
    units = units_in(table.frame, UnitColumns(modelled=types), needs, holdout)
    whole = Part(rows, keys=pd.DataFrame(index=table.frame.index), conditions=conditions, units=units)
    return split_rows(table.source, schema, whole, needs, holdout, line)
