"""The tasks turn a fitted module's tensors into named columns, for the estimators, predict.py and the report."""

import inspect
from functools import partial, reduce
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd
import torch
from scipy.stats import norm
from torch import Tensor

from lvm_lightning.core import abilities as can
from lvm_lightning.core.numerics.memory import require_memory
from lvm_lightning.core.training.global_state import seeded
from lvm_lightning.data.columns.encoding import decode, matched, possible
from lvm_lightning.data.columns.exact import floats_would_round, rounded_like
from lvm_lightning.data.files.table import Table
from lvm_lightning.data.schema import bounds_of
from lvm_lightning.data.series.regressors import future_inputs
from lvm_lightning.data.series.sequences import Sequences
from lvm_lightning.data.series.timeline import Timeline, future
from lvm_lightning.errors import InputError

# The method behind each task.
_METHODS = {"embed": "embed", "reconstruct": "reconstruct", "impute": "impute", "score": "log_likelihood"}
_METHODS |= {"sample": "sample", "cluster": "cluster_probabilities", "forecast": "forecast", "decode": "decode"}
_TAKE_CONDITIONS = {*_METHODS.values(), "kl_by_dimension", "_draw_gaps"}


class _Given:
    """A conditional module whose methods have been given their condition."""

    def __init__(self, module: Any, condition: Tensor) -> None:
        self._module, self._condition = module, condition

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._module, name)
        may_take = name == "sample_latent" and "condition" in inspect.signature(member).parameters
        return partial(member, condition=self._condition) if may_take or name in _TAKE_CONDITIONS else member


def given(module: Any, condition: Tensor | None) -> Any:
    """Return the module in a form that the tasks below can use, whether it is conditional or not."""
    return module if condition is None else _Given(module, condition)


def for_point_estimates(module: Any) -> Any:
    """Return the module in a form that skips the work that only its standard deviations need."""
    return module._with_known_parameters() if hasattr(module, "_with_known_parameters") else module


def supported(module: can.Fitted) -> list[str]:
    tasks = [task for task, method in _METHODS.items() if can.takes_rows(module, method)]
    tasks += ["predict"] if module.schema.target is not None else []
    senseless = dict.fromkeys(("embed", "decode"), not getattr(module, "latent_dim", 0))
    return [task for task in tasks if not senseless.get(task)]


def latent_names(count: int) -> list[str]:
    return [f"z{j + 1}" for j in range(count)]


def latent_names_of(module: Any, count: int | None = None) -> list[str]:
    """Name the latent dimensions. A user's own model may embed rows in another `count` of them than it states."""
    names = getattr(module, "latent_names", None) or latent_names(getattr(module, "latent_dim", 0))
    return names if count in (None, len(names)) else latent_names(count)  # type: ignore[arg-type]


def embed(module: can.Autoencodes, rows: Tensor) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the posterior means, and the standard deviations where the model has them, with one line for each row."""
    mean, std = can.mean_and_std_of(module.embed(rows))
    flat = _finite(mean).reshape(len(mean), mean.shape[1:].numel()).numpy()
    return flat, None if std is None else std.detach().cpu().reshape(flat.shape).numpy()


def score(module: can.Scores, rows: Tensor) -> np.ndarray:
    """Return each row's log-likelihood, which is NaN for a row that lacks its target."""
    if module.schema.target is None:
        return as_array(module.log_likelihood(rows).cpu() + module.schema.log_jacobian(rows))
    scores, known = np.full(len(rows), np.nan), ~rows[:, -module.schema.target_count :].isnan().all(1)
    if known.any():
        scores[known.numpy()] = as_array(module.log_likelihood(rows[known]))
    return scores


def predict(module: can.Regresses, inputs: Tensor, noise: bool) -> tuple[np.ndarray, np.ndarray]:
    mean, std = module.predict(inputs, noise)
    return as_array(mean), as_array(std)


def probabilities(module: can.Classifies, inputs: Tensor) -> np.ndarray:
    return as_array(module.predict_log_proba(inputs).exp())


def predictions(module: can.Regresses | can.Classifies, inputs: Tensor, uncertainty: bool = True) -> pd.DataFrame:
    target = module.schema.columns[-1]
    if not target.categories:
        return _regression_table(cast(can.Regresses, module), inputs, uncertainty)
    chances = probabilities(cast(can.Classifies, module), inputs)
    columns = {"predicted": pd.Series(target.categories).to_numpy()[chances.argmax(1)]}
    spreads = {f"probability_{label}": values for label, values in zip(target.categories, chances.T, strict=True)}
    return pd.DataFrame(columns | (spreads if uncertainty else {})).add_prefix(f"{target.name}_")


