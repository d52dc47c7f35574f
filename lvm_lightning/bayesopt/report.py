"""The report of an optimization: the best value so far, and each parameter's effect."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, MaxNLocator, NullFormatter

from lvm_lightning.bayesopt.optimizer import Optimizer
from lvm_lightning.bayesopt.space import Categorical, Trial
from lvm_lightning.bayesopt.surrogate import Surrogate
from lvm_lightning.core.reports.page import write_page
from lvm_lightning.core.reports.section import COLOURS, Section, short, style

_ACROSS = 3


def summary_of(optimizer: Optimizer, rows: Sequence[int], objective: str) -> list[str]:
    trials = optimizer.trials
    done, pending = sum(t.succeeded for t in trials), sum(t.value is None for t in trials)
    lines = [f"Experiments: {done} with a result, {len(trials) - done - pending} failed, {pending} pending."]
    if limits := optimizer._constraints:
        stated, unknown = "; ".join(f"{name} {ends}" for name, ends in limits.items()), ""
        if lacking := sum(trial.succeeded and len(trial.outcomes) < len(limits) for trial in trials):
            unknown = f", and {lacking} lack a measurement to tell"
        lines.append(f"Constraints: {stated}. Of the results, {sum(map(limits.are_met, trials))} meet them{unknown}.")
    if any(map(limits.are_met, trials)):
        best = optimizer.best
        settings = ", ".join(f"{name} {_text(value)}" for name, value in best.params.items())
        allowing = ", allowing for noise" if optimizer._noisy else ""
        lines.append(
            f"Best so far{allowing}: row {rows[trials.index(best)]}, {objective} {best.value:.6g} at {settings}."
        )
    return lines


def trial_table(trials: Sequence[Trial], rows: Sequence[int], objective: str) -> pd.DataFrame:
    results = ["pending" if t.value is None else _text(t.value) if t.succeeded else "failed" for t in trials]
    lines = [[row, *map(_text, t.params.values()), value] for row, t, value in zip(rows, trials, results, strict=True)]
    outcomes = pd.DataFrame([{name: _text(value) for name, value in t.outcomes.items()} for t in trials]).fillna("")
    return pd.concat([pd.DataFrame(lines, columns=["row", *trials[0].params, objective]), outcomes], axis=1)


def write_optimization(
    path: Path, optimizer: Optimizer, rows: Sequence[int], objective: str, summary: list[str]
) -> None:
    shown = []
    with style():
        if any(trial.succeeded for trial in optimizer.trials):
            shown.append(_progress(optimizer, rows, objective))
        if (model := optimizer._model()) is not None and model.is_feasible.any():
            shown.append(_effects(optimizer, model, objective))
    shown.append(Section("trials", "Experiments", table=trial_table(optimizer.trials, rows, objective)))
    write_page(path, "optimization", objective=objective, summary=summary, sections=shown)


def _text(value: object) -> str:
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def _progress(optimizer: Optimizer, rows: Sequence[int], objective: str) -> Section:
    values = pd.Series([trial.value for trial in optimizer.trials], rows, float)
    failed = [row for row, t in zip(rows, optimizer.trials, strict=True) if t.value is not None and not t.succeeded]
    figure, sign, values = Figure((7, 2.8)), optimizer._sign, values.dropna()
    axes = figure.subplots()
    met = pd.Series(map(optimizer._constraints.are_met, optimizer.trials), rows)[values.index]
    axes.step(values.index, sign * (sign * values.where(met)).cummin().ffill(), where="post", label="best so far")
    axes.plot(values[met], "o", markersize=4, color=COLOURS[7], label="result")
    if not met.all():
        axes.plot(values[~met], "o", markersize=4, color=COLOURS[1], fillstyle="none", label="constraints not met")
    if failed:
        along_axis = axes.get_xaxis_transform()
        axes.plot(failed, [0.03] * len(failed), "x", color=COLOURS[3], transform=along_axis, label="failed")
    axes.set(xlabel="row", ylabel=short(objective))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside right upper")
    return Section("progress", "Best value so far", "The results in the order of the file.", figure)


def effect(optimizer: Optimizer, model: Surrogate, best: Trial, j: int) -> pd.DataFrame:
    """Return the expected value and a 95% band, along parameter j with the others as in the best trial."""
    space = optimizer._space
    line = space.along(space.points([best])[0], j, 100)
    mean, std = model.predict(line, held_mean=False)
    levels = optimizer._sign * model.in_own_units(torch.column_stack([mean - 1.96 * std, mean, mean + 1.96 * std]))
    settings = [list(space.params(point).values())[j] for point in line]
    return pd.DataFrame(
        np.sort(levels.numpy()), ["None" if each is None else each for each in settings], ["low", "expected", "high"]
    )


def _effects(optimizer: Optimizer, model: Surrogate, objective: str) -> Section:
    dimensions, best = optimizer._space.dimensions, optimizer.best
    across = min(_ACROSS, len(dimensions))
    figure = Figure((7.4, 2.3 * -(-len(dimensions) // across)))
    panels = figure.subplots(-(-len(dimensions) // across), across, sharey=True, squeeze=False)
    for j, ((name, dimension), axes) in enumerate(zip(dimensions.items(), panels.flat, strict=False)):
        curve, tried = effect(optimizer, model, best, j), [trial.params[name] for trial in model.successes]
        if isinstance(dimension, Categorical):
            reach = curve["expected"] - curve["low"], curve["high"] - curve["expected"]
            axes.errorbar(range(len(curve)), curve["expected"], reach, fmt="s", markersize=5)
            slant = {"rotation": 35, "ha": "right"} if sum(len(str(c)) + 2 for c in curve.index) > 28 else {}
            axes.set_xticks(range(len(curve)), [short(choice, 16) for choice in curve.index], **slant)
            axes.set_xlim(-0.5, len(curve) - 0.5)
            tried = [dimension.choices.index(choice) + 0.15 for choice in tried]
        else:
            axes.plot(curve["expected"])
            axes.fill_between(curve.index, curve["low"], curve["high"], alpha=0.18, linewidth=0)
            if dimension.log:  # its usual labels are TeX, which is switched off
                axes.set_xscale("log")
                axes.xaxis.set(major_formatter=FormatStrFormatter("%g"), minor_formatter=NullFormatter())
        axes.plot(tried, [trial.value for trial in optimizer.trials if trial.succeeded], ".", color="0.6", zorder=0)
        axes.set(xlabel=short(name), ylabel=short(objective) * (j % across == 0))
    for axes in panels.flat[len(dimensions) :]:
        axes.remove()
    caption = (
        "What the model expects, with a 95% band, as one parameter changes and the others stay as in the best "
        "experiment. The dots are all results, whatever their other settings."
    )
    return Section("effects", "Each parameter's effect", caption, figure)
