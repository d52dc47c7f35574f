"""Figures of a state-space model."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lvm_lightning.data.series.timeline import keys_of
from lvm_lightning.data.splits.parts import Splits
from lvm_lightning.functional.kalman.inference import Gaussian, Posterior
from lvm_lightning.models import StateSpaceModule
from lvm_lightning.models.diagnostics.kalman import rolling_record
from lvm_lightning.nn.series_coding import Predictive
from lvm_lightning.reports.exhibit import COLOURS, EXHIBITS, Exhibit, short
from lvm_lightning.reports.linear import hinton
from lvm_lightning.reports.summary import PARTS
from lvm_lightning.training import tasks

_PANELS = 6
_SHOWN_STEPS = 5000
_LISTED_STEPS = 100_000
_LAGS = 30


@EXHIBITS.named("kalman")
def kalman_exhibits(module: StateSpaceModule, splits: Splits) -> Iterator[Exhibit]:
    assert splits.train.sequences and module.schema.timing
    (posterior, steps, _), timing = module._posterior(splits.train.sequences), module.schema.timing
    length = posterior.lengths[0]
    shown = slice(max(0, length - _SHOWN_STEPS), length)
    later = splits.shown.sequences if splits.shown.sequences and _continues(splits) else splits.train.sequences
    ahead = max(later.lengths()[0] - length, min(length, _SHOWN_STEPS) // 5, 3)
    future = None
    if later.inputs is not None:  # a forecast reaches only as far as the inputs are known
        ahead = later.lengths()[0] - length
        future = later.inputs[length : length + ahead].expand(len(posterior.lengths), -1, -1)
    offsets = np.arange(shown.start + 1 - length, ahead + 1)
    times = keys_of(timing, np.zeros_like(offsets), offsets).iloc[:, -1]
    is_quarterly = timing.clock.unit == "quarter"
    times = (pd.PeriodIndex(times, freq="Q").to_timestamp() if is_quarterly else pd.Index(times)).values
    which = " The first series is shown." if len(timing.groups) > 1 else ""
    states = Gaussian(*(part[shown] for part in posterior.smoothed))
    signal = module._predictive(steps, *posterior.signal(posterior.smoothed_columns))
    signal = signal._replace(location=signal.location[shown], variance=signal.variance[shown])
    data = later.steps[shown.start : later.lengths()[0]].cpu().numpy()
    yield _series(module, times, data, signal, module._ahead(ahead, inputs=future) if ahead else None, which)
    if "rolling_horizon" in module.fit_statistics:
        yield from _rolling(module, splits)
    if timing.inputs:
        caption = "What one unit of an input, or a category over its reference, adds to a column"
        caption += ", or to its logarithm where that is modelled." if module.coding.logged.any() else "."
        yield Exhibit("coefficients", "Coefficients", caption, table=tasks.coefficients(module))
    yield _states(module, posterior, times[: len(states.mean)], states, which)
    yield _parameters(module)
    yield _autocorrelation(module, posterior)


def _continues(splits: Splits) -> bool:
    """Say whether the held-out steps follow the training ones, and are not a file of other series."""
    train, later = splits.train.sequences, splits.shown.sequences
    assert train and later
    length = train.lengths()[0]
    return later.lengths()[0] >= length and later.steps[:length].nan_to_num().equal(train.steps[:length].nan_to_num())


def _panels(names: list[str], height: float) -> tuple[Figure, list[Axes]]:
    figure = Figure((7.5, 0.7 + max(2.4, height * len(names))))
    panels = list(figure.subplots(len(names), sharex=True, squeeze=False)[:, 0])
    for axes, name in zip(panels, names, strict=True):
        axes.set_title(short(name, 60), loc="left")
    return figure, panels


def _band(axes: Axes, times: np.ndarray, center: np.ndarray, bands: list, colour: str, label: str) -> None:
    for lower, upper in bands:
        axes.fill_between(times, lower, upper, color=colour, alpha=0.2, linewidth=0)
    axes.plot(times, center, color=colour, linewidth=1, label=label)


def _series(
    module: StateSpaceModule, times: np.ndarray, x: np.ndarray, signal: Predictive, ahead: Predictive | None, which: str
) -> Exhibit:
    past = len(signal.location)
    figure, panels = _panels(module.schema.value_names[:_PANELS], 1.5)
    for j, axes in enumerate(panels):
        smoothed = [signal.quantile(z)[:, j].cpu().numpy() for z in (0, -1.96, 1.96)]
        _band(axes, times[:past], smoothed[0], [smoothed[1:]], COLOURS[0], "smoothed")
        if ahead is not None:
            fan = [[ahead.quantile(side)[0, :, j].cpu().numpy() for side in (-z, z)] for z in (0.674, 1.282, 1.96)]
            _band(axes, times[past:], ahead.mean()[0, :, j].cpu().numpy(), fan, COLOURS[1], "forecast")
        size = 5 if past < 500 else 1
        axes.scatter(times[: len(x)], x[:, j], s=size, color="#1f2933", linewidths=0, label="data")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper right", ncols=3)
    caption = "The signal with its 95% band"
    caption += ", then the forecast with its 50, 80 and 95% bands." if ahead else ". A forecast needs future inputs."
    caption += which + f" The first {_PANELS} columns are shown." * (module.schema.width > _PANELS)
    is_listed = not module.coding.inputs and (len(times) - past) * len(module.system.end_mean) <= _LISTED_STEPS
    table = tasks.forecast_table(module, len(times) - past) if is_listed else None
    return Exhibit("forecast", "Series and forecasts", caption, figure, table, table_on_page=False)


def _rolling(module: StateSpaceModule, splits: Splits) -> Iterator[Exhibit]:
    lines = []
    for name, part in splits.parts.items():
        if (record := rolling_record(module, name, part)) is not None:
            (rmse, naive_rmse), (coverage, naive_coverage) = (field.cpu().numpy() for field in record)
            figures = {"RMSE": rmse, "naive RMSE": naive_rmse, "coverage": coverage, "naive coverage": naive_coverage}
            lines.append(pd.DataFrame({"part": PARTS[name], "column": module.schema.value_names} | figures))
    season, horizon = module.fit_statistics["naive_season"], module.fit_statistics["rolling_horizon"]
    caption = (
        f"From many origins, the next {horizon} steps are forecast from the past alone, by the model and by the "
        f"seasonal naive rule, which repeats the last {season} value(s). Coverage is that of the 95% intervals. The "
        "training figures are of the series' later half, with parameters that have seen it."
    )
    if lines:
        yield Exhibit("rolling_origin", "Rolling-origin forecasts", caption, table=pd.concat(lines, ignore_index=True))


def _states(module: StateSpaceModule, posterior: Posterior, times: np.ndarray, states: Gaussian, which: str) -> Exhibit:
    names, (mean, covariance) = module._latent_names(), (part.cpu().numpy() for part in states)
    views = dict(zip(names, np.eye(len(names)), strict=True))
    if module.season:  # its waves are shown as their sum
        is_wave = np.tile([part.is_wave for part in module._parts or () for _ in part.states], module.schema.width)
        seasons = zip(module.schema.value_names, module.system.get().C.cpu().numpy() * is_wave, strict=True)
        views = {name: view for name, view in views.items() if not view @ is_wave}
        views |= {f"{name} season": view for name, view in seasons}
        views = dict(sorted(views.items(), key=lambda item: item[1].argmax()))
    figure, panels = _panels(list(views)[:_PANELS], 1.2)
    for axes, view in zip(panels, views.values(), strict=False):
        center, reach = mean @ view, 1.96 * np.sqrt((view @ covariance @ view).clip(0))
        _band(axes, times, center, [(center - reach, center + reach)], COLOURS[0], "")
    table = None
    if len(posterior.x) <= _LISTED_STEPS and module.schema.timing:
        offsets = np.concatenate([np.arange(1 - length, 1) for length in posterior.lengths])
        keys = keys_of(module.schema.timing, posterior.series.cpu().numpy(), offsets)
        smoothed = posterior.smoothed.mean, posterior.smoothed.std()
        means, stds = (pd.DataFrame(values.cpu().numpy(), columns=names) for values in smoothed)
        table = tasks.beside(tasks.beside(keys, means), stds.add_suffix("_std"))
    which += " The states are those of the logarithm, where that is modelled." * bool(module.coding.logged.any())
    which += " They are for inputs at their training mean." * bool(module.coding.inputs)
    return Exhibit("states", "States", f"Smoothed, with 95% bands.{which}", figure, table, table_on_page=False)


def _parameters(module: StateSpaceModule) -> Exhibit:
    system, columns, states = module.system.get(), module.schema.value_names, module._latent_names()
    C, noise = system.C.cpu().numpy(), system.R.diagonal().cpu().numpy()
    if module.structure != "dynamic_factor":
        names = [f"{column} noise" for column in columns] + states
        table = pd.DataFrame({"of": names, "variance": np.append(noise, system.Q.diagonal().cpu().numpy())})
        return Exhibit("variances", "Variances", "Of the observation noise, and of each state's step.", table=table)
    table = pd.DataFrame(C, columns=states).assign(offset=system.offset.cpu().numpy(), noise_variance=noise)
    table.insert(0, "column", columns)
    scaled = C / np.array([column.scale for column in module.schema.columns])[:, None]
    caption = "How far a state moves each column: drawn in the column's standard deviations, listed in its own units."
    return Exhibit("loadings", "Loadings", caption, hinton(scaled, columns, states), table)


def _autocorrelation(module: StateSpaceModule, posterior: Posterior) -> Exhibit:
    system = module.system.get()
    mean, variance = posterior.signal(posterior.predicted_columns())
    errors = ((posterior.x - mean) / (variance + system.R.diagonal()).sqrt()).cpu().numpy()
    series = posterior.series.cpu().numpy()
    errors[(variance > 1e6 * variance.median(0).values).cpu().numpy()] = np.nan  # a diffuse start predicts nothing
    counts = np.isfinite(errors).sum(0).clip(1)
    errors = np.nan_to_num(errors - np.nansum(errors, 0) / counts)
    lags = np.arange(1, 1 + max(1, min(max(_LAGS, int(module.season or 0) + 2), max(posterior.lengths) // 3)))
    products = [(series[lag:] == series[:-lag]) @ (errors[lag:] * errors[:-lag]) for lag in lags]
    table = pd.DataFrame(np.array(products) / (errors**2).sum(0).clip(1e-300), columns=module.schema.value_names)
    figure, panels = _panels(module.schema.value_names[:_PANELS], 1.0)
    for j, axes in enumerate(panels):
        axes.axhspan(-1.96 / counts[j] ** 0.5, 1.96 / counts[j] ** 0.5, color="#e4e7eb", linewidth=0)
        axes.bar(lags, table.iloc[:, j], 0.5)
    panels[-1].set_xlabel("lag, in steps")
    caption = "Of the one-step errors. Bars well outside the grey band show structure that the model misses."
    table = tasks.beside(pd.DataFrame({"lag": lags}), table)
    return Exhibit("autocorrelation", "Autocorrelation", caption, figure, table, table_on_page=False)
