"""One prediction, from a checkpoint and an input file to an output file."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import reduce
from operator import add
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from pydantic import PositiveInt

import lvm_lightning.models  # noqa: F401  (a checkpoint finds its class among the imported ones)
from lvm_lightning._options import Seed, checked
from lvm_lightning.cli.assembly import fitted_model
from lvm_lightning.data.columns.new_rows import as_in_training, key_columns, rows_for
from lvm_lightning.data.columns.targets import require_inputs
from lvm_lightning.data.files.disk import atomic_write
from lvm_lightning.data.files.options import TEXT_SUFFIXES, read_options, unused_reading
from lvm_lightning.data.files.pictures import read_pictures
from lvm_lightning.data.files.read import read_cells
from lvm_lightning.data.files.table import Table
from lvm_lightning.data.files.write import SUFFIXES, write_table
from lvm_lightning.data.schema import Needs, Schema
from lvm_lightning.data.series.regressors import is_ahead
from lvm_lightning.data.series.timeline import Timeline, lay_out
from lvm_lightning.data.streams import Streaming, file_to_stream
from lvm_lightning.errors import InputError
from lvm_lightning.reports.images import picture_grid
from lvm_lightning.training import abilities as can
from lvm_lightning.training import tasks
from lvm_lightning.training.base import LatentModule
from lvm_lightning.training.fit import available


@dataclass
class _Input:
    cells: Table  # as they stand in the file
    values: Table
    rows: Any  # a tensor, or series
    line: Timeline | None = None


_Reader = Callable[[], Iterator[_Input]]  # each call goes through the input again


@checked
def predict(
    *,
    checkpoint: str,
    task: str,
    input: str | None,
    output: str,
    n: PositiveInt,
    steps: PositiveInt,
    seed: Seed | None,
    uncertainty: bool,
    accelerator: Literal["auto", "cpu", "cuda"],
    data: dict[str, Any],
    config: str | None = None,
) -> None:
    if config is None:
        module = LatentModule.load_from_checkpoint(checkpoint, map_location=available(accelerator))
    else:
        module = fitted_model(Path(config).expanduser(), Path(checkpoint).expanduser()).to(available(accelerator))
    if task not in tasks.supported(module):
        raise InputError(f"This {module.name} cannot do task={task}. It can: {', '.join(tasks.supported(module))}.")
    if task != "forecast" and (input is None) != (task == "sample"):
        raise InputError(
            f"task={task} " + ("needs input=<file>." if input is None else "takes no input; set n=<rows>.")
        )
    target, pictures = Path(output).expanduser(), module.schema.is_image and task in ("sample", "reconstruct")
    _require_usable(target, pictures, checkpoint, input)
    if pictures and not module.schema.can_be_drawn and target.suffix.lower() != ".npy":
        raise InputError(f"This model's rows are not pictures, so output={target} must end in .npy.")

    of_one_task = ("n", n != 100, "sample"), ("steps", steps != 12, "forecast"), ("seed", seed != 0, "sample")
    for name, is_given, its_task in of_one_task:
        if is_given and task != its_task:
            print(f"Warning: {name} is not used: it applies only to task={its_task}.")
    delimiter = decimal = None
    results: Iterable[Any]
    if input is None and task == "sample":
        results = [tasks.sample(cast(can.Samples, module), n, seed)]
    elif input is None:
        results = [tasks.forecast_table(cast(can.Forecasts, module), steps, uncertainty=uncertainty)]
    else:
        blocks = _reader(module, task, Path(input).expanduser(), **data)
        first = next(blocks()).values
        delimiter, decimal = first.delimiter, first.decimal
        if target.suffix.lower() == ".csv" and delimiter == "\t":
            delimiter = None
        for note in first.notes:
            print(note)
        if task == "impute":
            results = _imputed(module, blocks, uncertainty, as_text=target.suffix.lower() in TEXT_SUFFIXES)
        else:
            results = (_answer(module, task, block, steps, uncertainty) for block in blocks())
    count = (
        _write_images(next(iter(results)), target, module.schema.pixel_range)
        if pictures
        else write_table(results, target, delimiter, decimal)
    )
    print(f"{task}: wrote {count:,} rows to {target}")


def _require_usable(target: Path, pictures: bool, *sources: str | None) -> None:
    suffixes = (".npy", ".png") if pictures else SUFFIXES
    if target.suffix.lower() not in suffixes:
        raise InputError(f"output={target} must end in one of {', '.join(suffixes)}.")
    for source in (Path(name).expanduser() for name in sources if name is not None):
        if target.exists() and source.exists() and target.samefile(source):
            raise InputError(f"output={target} would overwrite {source}; choose another name.")
        if target.suffix.lower() == ".parquet" and target.resolve().is_relative_to(source.resolve()):
            raise InputError(f"output={target} would become a part of the table {source}; choose another folder.")


@checked
def _reader(module: Any, task: str, path: Path, *, stream: Streaming = "auto", **reading: Any) -> _Reader:
    schema, options = module.schema.inputs if task == "predict" else module.schema, read_options(**reading)
    options = as_in_training(schema, options)
    for warning in unused_reading(path, options):
        print(f"Warning: {warning}")
    file = None if schema.is_image else file_to_stream(path, stream, Needs(time=module.needs.time), options)
    if file is not None:
        options = replace(options, footer_rows=0)
        return lambda: (_Input(block, *rows_for(schema, block, options)) for block in file.blocks())
    if schema.is_image:
        whole = _pictures(schema, path)
    else:
        cells = read_cells(path, options)
        if task == "forecast" and schema.timing.inputs and cells.named_like(schema.columns[0].name) is None:
            cells.frame[schema.columns[0].name] = np.nan  # a file of future inputs needs no target
        whole = _Input(cells, *rows_for(schema, cells, options))
        whole.line = None if schema.timing is None else lay_out(whole.values, schema.timing)
    if whole.line is not None and task != "forecast":
        whole.rows = whole.line.sequences(whole.rows)
    return lambda: iter([whole])


def _pictures(schema: Schema, path: Path) -> _Input:
    mode = "grey" if schema.shape[0] == 1 else "colour"
    if path.suffix.lower() == ".npy":
        return _pixels(schema, path)
    if not (path.is_dir() and schema.can_be_drawn):
        raise InputError(f"This model takes pictures, and input={path} is not a folder of them, or a .npy file.")
    if source := schema.reading.get("datamodule"):
        print(
            f"Warning: The pictures are read with pixels from 0 to 1, and without the transforms of {source}. If those "
            "change the pixels' range, give the transformed images as a .npy file."
        )
    _, height, width = schema.shape
    files, pixels = read_pictures(path, height, width, mode, schema.reading.get("resize", "pad"))
    return _Input(files, files, pixels)


def _pixels(schema: Schema, path: Path) -> _Input:
    try:
        pixels = torch.from_numpy(np.load(path))
    except (OSError, ValueError, TypeError, EOFError) as error:
        raise InputError(f"Cannot read {path} as an array of numbers: {error}") from None
    if pixels.shape[1:] not in (schema.shape, schema.shape[schema.shape[0] == 1 :]) or not len(pixels):
        raise InputError(
            f"{path} has shape {tuple(pixels.shape)}, and the model takes (images, {str(schema.shape)[1:]}."
        )
    numbers = Table(pd.DataFrame(index=range(len(pixels))))
    return _Input(numbers, numbers, pixels.reshape(-1, *schema.shape))


def _answer(module: Any, task: str, given: _Input, steps: int, uncertainty: bool) -> pd.DataFrame | np.ndarray:
    if task == "forecast":
        return tasks.forecast_table(module, steps, *_past_and_inputs(given), uncertainty=uncertainty)
    keys = given.cells.frame if module.schema.is_image else key_columns(given.cells, module.schema.keys)
    if task == "predict":
        require_inputs(module.schema.inputs, given.rows, given.values)
        return tasks.beside(keys, tasks.predictions(module, given.rows, uncertainty))
    if task == "cluster":
        return tasks.beside(keys, tasks.clusters(module, given.rows, uncertainty))
    if task == "score":
        return tasks.beside(keys, pd.DataFrame({"log_likelihood": tasks.score(module, given.rows)}))
    if task == "reconstruct":
        rows = tasks.reconstruct(module, given.rows)
        return tasks.beside(keys, rows) if isinstance(rows, pd.DataFrame) else rows
    mean, std = tasks.embed(module, given.rows)
    names = module.state_names() if module.schema.timing else tasks.latent_names(mean.shape[1])
    result = tasks.beside(keys, pd.DataFrame(mean, columns=names))
    return (
        tasks.beside(result, pd.DataFrame(std, columns=names).add_suffix("_std"))
        if uncertainty and std is not None
        else result
    )


def _past_and_inputs(given: _Input) -> tuple[Any, Timeline | None, Table | None]:
    """Split a file into the series' past, if any, and the future inputs in the rows after their last values."""
    assert given.line is not None
    if not (timing := given.line.timing).inputs:
        return given.rows, given.line, None
    ahead = is_ahead(given.line, given.rows)
    past, future = (replace(given.values, frame=given.values.frame[rows]) for rows in (~ahead, ahead))
    if ahead.all():
        return None, None, future
    return given.rows[~ahead], lay_out(past, timing), future if ahead.any() else None


