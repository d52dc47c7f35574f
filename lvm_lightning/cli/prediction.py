"""One prediction, from a checkpoint and an input file to an output file."""

import inspect
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
import pandas as pd
import torch
from pydantic import NonNegativeInt, PositiveInt

import lvm_lightning.models  # noqa: F401  (a checkpoint finds its class among the imported ones)
from lvm_lightning._options import Seed, checked
from lvm_lightning.cli.assembly import fitted_model
from lvm_lightning.cli.filling import drawn, imputed
from lvm_lightning.cli.inputs import Input, conditions_of, reader, with_holes
from lvm_lightning.core import abilities as can
from lvm_lightning.core import tasks
from lvm_lightning.core.reports.images import picture_grid
from lvm_lightning.core.training.base import LatentModule
from lvm_lightning.core.training.fit import available
from lvm_lightning.core.training.progress import showing_progress
from lvm_lightning.data.columns.conditions import as_condition_table, as_numbers
from lvm_lightning.data.columns.encoding import decode
from lvm_lightning.data.columns.new_rows import conditions_in, key_columns
from lvm_lightning.data.files.disk import atomic_write
from lvm_lightning.data.files.options import TEXT_SUFFIXES
from lvm_lightning.data.files.table import Table
from lvm_lightning.data.files.write import SUFFIXES, write_table
from lvm_lightning.data.schema import Schema
from lvm_lightning.data.series.regressors import is_ahead
from lvm_lightning.data.series.timeline import Timeline, lay_out
from lvm_lightning.errors import InputError
from lvm_lightning.runs.folder import paths_in


