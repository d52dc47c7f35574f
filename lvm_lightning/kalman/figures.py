"""Figures of a state-space model."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lvm_lightning.core import tasks
from lvm_lightning.core.reports.section import COLOURS, SECTIONS, Section, short
from lvm_lightning.core.reports.summary import PARTS
from lvm_lightning.data.series.timeline import keys_of
from lvm_lightning.data.splits.parts import Splits
from lvm_lightning.data.text import counted
from lvm_lightning.kalman.diagnostics import rolling_record
from lvm_lightning.kalman.fitted import CellPredictive, FittedSystem
from lvm_lightning.kalman.inference import GaussianStates
from lvm_lightning.kalman.module import StateSpaceModule
from lvm_lightning.kalman.steps import Steps
from lvm_lightning.kalman.submodels import joined, side_by_side
from lvm_lightning.linear.component_figures import hinton

_PANELS = 6
_DRAWN_LOADINGS = 32
_SHOWN_STEPS = 5000
_LISTED_STEPS = 100_000
_LISTED_CELLS = 200_000  # of a forecast
_LAGS = 30


@SECTIONS.named("kalman")
def kalman_sections(module: StateSpaceModule, splits: Splits) -> Iterator[Section]:
    assert splits.train.sequences and module.schema.timing
    steps, timing = module._steps(splits.train.sequences)[0], module.schema.timing
    length = steps.lengths[0]
    shown = slice(max(0, length - _SHOWN_STEPS), length)
    later = splits.shown.sequences if splits.shown.sequences and _continues(splits) else splits.train.sequences
    ahead = max(later.lengths()[0] - length, min(length, _SHOWN_STEPS) // 5, 3)
    future = None
    if later.inputs is not None:  # a forecast reaches only as far as the inputs are known
        ahead = later.lengths()[0] - length
        future = later.inputs[length : length + ahead].expand(len(steps.lengths), -1, -1)
    for reach in module.submodels.first.estimate.system.reach().values():  # or as far as a matrix that varies
        ahead = min(ahead, reach - max(steps.lengths))
        future = None if future is None else future[:, :ahead]
    offsets = np.arange(shown.start + 1 - length, ahead + 1)
    times = keys_of(timing, np.zeros_like(offsets), offsets).iloc[:, -1]
    is_quarterly = timing.clock.unit == "quarter"
    times = (pd.PeriodIndex(times, freq="Q").to_timestamp() if is_quarterly else pd.Index(times)).values
    which = " The first series is shown." if len(timing.groups) > 1 else ""
    signal = module._signal(steps, True, shown)
    data = later.steps[shown.start : later.lengths()[0]].cpu().numpy()
    yield _series(module, times, data, signal, module._ahead(ahead, inputs=future) if ahead else None, which)
    if "rolling_horizon" in module.fit_statistics:
        yield from _rolling(module, splits)
    if timing.inputs:
        caption = "What one unit of an input, or a category over its reference, adds to a column"
        caption += ", or to its logarithm where that is modelled." if _has_logarithms(module) else "."
        yield Section("coefficients", "Coefficients", caption, table=tasks.coefficients(module))
    yield _states(module, steps, times, shown, which)
    yield _parameters(module, steps)
    yield _autocorrelation(module, steps)


def _has_logarithms(module: StateSpaceModule) -> bool:
    return any(model.logged.any() for model in module.submodels.estimates())


def _continues(splits: Splits) -> bool:
    """Say whether the held-out steps follow the training ones, and are not a file of other series."""
    train, later = splits.train.sequences, splits.shown.sequences
    assert train and later
    length = train.lengths()[0]
    return later.lengths()[0] >= length and later.steps[:length].nan_to_num().equal(train.steps[:length].nan_to_num())


def panels_for(names: list[str], height: float) -> tuple[Figure, list[Axes]]:
    figure = Figure((7.5, 0.7 + max(2.4, height * len(names))))
    panels = list(figure.subplots(len(names), sharex=True, squeeze=False)[:, 0])
    for axes, name in zip(panels, names, strict=True):
        axes.set_title(short(name, 60), loc="left")
    return figure, panels


def draw_band(axes: Axes, times: np.ndarray, center: np.ndarray, bands: list, colour: str, label: str) -> None:
    for lower, upper in bands:
        axes.fill_between(times, lower, upper, color=colour, alpha=0.2, linewidth=0)
    axes.plot(times, center, color=colour, linewidth=1, label=label)


def _series(
    module: StateSpaceModule,
    times: np.ndarray,
    x: np.ndarray,
    signal: CellPredictive,
    ahead: CellPredictive | None,
    which: str,
) -> Section:
    past = len(signal.location)
    figure, panels = panels_for(module.schema.value_names[:_PANELS], 1.5)
    signal, ahead = signal.of_columns(slice(_PANELS)), ahead and ahead.of_columns(slice(_PANELS))
    band = [signal.quantile(z).cpu().numpy() for z in (0, -1.96, 1.96)]
    fans = [[ahead.quantile(side)[0].cpu().numpy() for side in (-z, z)] for z in (0.674, 1.282, 1.96) if ahead]
    forecast = ahead.mean()[0].cpu().numpy() if ahead else x[:0]
    for j, axes in enumerate(panels):
        smoothed = [line[:, j] for line in band]
        draw_band(axes, times[:past], smoothed[0], [smoothed[1:]], COLOURS[0], "smoothed")
        if ahead is not None:
            fan = [[limit[:, j] for limit in limits] for limits in fans]
            draw_band(axes, times[past:], forecast[:, j], fan, COLOURS[1], "forecast")
        size = 5 if past < 500 else 1
        axes.scatter(times[: len(x)], x[:, j], s=size, color="#1f2933", linewidths=0, label="data")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper right", ncols=3)
    caption = "The signal with its 95% band"
    caption += (
        ", then the forecast with its 50, 80 and 95% bands."
        if ahead
        else ". A forecast needs the future's inputs and matrices."
    )
    caption += which + (f" The first {_PANELS} columns are shown." if module.schema.width > _PANELS else "")
    lines = (len(times) - past) * len(module.submodels.first.estimate.ends.mean)
    is_listed = ahead is not None and not module.coding.inputs and lines * module.schema.width <= _LISTED_CELLS
    table = tasks.forecast_table(module, len(times) - past) if is_listed else None
    return Section("forecast", "Series and forecasts", caption, figure, table, table_on_page=False)


def _rolling(module: StateSpaceModule, splits: Splits) -> Iterator[Section]:
    lines = []
    for name, part in splits.parts.items():
        if (record := rolling_record(module, name, part)) is not None:
            (rmse, naive_rmse), (coverage, naive_coverage) = (field.cpu().numpy() for field in record)
            figures = {"RMSE": rmse, "naive RMSE": naive_rmse, "coverage": coverage, "naive coverage": naive_coverage}
            lines.append(pd.DataFrame({"part": PARTS[name], "column": module.schema.value_names} | figures))
    season, horizon = module.fit_statistics["naive_season"], module.fit_statistics["rolling_horizon"]
    caption = (
        f"From many origins, the next {horizon} steps are forecast from the past alone, by the model and by the "
        f"seasonal naive rule, which repeats the last {counted(season, 'value')}. Coverage is that of the 95% "
        "intervals. The training figures are of the series' later half, by one set of parameters that has seen it."
    )
    if lines:
        yield Section("rolling_origin", "Rolling-origin forecasts", caption, table=pd.concat(lines, ignore_index=True))


def _views(module: StateSpaceModule) -> dict[str, np.ndarray]:
    """Return the sums of states to draw. A season's waves are shown as their sum."""
    views: dict[str, list[int]] = {}
    names, start = module.latent_names, 0
    for column, parts in zip(module.schema.value_names, module._parts, strict=False):
        for part in parts:
            for j in range(start, start + (1 if part.is_wave else len(part.states))):
                views.setdefault(f"{column} season" if part.is_wave else names[j], []).append(j)
            start += len(part.states)
    return {name: np.array(at) for name, at in (views or {name: [j] for j, name in enumerate(names)}).items()}