def _regression_table(module: can.Regresses, inputs: Tensor, uncertainty: bool) -> pd.DataFrame:
    """Where the distribution is not Gaussian, its standard deviation does not give its limits, so they are added."""
    predictive = module._predictive(inputs)
    mean, std = predictive.mean_and_std()
    columns = {"predicted": mean}
    if uncertainty:
        columns |= {"std": std, "function_std": predictive.mean_and_std(noise=False)[1]}
    if uncertainty and not predictive.is_gaussian:
        columns["lower_95"], columns["upper_95"] = predictive.interval(0.95)
    by_target = (
        pd.DataFrame({f"{target.name}_{name}": as_array(values[:, j]) for name, values in columns.items()})
        for j, target in enumerate(module.schema.targets)
    )
    return reduce(beside, by_target)


def clusters(module: can.Clusters, rows: Tensor, uncertainty: bool = True) -> pd.DataFrame:
    chances = pd.DataFrame(as_array(module.cluster_probabilities(rows)))
    likeliest = chances.idxmax(axis=1).to_frame("cluster")
    return likeliest.join(chances.add_prefix("probability_")) if uncertainty else likeliest


def profiles(module: Any) -> pd.DataFrame:
    """Return a mixture's profiles, with a line for each number and for each level of a category."""
    (places, values), names, columns = module.posterior.profiles(), module.schema.modelled_names, module.schema.columns
    lines = [names[j] + ("" if level is None else f" = {columns[j].categories[level]}") for j, level in places]
    return pd.DataFrame(values.T.cpu().numpy(), lines)


class Forecast(NamedTuple):
    """A forecast, as tables that each have a row for every series and step."""

    keys: pd.DataFrame  # the group and the time
    mean: pd.DataFrame
    std: pd.DataFrame
    lower: pd.DataFrame
    upper: pd.DataFrame


def forecast(
    module: can.Forecasts,
    steps: int,
    rows: Tensor | None = None,
    line: Timeline | None = None,
    inputs: Table | None = None,
    level: float = 0.95,
) -> Forecast:
    """Forecast the steps after the training series, or after `rows`. `inputs` holds their regressors."""
    schema, given = module.schema, None if line is None or rows is None else line.sequences(rows)
    timing = schema.timing if line is None else line.timing
    assert timing is not None
    ahead, z = module._ahead(steps, given, future_inputs(inputs, timing, steps)), norm.ppf(0.5 + level / 2)
    parts = ahead.mean(), ahead.std(), ahead.quantile(-z), ahead.quantile(z)
    mean, std, lower, upper = (_finite(part.flatten(0, 1)) for part in parts)
    mean, lower, upper = (part.clamp(*bounds_of(schema.columns)) for part in (mean, lower, upper))
    means = decode(schema, mean)
    spreads = pd.DataFrame(std.numpy(), columns=schema.value_names).reindex(columns=means.columns, fill_value=0.0)
    return Forecast(future(timing, steps), means, spreads, decode(schema, lower), decode(schema, upper))


def forecast_images(
    module: can.Forecasts, steps: int, rows: Tensor | None, line: Timeline | None, level: float | None = None
) -> list[np.ndarray]:
    """Return the means and standard deviations as (series, steps, ...), and for a `level` the two limits."""
    ahead = module._ahead(steps, None if line is None or rows is None else line.sequences(rows), None)
    limits = [ahead.quantile(side * norm.ppf(0.5 + level / 2)) for side in (-1, 1)] if level else []
    return [as_array(part) for part in (ahead.mean(), ahead.std(), *limits)]


def forecast_table(
    module: can.Forecasts,
    steps: int,
    rows: Tensor | None = None,
    line: Timeline | None = None,
    inputs: Table | None = None,
    uncertainty: bool = True,
) -> pd.DataFrame:
    ahead = forecast(module, steps, rows, line, inputs)
    table = beside(ahead.keys, ahead.mean)
    if not uncertainty:
        return table
    names = [column.name for column in module.schema.columns if column.kind in ("real", "positive", "count")]
    parts = {"std": ahead.std, "lower_95": ahead.lower, "upper_95": ahead.upper}
    by_column = np.stack([part[names].to_numpy(float) for part in parts.values()], 2).reshape(len(table), -1)
    return beside(table, pd.DataFrame(by_column, columns=[f"{name}_{part}" for name in names for part in parts]))


def coefficients(module: can.HasRegressors) -> pd.DataFrame:
    """Return a table with a line for each pair of a series' column and a regressor."""
    mean, std = (part.flatten().cpu().numpy() for part in module._coefficients())
    pairs = pd.MultiIndex.from_product([module.schema.value_names, module.coding.names()], names=["column", "input"])
    return pairs.to_frame(index=False).assign(coefficient=mean, standard_error=std)


def reconstruct(module: can.Autoencodes, rows: Tensor, **options: Any) -> pd.DataFrame | np.ndarray:
    return _as_rows(module, module.reconstruct(rows, **options))


def from_latent(module: can.Autoencodes, z: np.ndarray) -> pd.DataFrame | np.ndarray:
    return _as_rows(module, module.decode(torch.tensor(z)))


