"""Figures of an autoencoder of series."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor

from lvm_lightning.core.reports.images import picture_grid
from lvm_lightning.core.reports.section import COLOURS, SECTIONS, Section
from lvm_lightning.data.series.sequences import Sequences
from lvm_lightning.data.splits.parts import Splits
from lvm_lightning.kalman.figures import draw_band, panels_for
from lvm_lightning.sequence_vae.gp_dynamics import GPDynamics
from lvm_lightning.sequence_vae.module import SequenceVAEModule

_PATHS, _PANELS, _SHOWN_STEPS, _FRAMES = 5, 4, 150, 14
_INK = "#1f2933"


@SECTIONS.named("sequence_vae")
def sequence_sections(module: SequenceVAEModule, splits: Splits) -> Iterator[Section]:
    whole = splits.shown.sequences
    assert whole is not None
    stops = np.cumsum(lengths := whole.lengths()).tolist()
    longest = sorted(range(len(lengths)), key=lambda j: -min(lengths[j], _SHOWN_STEPS))[:_PATHS]
    shown = [_piece(whole, slice(stops[j] - min(lengths[j], _SHOWN_STEPS), stops[j])) for j in longest]
    yield _paths(module, shown)
    if len(shown[0].steps) >= 4:
        yield from (_frames if module.schema.is_image else _curves)(module, shown[0])
    if isinstance(module.prior, GPDynamics):
        table = pd.DataFrame({"dimension": _names(module), "kernel": module.prior.written_kernels()})
        yield Section("kernels", "Kernels", "Lengthscales and periods are in steps.", table=table)


def _names(module: SequenceVAEModule) -> list[str]:
    return [f"z{j + 1}" for j in range(module.latent_dim)]


def _piece(series: Sequences, at: slice) -> Sequences:
    positions = torch.arange(len(steps := series.steps[at]))
    return Sequences(steps, positions == 0, positions, times=None if series.times is None else series.times[at])


def _without(series: Sequences, at: slice) -> Sequences:
    steps = series.steps.clone()
    steps[at] = torch.nan
    return replace(series, steps=steps)


def _paths(module: SequenceVAEModule, shown: list[Sequences]) -> Section:
    paths = [[part.cpu().numpy() for part in module.embed(series)] for series in shown]
    means, stds = map(np.concatenate, zip(*paths, strict=True))
    order = np.argsort(-means.var(0) / np.square(stds).mean(0))[:3]
    figure, names, times = Figure((7.5, 3.4)), _names(module), shown[0].clock_times().numpy()
    plane, in_time = figure.subplots(1, 2, width_ratios=[2, 3])
    for (mean, _), series, colour in zip(paths, shown, COLOURS, strict=False):
        x = mean[:, order[0]] if len(order) > 1 else series.clock_times().numpy()
        y = mean[:, order[min(1, len(order) - 1)]]
        plane.plot(x, y, color=colour, linewidth=0.8, marker="o", markersize=4, markevery=[-1])
    plane.set(xlabel=names[order[0]] if len(order) > 1 else "step", ylabel=names[order[min(1, len(order) - 1)]])
    for j, colour in zip(order, COLOURS[_PATHS:], strict=False):
        mean, std = (part[:, j] for part in paths[0])
        draw_band(in_time, times, mean, [(mean - 1.96 * std, mean + 1.96 * std)], colour, names[j])
    in_time.set_xlabel("step")
    figure.legend(loc="outside upper right", ncols=3)
    caption = (
        "On the left, some series in the dimensions that the data decide best, each with a dot at its end. On the "
        "right, the first of them through time, with 95% bands."
    )
    return Section("paths", "Paths in the latent space", caption, figure)


def _curves(module: SequenceVAEModule, series: Sequences) -> Iterator[Section]:
    length, times, data = len(series.steps), series.clock_times().numpy(), series.steps.numpy()
    columns = [j for j, column in enumerate(module.schema.columns) if not column.categories][:_PANELS]
    if not columns:
        return
    names, ahead = [module.schema.value_names[j] for j in columns], max(1, min(length // 4, 24))
    which = f" The first {len(columns)} columns of numbers are shown." if len(columns) < module.schema.width else ""

    def panels(at: np.ndarray, mean: Tensor, bands: list[list[Tensor]], label: str, hidden: slice) -> Figure:
        figure, axes = panels_for(names, 1.2)
        is_hidden = np.isin(np.arange(length), np.arange(length)[hidden])
        for own, j in zip(axes, columns, strict=True):
            limits = [[limit[:, j].cpu().numpy() for limit in band] for band in bands]
            draw_band(own, at, mean[:, j].cpu().numpy(), limits, COLOURS[label == "forecast"], label)
            own.scatter(times[~is_hidden], data[~is_hidden, j], s=7, color=_INK, linewidths=0, label="given")
            own.scatter(
                times[is_hidden], data[is_hidden, j], s=12, color=COLOURS[3], marker="x", linewidths=0.8, label="hidden"
            )
        axes[-1].set_xlabel("step")
        figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper right", ncols=3)
        return figure

    hidden = slice(length // 2, length // 2 + max(1, min(length // 8, 8)))
    mean, std = module.impute(_without(series, hidden))
    figure = panels(times, mean, [[mean - 1.96 * std, mean + 1.96 * std]], "filled", hidden)
    caption = "A series with its gaps filled, and their 95% bands. One more stretch was hidden for this figure."
    yield Section("gaps", "Filled gaps", caption + which, figure)

    past = length - ahead
    steps = max(1, min(4 * ahead, round(times[-1] - times[past - 1])))
    cells = module._ahead(steps, _piece(series, slice(past)))
    fan = [[cells.quantile(side)[0] for side in (-z, z)] for z in (0.674, 1.96)]
    figure = panels(times[past - 1] + np.arange(1, steps + 1), cells.mean()[0], fan, "forecast", slice(past, None))
    yield Section("forecast", "Forecast", "From the steps before it, with 50 and 95% bands." + which, figure)


def _frames(module: SequenceVAEModule, series: Sequences) -> Iterator[Section]:
    as_shown, count = module.schema.as_shown, min(_FRAMES, len(series.steps))
    black, white = module.schema.pixel_range
    gappy = _without(series, slice(-(count // 2) - 1, -(count // 2) + 1))
    filled, std = (part[-count:].cpu() for part in module.impute(gappy))
    rows = [
        as_shown(series.steps[-count:]),
        as_shown(gappy.steps[-count:]),
        as_shown(filled),
        2 * std / (white - black),
    ]
    caption = (
        "From the top: a series' last steps, with missing ones in grey; the same with two more hidden; that filled; "
        "and the standard deviation, where white is half the range."
    )
    yield Section("gaps", "Filled gaps", caption, picture_grid(torch.cat(rows), count))
    count = min(count, len(series.steps) // 2)
    mean = module.forecast(count, _piece(series, slice(len(series.steps) - count)))[0][0]
    grid = picture_grid(torch.cat([as_shown(series.steps[-count:]), as_shown(mean)]), count)
    yield Section(
        "forecast", "Forecast", "Steps above, and below their forecast from the steps before all of them.", grid
    )