def _states(module: StateSpaceModule, steps: Steps, times: np.ndarray, shown: slice, which: str) -> Section:
    names, views = module.latent_names, _views(module)
    states = [
        part.states(partial(FittedSystem.states, steps=own, smooths=True), True)
        for part, own in module.submodels.with_columns(steps)
    ]
    first = side_by_side([GaussianStates(own.mean[shown], own.covariance[shown]) for own in states[:_PANELS]])
    mean, covariance = (part.cpu().numpy() for part in first)
    figure, panels = panels_for(list(views)[:_PANELS], 1.2)
    for axes, at in zip(panels, views.values(), strict=False):
        center, reach = mean[:, at].sum(1), 1.96 * np.sqrt(covariance[:, at[:, None], at].sum((1, 2)).clip(0))
        draw_band(axes, times[: len(center)], center, [(center - reach, center + reach)], COLOURS[0], "")
    table = None
    if len(steps.x) <= _LISTED_STEPS and module.schema.timing:
        keys = keys_of(module.schema.timing, _series_of(steps), (steps.places() + 1 - steps.sizes()).numpy())
        smoothed = zip(*((own.mean.cpu().numpy(), own.std().cpu().numpy()) for own in states), strict=True)
        means, stds = (pd.DataFrame(np.hstack(values), columns=names) for values in smoothed)
        table = tasks.beside(tasks.beside(keys, means), stds.add_suffix("_std"))
    which += " The states are those of the logarithm, where that is modelled." if _has_logarithms(module) else ""
    which += " They are for inputs at their training mean." if module.coding.inputs else ""
    return Section("states", "States", f"Smoothed, with 95% bands.{which}", figure, table, table_on_page=False)