def _imputed(module: Any, blocks: _Reader, uncertainty: bool, as_text: bool) -> Iterator[pd.DataFrame]:
    """The gaps are counted first, because they decide which columns every block has."""
    counts: pd.Series = reduce(add, (given.values.frame.isna().sum() for given in blocks()))
    for given in blocks():
        values, spreads = tasks.impute(module, given.values, given.rows)
        typed, cells = given.values.frame, given.cells.frame.copy()
        gappy = [name for name in values if counts[name]]
        for name, dtype in cells.dtypes.items():
            if dtype != "str":
                cells[name] = (
                    cells[name].astype(float)
                    if name in gappy and _takes_fractions(dtype, values[name])
                    else cells[name]
                )
            elif as_text:
                cells[name] = cells[name].astype(object) if name in gappy else cells[name]
            elif name in values and typed[name].dtype.kind != "O":
                cells[name] = typed[name]  # a sheet holds a number as a number, not as its spelling
            elif given.cells.delimiter is not None:
                cells[name] = _numbers_if_lossless(cells[name])
        for name in gappy:
            if cells[name].dtype == object and cells[name].map(type).eq(timedelta).any():  # they were read as days
                values[name] = pd.to_timedelta((86400 * values[name]).round(), "s").astype(object)
        filled = tasks.fill_gaps(cells, typed[values.columns].isna(), values)
        # Constants come last, and are certain.
        modelled = dict(zip(values.columns, module.schema.columns, strict=False))
        titles = {n: f"{n}_probability" if c.categories else f"{n}_std" for n, c in modelled.items() if n in gappy}
        yield tasks.beside(filled, spreads[list(titles)].rename(columns=titles)) if uncertainty else filled
    print(f"Filled {counts[gappy].sum():,} cells in {len(gappy)} columns.")


def _takes_fractions(dtype: Any, guesses: pd.Series) -> bool:
    is_decimal = isinstance(dtype, pd.ArrowDtype) and pa.types.is_decimal(dtype.pyarrow_dtype)
    return (is_decimal or dtype.kind in "biu") and guesses.dtype.kind == "f"


def _numbers_if_lossless(text: pd.Series) -> pd.Series:
    plain = text.str.fullmatch(r"(-?(0|[1-9]\d{0,14})(\.\d+)?)?").all()
    return pd.to_numeric(text.mask(text == "")) if plain else text


def _write_images(images: np.ndarray, target: Path, pixel_range: tuple[float, float]) -> int:
    with atomic_write(target) as file:
        if target.suffix.lower() == ".npy":
            np.save(file, images)
        else:
            grey = (images - pixel_range[0]) / (pixel_range[1] - pixel_range[0])
            picture_grid(torch.from_numpy(grey), int(np.ceil(np.sqrt(len(images))))).save(file, "png")
    return len(images)
