"""What predict.py reads: a table, pictures, a sparse matrix or latent points, with any conditions and mask."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lvm_lightning._options import checked
from lvm_lightning.core import tasks
from lvm_lightning.data import sparse
from lvm_lightning.data.columns.conditions import as_condition_table, encode_conditions
from lvm_lightning.data.columns.encoding import encode, matched
from lvm_lightning.data.columns.new_rows import as_in_training, conditions_in, rows_for
from lvm_lightning.data.files import tiff
from lvm_lightning.data.files.matrices import AnnotatedMatrix
from lvm_lightning.data.files.options import ReadOptions, read_options, unusable_reading
from lvm_lightning.data.files.pictures import read_mask, read_pictures
from lvm_lightning.data.files.read import read_cells
from lvm_lightning.data.files.table import Table
from lvm_lightning.data.joined import Files, by_view, read_joined
from lvm_lightning.data.parsing.cells import typed
from lvm_lightning.data.schema import Column, Needs, Schema
from lvm_lightning.data.series.timeline import Timeline, lay_out
from lvm_lightning.data.series_arrays import SeriesArray
from lvm_lightning.data.splits.screening import as_fitted
from lvm_lightning.data.streams import Streaming, file_to_stream
from lvm_lightning.data.text import listed
from lvm_lightning.errors import InputError


@dataclass
class Input:
    cells: Table  # as they stand in the file
    values: Table
    rows: Any  # a tensor, or series
    line: Timeline | None = None


Reader = Callable[[], Iterator[Input]]  # each call goes through the input again


@checked
def reader(
    module: Any,
    task: str,
    given: str | list[str] | dict[str, str],
    *,
    stream: Streaming = "auto",
    transpose: bool | None = None,
    row_table: str | None = None,
    **reading: Any,
) -> Reader:
    schema, options = module.schema.inputs if task == "predict" else module.schema, read_options(**reading)
    if task == "score" and schema.picture:
        raise InputError("task=score needs targets beside the pictures; use task=predict, or log_likelihood in Python.")
    schema = _of_latent_points(module) if task == "decode" else schema
    options = as_in_training(schema, options)
    if not isinstance(given, str):
        if transpose or row_table or stream is True:
            raise InputError(
                "data.transpose, data.row_table and data.stream=true apply only to one file; leave them out."
            )
        return _joined(schema, given, options, task)
    for problem in unusable_reading(path := Path(given).expanduser(), options, row_table):
        raise InputError(problem)
    if module.needs.counts and task != "decode" and sparse.is_sparse_file(path):
        if transpose is None and not sparse.has_names(path):
            transpose = schema.reading.get("transpose", False)
        return _matrix(schema, sparse.read_matrix(path, transpose, options), row_table, options)
    if transpose or row_table:
        raise InputError("data.transpose and data.row_table apply only to a sparse matrix of counts; leave them out.")
    if schema.timing is not None and (schema.is_image or "array" in schema.reading):
        return _series_array(schema, SeriesArray.read(path), task)
    name = partial(_with_latent_names, schema) if task == "decode" else lambda cells: cells
    file = None if schema.is_image else file_to_stream(path, stream, Needs(time=module.needs.time), options)
    if file is not None:
        options = replace(options, footer_rows=0)
        return lambda: (_rows(schema, block, options, task) for block in map(name, file.blocks()))
    if schema.is_image:
        whole = _pictures(schema, path)
    else:
        cells = name(read_cells(path, options))
        if task == "forecast" and module.schema.timing.inputs and cells.named_like(schema.columns[0].name) is None:
            cells.frame[schema.columns[0].name] = np.nan  # a file of future inputs needs no target
        whole = _rows(schema, cells, options, task)
    if whole.line is not None and task != "forecast":
        whole.rows = whole.line.sequences(whole.rows)
    return lambda: iter([whole])


def _rows(schema: Schema, cells: Table, options: ReadOptions, task: str) -> Input:
    """A wild cell is a gap to the model, except in a score, which is how one would look for it."""
    values, rows = rows_for(schema, cells, options)
    line = None if schema.timing is None else lay_out(values, schema.timing)
    # A gap in a column of categories is filled with a label, so its other cells must be labels too.
    labelled = {name: values.frame[name] for name in cells.value_labels if name not in values.value_labels}
    index = tuple(name for name in cells.index if name not in schema.names and name not in conditions_in(cells, schema))
    cells = replace(cells, frame=cells.frame.assign(**labelled) if labelled else cells.frame, index=index)
    return Input(cells, values, rows if task == "score" else as_fitted(schema, rows, line), line)


def _joined(schema: Schema, files: Files, options: ReadOptions, task: str) -> Reader:
    """A view without a file is missing in every row."""
    if not (views := schema.reading.get("views")):
        raise InputError("This model was fitted to one file; join the inputs into one, and give that.")
    for view in by_view(files).keys() - views.keys():
        raise InputError(
            f"This model has no view {view!r}; give input={{view:file}} with its views {listed([*views])}."
        )
    cells, given = read_joined(files, schema.reading["joined_on"], options, schema.keys, views)
    absent = [name for view, names in views.items() if view not in given for name in names]
    whole = _rows(schema, replace(cells, frame=cells.frame.reindex(columns=[*cells.frame, *absent])), options, task)
    return lambda: iter([whole])


def _series_array(schema: Schema, array: SeriesArray, task: str) -> Reader:
    """The results of vectors are a long table, with each row's series and step."""
    assert schema.timing is not None
    line, table = array.timeline(schema.timing), Table(array.keys(), array.source)
    if array.has_pictures or schema.is_image:
        rows = array.pictures(schema)
    else:
        values = array.table()
        rows = encode(values, schema.columns, matched(values, schema))
        table = replace(values, frame=pd.concat([table.frame, values.frame], axis=1), named=True)
    rows = rows if task == "score" else as_fitted(schema, rows, line)
    return lambda: iter([Input(table, table, rows if task == "forecast" else line.sequences(rows), line)])