@checked
def predict(
    *,
    checkpoint: str,
    task: str,
    input: str | list[str] | dict[str, str] | None,
    output: str,
    n: PositiveInt,
    steps: PositiveInt,
    seed: Seed | None,
    uncertainty: bool,
    accelerator: Literal["auto", "cpu", "cuda"],
    data: dict[str, Any],
    config: str | None = None,
    condition: Any = None,
    cluster: NonNegativeInt | None = None,
    mask: str | None = None,
    draws: PositiveInt | None = None,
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
    target = Path(output).expanduser()
    pictures = module.schema.is_image and task in ("sample", "reconstruct", "decode", "impute", "forecast")
    _require_usable(target, pictures, checkpoint, mask, *paths_in(input))
    if cluster is not None and not (task == "sample" and "cluster" in inspect.signature(module.sample).parameters):  # type: ignore[arg-type]
        raise InputError("cluster applies only to task=sample, of a VAE with prior=stick_breaking; leave it out.")
    if draws is not None and (task != "impute" or pictures or data.get("stream") is True):
        raise InputError("draws applies only to task=impute, of a table that is read whole; leave it out.")
    if mask is not None and task in ("sample", "decode", "forecast"):
        raise InputError(f"mask does not apply to task={task}; leave it out.")
    if mask is not None and module.schema.picture:
        raise InputError(f"This {module.name} predicts from whole pictures, and cannot fill holes; leave mask out.")
    if pictures and not module.schema.can_be_drawn and target.suffix.lower() != ".npy":
        raise InputError(f"This model's rows are not pictures, so output={target} must end in .npy.")

    if mask is not None and module.schema.timing is not None:
        raise InputError("mask does not apply to series; leave it out, and make the missing values NaN in the input.")
    of_one_task = (
        ("n", n != 100, "sample"),
        ("steps", steps != 12, "forecast"),
        ("seed", seed != 0 and not draws, "sample"),
    )
    for name, is_given, its_task in of_one_task:
        if is_given and task != its_task:
            raise InputError(f"{name} applies only to task={its_task}; leave it out.")
    delimiter = decimal = None
    has_names = target.suffix.lower() != ".npy"  # in an array, added conditions would shift the other columns unseen
    results: Iterable[Any]
    if input is None and task == "sample":
        results = [_sample(module, n, seed, condition, cluster, has_names)]
    elif pictures and module.schema.timing is not None and task in ("forecast", "impute", "reconstruct"):
        given = None if input is None else next(reader(module, task, input, **data)())
        conditions_of(module.schema, Table(pd.DataFrame()), condition, False)  # to refuse one
        results = [_videos(module, task, given, steps, target if uncertainty else None)]
    elif input is None:
        conditions_of(module.schema, Table(pd.DataFrame()), condition, False)  # to refuse one
        results = [tasks.forecast_table(cast(can.Forecasts, module), steps, uncertainty=uncertainty)]
    else:
        data = {**data, "stream": False} if draws else data  # a draw's parameters serve all rows
        blocks = reader(module, task, input, **data)
        if mask is not None:
            masked = with_holes(next(blocks()), module.schema, Path(mask).expanduser())
            blocks = partial(iter, [masked])
        first = next(blocks()).values
        delimiter, decimal = first.delimiter, first.decimal
        if target.suffix.lower() == ".csv" and delimiter == "\t":
            delimiter = None
        for note in first.notes:
            print(note)
        if task == "impute" and pictures:
            results = [_filled_images(module, next(blocks()), condition, target if uncertainty else None)]
        elif draws:
            results = drawn(module, blocks, condition, draws, seed, as_text=target.suffix.lower() in TEXT_SUFFIXES)
        elif task == "impute":
            results = imputed(module, blocks, condition, uncertainty, as_text=target.suffix.lower() in TEXT_SUFFIXES)
        else:
            results = (_answer(module, task, block, condition, steps, uncertainty, has_names) for block in blocks())
    with showing_progress(True):
        count = (
            _write_images(
                np.concatenate(list(results)), target, module.schema.pixel_range, module.schema.shape, task == "impute"
            )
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


def _sample(
    module: Any, n: int, seed: int | None, condition: Any, cluster: int | None, has_names: bool
) -> pd.DataFrame | np.ndarray:
    conditions = conditions_of(module.schema, Table(pd.DataFrame(index=range(1, n + 1))), condition, False)[0]
    rows = tasks.sample(tasks.given(module, conditions), n, seed, **{} if cluster is None else {"cluster": cluster})
    return (
        tasks.beside(_spelled(module, conditions, condition), rows)
        if conditions is not None and has_names and isinstance(rows, pd.DataFrame)
        else rows
    )


def _spelled(module: Any, conditions: Any, condition: Any, table: Table | None = None) -> pd.DataFrame:
    """Return the conditions as columns. Numbers and dates are the given ones, as decoding could round them."""
    columns = module.schema.conditions
    spelled = decode(Schema((len(columns),), columns), conditions)
    given = {} if table is None else {c.name: table.frame[n] for n, c in conditions_in(table, module.schema).items()}
    if condition is not None:
        stated = as_condition_table(condition, len(spelled), list(spelled))
        given |= {name: as_numbers(stated.frame[found]) for name in spelled if (found := stated.named_like(name))}
    for column in columns:
        if not column.categories and column.name in given and given[column.name].dtype.kind in "iufM":
            spelled[column.name] = given[column.name].array
    return spelled


def _filled_images(module: Any, given: Input, condition: Any, target: Path | None) -> np.ndarray:
    """Return the filled images. Beside `target`, write each pixel's standard deviation."""
    if not (holes := int(given.rows.isnan().sum())):
        raise InputError("The images have no holes; give mask=<picture or .npy>, or a .npy input with NaN in them.")
    module = tasks.given(module, conditions_of(module.schema, given.values, condition, False)[0])
    filled, std = tasks.impute_images(module, given.rows)
    print(f"Filled {holes:,} values.")
    if target is not None:
        _write_spread(std, target, module.schema)
    return filled


def _videos(module: Any, task: str, given: Input | None, steps: int, target: Path | None) -> np.ndarray:
    """Return pictures as (series, steps, ...), with the axes of the training array."""
    rows, line = (None, None) if given is None else (given.rows, given.line)
    if task == "forecast":
        parts = tasks.forecast_images(module, steps, rows, line)
    else:
        assert rows is not None and line is not None
        by_step = tasks.impute_images(module, rows) if task == "impute" else [tasks.reconstruct(module, rows)]
        parts = [np.reshape(part, (len(line.lengths), -1, *module.schema.shape)) for part in by_step]
    mean, *std = (part[:, :, 0] if module.schema.reading.get("grey") else part for part in parts)
    if std and target is not None:
        _write_spread(std[0], target, module.schema)
    return mean


def _write_spread(std: np.ndarray, target: Path, schema: Schema) -> None:
    black, white = schema.pixel_range
    _write_images(std, path := target.with_stem(f"{target.stem}_std"), (0, (white - black) / 2), schema.shape)
    print(f"The standard deviations are in {path}.")


def _answer(
    module: Any, task: str, given: Input, condition: Any, steps: int, uncertainty: bool, has_names: bool
) -> pd.DataFrame | np.ndarray:
    own, new = conditions_of(module.schema, given.values, condition, redraws=task in ("reconstruct", "decode"))
    last = own if new is None else new
    module = tasks.given(module, last if task == "decode" else own)
    if task == "forecast":
        return tasks.forecast_table(module, steps, *_past_and_inputs(given), uncertainty=uncertainty)
    ids = dict.fromkeys([*module.schema.keys, *(given.cells.index if has_names else ())])
    keys = given.cells.frame if module.schema.inputs.is_image else key_columns(given.cells, ids)
    if last is not None and has_names:
        keys = tasks.beside(keys, _spelled(module, last, condition, given.values))
    if task == "predict":
        return tasks.beside(keys, tasks.predictions(module, given.rows, uncertainty))
    if task == "cluster":
        return tasks.beside(keys, tasks.clusters(module, given.rows, uncertainty))
    if task == "score":
        return tasks.beside(keys, pd.DataFrame({"log_likelihood": tasks.score(module, given.rows)}))
    if task == "decode":
        for row, j in given.rows.isnan().nonzero()[:1].tolist():
            where = given.values.where(given.values.frame.index[row], tasks.latent_names_of(module)[j])
            raise InputError(f"{where} is missing, and task=decode needs every latent value; fill it in.")
        rows = tasks.from_latent(module, given.rows.double().numpy())
    elif task == "reconstruct":
        rows = tasks.reconstruct(module, given.rows, **{} if new is None else {"new_condition": new})
    if task in ("decode", "reconstruct"):
        return tasks.beside(keys, rows) if isinstance(rows, pd.DataFrame) else rows
    mean, std = tasks.embed(module if uncertainty else tasks.for_point_estimates(module), given.rows)
    names = tasks.latent_names_of(module, mean.shape[1])
    result = tasks.beside(keys, pd.DataFrame(mean, columns=names))
    if uncertainty and std is not None:
        return tasks.beside(result, pd.DataFrame(std, columns=names).add_suffix("_std"))
    return result


def _past_and_inputs(given: Input) -> tuple[Any, Timeline | None, Table | None]:
    """Split a file into the series' past, if any, and the future inputs in the rows after their last values."""
    assert given.line is not None
    if not (timing := given.line.timing).inputs:
        return given.rows, given.line, None
    ahead = is_ahead(given.line, given.rows)
    past, future = (replace(given.values, frame=given.values.frame[rows]) for rows in (~ahead, ahead))
    if ahead.all():
        return None, None, future
    return given.rows[~ahead], lay_out(past, timing), future if ahead.any() else None


def _write_images(
    images: np.ndarray, target: Path, pixel_range: tuple[float, float], shape: tuple[int, ...], is_exact: bool = False
) -> int:
    with atomic_write(target) as file:
        if target.suffix.lower() == ".npy":
            np.save(file, images)
        else:
            grey = (images.reshape(-1, *shape) - pixel_range[0]) / (pixel_range[1] - pixel_range[0])
            columns = len(grey) // len(images) if len(grey) > len(images) else int(np.ceil(np.sqrt(len(grey))))
            picture_grid(torch.from_numpy(grey), columns, is_exact).save(file, "png")
    return len(images)