def _series_of(steps: Steps) -> np.ndarray:
    return np.repeat(np.arange(len(steps.lengths)), steps.lengths)


def _parameters(module: StateSpaceModule, steps: Steps) -> Section:
    system, columns = (
        joined([model.system for model in module.submodels.estimates()]).typical(),
        module.schema.value_names,
    )
    C, noise, states = system.C.cpu().numpy(), system.noise_variance.cpu().numpy(), module.latent_names
    if module.structures:
        names = [f"{column} noise" for column in columns] + states
        table = pd.DataFrame({"of": names, "variance": np.append(noise, system.Q.diagonal().cpu().numpy())})
        return Section("variances", "Variances", "Of the observation noise, and of each state's step.", table=table)
    table = pd.DataFrame(C, columns=states).assign(offset=system.offset.cpu().numpy(), noise_variance=noise)
    table.insert(0, "column", columns)
    scaled = C / np.nanstd(steps.on_scale(module.submodels.log_range()).x.cpu().numpy(), 0).clip(1e-300)[:, None]
    caption = "How far a state moves each column: drawn in the column's standard deviations, listed in its own units."
    if is_wide := len(columns) > _DRAWN_LOADINGS:
        caption += f" The first {_DRAWN_LOADINGS} columns are drawn."
    figure = hinton(scaled[:_DRAWN_LOADINGS], columns[:_DRAWN_LOADINGS], states)
    return Section("loadings", "Loadings", caption, figure, table, table_on_page=not is_wide)


def _one_step_errors(model: FittedSystem, steps: Steps) -> np.ndarray:
    posterior = model.posterior(steps)
    mean, variance = posterior.signal(posterior.predicted_columns())
    errors = (posterior.x - mean) / (variance + posterior.system.noise_variance).sqrt()
    is_vague = variance > 1e6 * variance.median(0).values  # a diffuse start predicts nothing
    return errors.where(~is_vague, np.nan).cpu().numpy()


def _autocorrelation(module: StateSpaceModule, steps: Steps) -> Section:
    errors = np.hstack([_one_step_errors(part.estimate, own) for part, own in module.submodels.with_columns(steps)])
    series, season = _series_of(steps), max((own.season or 0 for own in module.structures), default=0)
    counts = np.isfinite(errors).sum(0).clip(1)
    errors = np.nan_to_num(errors - np.nansum(errors, 0) / counts)
    lags = np.arange(1, 1 + max(1, min(max(_LAGS, int(season) + 2), max(steps.lengths) // 3)))
    products = [(series[lag:] == series[:-lag]) @ (errors[lag:] * errors[:-lag]) for lag in lags]
    table = pd.DataFrame(np.array(products) / (errors**2).sum(0).clip(1e-300), columns=module.schema.value_names)
    figure, panels = panels_for(module.schema.value_names[:_PANELS], 1.0)
    for j, axes in enumerate(panels):
        axes.axhspan(-1.96 / counts[j] ** 0.5, 1.96 / counts[j] ** 0.5, color="#e4e7eb", linewidth=0)
        axes.bar(lags, table.iloc[:, j], 0.5)
    panels[-1].set_xlabel("lag, in steps")
    caption = "Of the one-step errors. Bars well outside the grey band show structure that the model misses."
    table = tasks.beside(pd.DataFrame({"lag": lags}), table)
    return Section("autocorrelation", "Autocorrelation", caption, figure, table, table_on_page=False)