def _of_latent_points(module: Any) -> Schema:
    """Return the schema of what task=embed writes."""
    names, schema = tuple(tasks.latent_names_of(module)), module.schema
    columns = tuple(map(Column, names))
    return Schema((len(names),), columns, names, named=True, keys=schema.keys, conditions=schema.conditions)


def _with_latent_names(schema: Schema, cells: Table) -> Table:
    """An array holds the latent points, and perhaps after them the standard deviations that task=embed adds."""
    if cells.named or cells.frame.shape[1] not in (schema.width, 2 * schema.width):
        return cells
    return replace(cells, frame=cells.frame.iloc[:, : schema.width].set_axis(schema.value_names, axis=1), named=True)


def _matrix(schema: Schema, matrix: AnnotatedMatrix, row_table: str | None, options: ReadOptions) -> Reader:
    if schema.named and matrix.names is not None:
        matrix = sparse.with_columns(matrix, schema.value_names, "the model")
    if (width := matrix.values.shape[1]) != schema.width:
        remedy = "check data.transpose" if matrix.names is None else "give the training matrix's genes, in its order"
        raise InputError(f"{matrix.about.source} has {width:,} columns, and the model has {schema.width:,}; {remedy}.")
    rows = sparse.SparseRows(matrix.values, np.arange(matrix.values.shape[0]))
    about = sparse.describing_rows(matrix, row_table, options, [])
    conditions = {name: column for column in schema.conditions if (name := about.named_like(column.name))}
    types: dict[str, Any] = {name: "real" for name, column in conditions.items() if not column.categories}
    types |= {
        name: "categorical"
        for name, column in conditions.items()
        if name in about.value_labels and any(isinstance(level, str) for level in column.categories)
    }
    about = typed(about, types, options)

    def block(places: np.ndarray) -> Input:
        counts, own = rows.at(places), about.frame.iloc[places]
        frame = pd.concat([own, pd.DataFrame(matrix.values[places].toarray(), own.index, schema.value_names)], axis=1)
        return Input(table := replace(about, frame=frame, named=schema.named), table, counts)

    return lambda: map(block, rows.places())