def sample(module: can.DrawsRows, n: int, seed: int | None, **options: Any) -> pd.DataFrame | np.ndarray:
    size = getattr(module, "latent_dim", 0)
    cells = 4 * (module.schema.width + size) + (4 * size**2 if module.schema.timing else 0)  # a row's, with its copies
    require_memory(8 * n * cells, module.device, f"A sample of n={n:,} rows", "draw fewer at a time")
    with seeded(seed, module.device):
        rows = _finite(module.sample(n, **options))
    return _as_rows(module, possible(module.schema, rows) if options.get("noise", True) else rows)


def impute_images(module: can.Imputes, images: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return images with their holes filled, and each pixel's standard deviation."""
    shape = module.schema.shape
    is_series = isinstance(images, Sequences)
    pixels = module.schema.flatten(images.steps[images.asked] if is_series else images, torch.float64)
    filled, std = module.impute(images if is_series else pixels)
    filled = filled.to(pixels).reshape(pixels.shape).where(pixels.isnan(), pixels)  # a user's model may round them
    return as_array(filled).reshape(-1, *shape), std.detach().cpu().numpy().reshape(-1, *shape)


def impute(module: can.Imputes, table: Table, rows: Tensor) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the values and spreads of the modelled columns, under the table's own names and index.

    A spread is a standard deviation (of a date, in days), or the probability of the chosen category.
    """
    schema, index = module.schema, table.frame.index
    filled, spread = module.impute(rows)
    names = dict(zip((column.name for column in schema.columns), matched(table, schema), strict=True))
    values = decode(schema, possible(schema, _finite(filled)), index)
    std = spread.detach().cpu().numpy()
    if schema.masks_wild_cells:  # a wild cell was a gap only to the model
        is_masked = [bool(column.bulk or schema.timing) for column in schema.columns]
        is_given = table.frame[list(names.values())].notna().to_numpy() & is_masked
        certain = [float(bool(column.categories)) for column in schema.columns]
        std = np.where(is_given, np.array(certain, std.dtype), std)
    spreads = pd.DataFrame(std, index, list(names))
    for name in (column.name for column in schema.columns if column.logged):  # the log-normal's, beside its median
        spreads[name] = values[name] * np.sqrt(np.expm1(spreads[name] ** 2)) * np.exp(spreads[name] ** 2 / 2)
    for name, constant in schema.constants.items():
        if not (table.named and schema.named):
            same_layout = table.frame.shape[1] == len(schema.names)
            found = table.frame.columns[schema.names.index(name)] if same_layout else None
        else:
            found = table.named_like(name)
        if found is not None:
            names[name], spreads[name] = found, float(isinstance(constant, str))
    return values[list(names)].rename(columns=names), spreads.rename(columns=names)


def fill_gaps(cells: pd.DataFrame, gaps: pd.DataFrame, values: pd.DataFrame) -> pd.DataFrame:
    """Return `cells` with `values` where `gaps` is true. No other cell changes."""
    filled = {}
    for name in values.columns[gaps[values.columns].any()]:
        column, gap = cells[name].copy(), gaps[name].to_numpy()
        guesses = values[name][gap].array if values[name].dtype == column.dtype else values[name].to_numpy()[gap]
        if guesses.dtype.kind == "f" and column.dtype != "str" and floats_would_round(column):
            guesses = rounded_like(guesses, column).array
        elif column.dtype.kind in "iuf" and guesses.dtype.kind == "f":
            column = column if column.dtype.kind == "f" else column.astype(float)
            guesses = np.asarray(guesses, column.dtype.type)
        elif column.dtype.kind == "M" and guesses.dtype.kind == "M":
            guesses = pd.to_datetime(guesses, utc=True).tz_convert(column.dt.tz).as_unit(column.dt.unit)
        try:
            column.iloc[gap] = guesses
        except (TypeError, ValueError):  # its dtype cannot hold them
            column = column.astype(object)
            column.iloc[gap] = values[name].to_numpy(object)[gap]
        filled[name] = column
    return pd.concat([cells.drop(columns=list(filled)), *filled.values()], axis=1).reindex(columns=cells.columns)


def beside(left: pd.DataFrame, right: pd.DataFrame) -> pd.DataFrame:
    """Join two tables side by side. A new column whose name the user has taken gets a trailing underscore."""
    names, taken = [], set(left)
    for name in right:
        while name in taken:
            name += "_"
        names.append(name)
        taken.add(name)
    return pd.concat([left, right.set_axis(names, axis=1).set_axis(left.index)], axis=1)


def _as_rows(module: can.Fitted, rows: Tensor) -> pd.DataFrame | np.ndarray:
    return _finite(rows).numpy() if module.schema.is_image else decode(module.schema, _finite(rows))


def as_array(values: Tensor) -> np.ndarray:
    return _finite(values).numpy()


def _finite(values: Tensor) -> Tensor:
    if not values.sum().isfinite() and not values.isfinite().all():
        row = int((~values.isfinite()).nonzero()[0, 0])
        raise InputError(
            f"The result for data row {row + 1} is not finite: its values are far outside the training data."
        )
    return values.detach().cpu()