def with_holes(given: Input, schema: Schema, mask: Path) -> Input:
    if not schema.can_be_drawn:
        raise InputError("mask applies only to pictures; in a table, leave the cells empty.")
    images = schema.flatten(given.rows, torch.float64).view(-1, *schema.shape)
    return replace(
        given, rows=images.masked_fill(read_mask(mask, images.shape, schema.reading.get("resize", "pad")), torch.nan)
    )


def conditions_of(schema: Schema, table: Table, condition: Any, redraws: bool) -> tuple[Tensor | None, Tensor | None]:
    """Return the rows' own conditions, and if `redraws` those that `condition` puts in their place.

    A row's own are in its table, or are its picture's subfolder. `condition` supplies the ones that are not.
    """
    if not (columns := schema.conditions):
        if condition is not None:
            raise InputError("This model was fitted without data.condition; leave condition out.")
        return None, None
    names, rows = [column.name for column in columns], len(table.frame)
    own = {column.name: table.frame[name].to_numpy() for name, column in conditions_in(table, schema).items()}
    if names == ["label"] and list(table.frame) in (["file"], ["file", "page"]):
        folders = np.array([Path(file).parent.as_posix() for file in table.frame["file"]])
        are_labels = set(folders) & set(map(str, columns[0].categories))
        own = {"label": folders} if (are_labels if condition is not None else set(folders) != {"."}) else {}
    stated = Table(pd.DataFrame(), "condition") if condition is None else as_condition_table(condition, rows, names)
    new = {name: stated.frame[found].to_numpy() for name in names if (found := stated.named_like(name))}
    if len(new) < stated.frame.shape[1]:
        raise InputError(f"condition names {list(stated.frame)}, and the model's conditions are {names}.")
    if absent := [name for name in names if name not in own | new]:
        raise InputError(
            f"This model is conditioned on {absent[0]!r}; give 'condition={{{absent[0]}:<value>}}', "
            "or that column in the input."
        )
    if (both := sorted(own.keys() & new.keys())) and not redraws:
        raise InputError(
            f"{table.source} has its own {both[0]!r}; leave condition out, or redraw with task=reconstruct."
        )

    def encoded(values: dict[str, Any], source: Table) -> Tensor:
        return encode_conditions(replace(source, frame=pd.DataFrame(values, table.frame.index)), columns, names)

    return encoded(new | own, table if own else stated), encoded(own | new, stated) if both else None


def _pictures(schema: Schema, path: Path) -> Input:
    mode = "grey" if schema.shape[0] == 1 else "colour"
    if path.suffix.lower() == ".npy":
        return _pixels(schema, path)
    if not ((path.is_dir() or path.suffix.lower() in tiff.SUFFIXES) and schema.can_be_drawn):
        raise InputError(f"This model takes pictures, and input={path} is not a folder of them, a TIFF or a .npy file.")
    if source := schema.reading.get("datamodule"):
        print(
            f"Warning: The pictures are read with pixels from 0 to 1, and without the transforms of {source}. If those "
            "change the pixels' range, give the transformed images as a .npy file."
        )
    _, height, width = schema.shape
    depth = schema.reading.get("depth", "8 bits" if schema.pixel_range == (0, 1) else "auto")
    files, pixels = read_pictures(path, height, width, mode, schema.reading.get("resize", "pad"), depth)
    return Input(files, files, pixels)


def _pixels(schema: Schema, path: Path) -> Input:
    try:
        pixels = torch.from_numpy(np.load(path))
    except (OSError, ValueError, TypeError, EOFError) as error:
        raise InputError(f"Cannot read {path} as an array of numbers: {error}") from None
    if pixels.shape[1:] not in (schema.shape, schema.shape[schema.shape[0] == 1 :]) or not len(pixels):
        raise InputError(
            f"{path} has shape {tuple(pixels.shape)}, and the model takes (images, {str(schema.shape)[1:]}."
        )
    numbers = Table(pd.DataFrame(index=range(len(pixels))))
    return Input(numbers, numbers, pixels.reshape(-1, *schema.shape))
