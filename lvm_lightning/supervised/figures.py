"""Figures of the models that predict a target."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor

from lvm_lightning.core import tasks
from lvm_lightning.core.abilities import most_scored_training_rows
from lvm_lightning.core.reports.common import LISTED_ROWS, PLOTTED_ROWS, can_list, listing
from lvm_lightning.core.reports.section import COLOURS, SECTIONS, Section, short
from lvm_lightning.core.reports.summary import PARTS
from lvm_lightning.data.columns.encoding import decode
from lvm_lightning.data.schema import Schema
from lvm_lightning.data.splits.parts import Splits
from lvm_lightning.data.statistics.sampling import thin
from lvm_lightning.supervised.base import Classifier, Regressor
from lvm_lightning.supervised.mixture import AnyPredictive

_BARS = 25
_PANELS = 6  # targets
_CALIBRATED_ROWS = 20_000
_SHUFFLED_INPUTS = 100
_FLATTERING = "Training rows, which flatter the model; set data.test_fraction."


@SECTIONS.named("regression")
def regression_sections(module: Regressor, splits: Splits) -> Iterator[Section]:
    inputs = module.schema.inputs.columns
    if len(inputs) == 1 and not inputs[0].categories:
        yield _curve(module, splits)
    if splits.shown is not splits.train:
        validated, which = None, "Held-out rows."
    else:
        train = splits.train if splits.train.units is not None else splits.train.thinned(_CALIBRATED_ROWS)
        validated, which = (
            module._validated(train),
            "Each row, left out" + (" with its unit" if train.units is not None else "") + ".",
        )
        which = which if validated else _FLATTERING
    yield _agreement(module, *validated or module._observations(thin(splits.shown.rows, _CALIBRATED_ROWS)), which)
    yield from _relevance(module, splits)


@SECTIONS.named("classification")
def classification_sections(module: Classifier, splits: Splits) -> Iterator[Section]:
    rows, classes = thin(splits.shown.rows, most_scored_training_rows(module)), module.schema.columns[-1].categories
    chances, truth = tasks.probabilities(module, rows[:, :-1]), rows[:, -1].long().numpy()
    which = _FLATTERING if splits.shown is splits.train else "Held-out rows."
    yield _reliability(chances, truth, which)
    yield _confusion(chances.argmax(1), truth, [str(label) for label in classes], which)
    yield from _relevance(module, splits)


@SECTIONS.named("predictions")
def predictions(module: Any, splits: Splits) -> Iterator[Section]:
    if can_list(splits) and len(splits.train) <= (most_scored_training_rows(module) or LISTED_ROWS):
        rows, targets = torch.cat([part.rows for part in splits.parts.values()]), module.schema.targets
        observed = decode(Schema((len(targets),), targets), module._targets_of(rows))
        table = tasks.beside(observed, tasks.predictions(module, module._inputs_of(rows)))
        caption = "Every row's target beside the model's prediction."
        yield Section("predictions", "Predictions", caption, table=listing(splits, table), table_on_page=False)


def _curve(module: Regressor, splits: Splits) -> Section:
    column, targets = module.schema.columns[0], module.schema.targets[:_PANELS]
    inputs = torch.cat([part.rows[:, 0] for part in splits.parts.values()]).numpy()
    low, high = float(np.nanmin(inputs)), float(np.nanmax(inputs))
    span, is_time = high - low or 1.0, column.kind == "date" or column.name in module.schema.keys
    grid = np.linspace(low - (0.01 if is_time else 0.1) * span, high + (0.25 if is_time else 0.1) * span, 1200)
    predictive = module._predictive(torch.tensor(grid)[:, None])
    reach, outcome = 1.96 * predictive.variance.sqrt(), predictive.outcome
    function = [outcome.moments(predictive.mean + side * reach, 0 * reach)[0] for side in (-1, 1)]
    bands = (predictive.interval(0.95), "#dbe7f3", "a new observation"), (function, "#a9c6e4", "the function")
    figure = Figure((7.5, 2 + 2 * len(targets)))
    for j, axes in enumerate(figure.subplots(len(targets), sharex=True, squeeze=False)[:, 0]):
        for limits, colour, label in bands:
            axes.fill_between(grid, *(limit[:, j].cpu() for limit in limits), color=colour, label=label, linewidth=0)
        for (name, part), colour in zip(splits.parts.items(), ("#1f2933", *COLOURS[1:]), strict=False):
            rows, size = thin(part.rows, 2 * PLOTTED_ROWS), 12 if len(splits.train) < 300 else 2
            y = module._targets_of(rows)[:, j]
            axes.scatter(rows[:, 0], y, s=size, color=colour, linewidths=0, label=f"{PARTS[name]} rows")
        axes.plot(grid, predictive.mean_and_std()[0][:, j].cpu(), linewidth=1)
        axes.set(ylabel=short(targets[j].name), xlim=(grid[0], grid[-1]))
        if module.schema.log_scales:  # beyond the data the band grows exponentially, and would flatten them
            axes.set_ylim(0, min(axes.get_ylim()[1], 2 * np.nanmax(module._targets_of(splits.train.rows)[:, j]) + 1e-9))
    axes.set_xlabel(short(column.name))
    if column.kind == "date":
        axes.xaxis_date()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=5)
    return Section("fit", "The fit", "The posterior mean with its 95% bands, carried on beyond the data.", figure)


def _agreement(module: Regressor, y: Tensor, predictive: AnyPredictive, which: str) -> Section:
    targets, levels = module.schema.targets[:_PANELS], np.linspace(0.05, 0.95, 19).round(2)
    below = predictive.cdf(y)
    if predictive.outcome.is_discrete:  # a count takes up a stretch of the scale, and is placed at random within it
        place = torch.rand(y.shape, generator=torch.Generator().manual_seed(0)).to(y)
        below = below - place * predictive.log_prob(y).exp()[:, None]
    columns = [y, predictive.mean_and_std()[0], below, *(predictive.interval(0.95) if len(y) <= 300 else ())]
    figure, table = Figure((7.5, 0.6 + 3 * len(targets))), pd.DataFrame({"probability": levels})
    for j, (left, right) in enumerate(figure.subplots(len(targets), 2, squeeze=False)):
        cells, name = torch.stack(columns, 2)[~y[:, j].isnan(), j].cpu().numpy(), short(targets[j].name, 20)
        if not len(cells):
            continue
        observed, mean, _, *limits = thin(cells, PLOTTED_ROWS).T
        if limits:
            left.vlines(observed, limits[0], limits[1], "#c9dbee", linewidth=0.8)
        left.scatter(observed, mean, s=10, linewidths=0, zorder=2)
        left.axline((observed[0], observed[0]), slope=1, color="#9aa5b1", linewidth=1)
        left.set(xlabel=f"observed {name}", ylabel=f"predicted {name}")
        left.locator_params("x", nbins=5)
        held = [np.mean(np.abs(cells[:, 2] - 0.5) <= level / 2) for level in levels]
        right.axline((0, 0), slope=1, color="#9aa5b1", linewidth=1)
        right.plot(levels, held, marker=".")
        right.set(xlabel="an interval's probability", ylabel="share of rows inside it", xlim=(0, 1), ylim=(0, 1.02))
        table["share_inside" + (f"_{targets[j].name}" if len(targets) > 1 else "")] = held
    caption = f"{which} Calibration above the diagonal means intervals that are too wide; below it, too narrow."
    return Section("calibration", "Predicted against observed, and calibration", caption, figure, table, False)


def _relevance(module: Any, splits: Splits) -> Iterator[Section]:
    x, classifies = module._inputs_of(thin(splits.train.rows, 400)), module.needs.target == "categorical"
    if x.shape[1] == 1 or module.schema.picture:
        return
    targets = module.schema.targets
    units = [target.scale if len(targets) > 1 else 1.0 for target in targets]

    def answer(inputs: Tensor) -> np.ndarray:
        if hasattr(module, "predict_mean"):  # which spares the variances
            return tasks.as_array(module.predict_mean(inputs)) / units
        return tasks.probabilities(module, inputs) if classifies else tasks.predict(module, inputs, False)[0] / units

    order, before, changes = np.random.default_rng(0).permutation(len(x)), answer(x), []
    names, tried = module.schema.inputs.value_names, np.arange(x.shape[1])
    if len(names) > _SHUFFLED_INPUTS:  # each costs a prediction from all inputs
        centred = torch.nn.functional.normalize((x - x.nanmean(0)).nan_to_num(), dim=0).numpy()
        closeness = np.square(centred.T @ before.reshape(len(x), -1)).sum(1)
        tried = np.argsort(-closeness, kind="stable")[:_SHUFFLED_INPUTS]
    changed = x.clone()
    for j in tried:
        changed[:, j] = x[order, j]
        changes.append(np.sqrt(np.mean((answer(changed) - before) ** 2)))
        changed[:, j] = x[:, j]
    table = pd.DataFrame({"input": [names[j] for j in tried], "relevance": changes})
    table = table.sort_values("relevance", ascending=False)
    top = table.head(_BARS)[::-1]
    figure = Figure((7.5, 0.9 + 0.22 * len(top)))
    axes = figure.subplots()
    axes.barh(range(len(top)), top["relevance"], tick_label=[short(name) for name in top["input"]])
    changing = short(targets[0].name) if len(targets) == 1 else "the targets, in their standard deviations"
    axes.set_xlabel(f"change in {'probability' if classifies else changing}")
    caption = "How far predictions move, as a root mean square, when one input is shuffled among the rows."
    if len(tried) < len(names):
        caption += f" Only the {len(tried)} inputs that correlate most with them are tried."
    yield Section("relevance", "Relevance of the inputs", caption, figure, table, table_on_page=False)


def _reliability(chances: np.ndarray, truth: np.ndarray, which: str) -> Section:
    happened = np.eye(chances.shape[1])[truth]
    first = int(chances.shape[1] == 2)  # the other class would only mirror it
    cases = pd.DataFrame({"predicted": chances[:, first:].ravel(), "observed": happened[:, first:].ravel()})
    bins = cases.groupby(np.minimum(cases["predicted"] // 0.1, 9))
    table = bins.mean().assign(cases=bins.size()).reset_index(drop=True)
    figure = Figure((5, 3.8))
    axes = figure.subplots()
    axes.axline((0, 0), slope=1, color="#9aa5b1", linewidth=1)
    chance = np.sqrt(table["predicted"] * (1 - table["predicted"]) / table["cases"])
    axes.errorbar(table["predicted"], table["observed"], chance, marker="o", markersize=4, elinewidth=0.8)
    axes.set(xlabel="predicted probability", ylabel="observed share", xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    caption = f"{which} Reliable probabilities lie on the diagonal, give or take the bars of one standard error."
    return Section("reliability", "Reliability", caption, figure, table, table_on_page=False)


def _confusion(predicted: np.ndarray, truth: np.ndarray, classes: list[str], which: str) -> Section:
    size = len(classes)
    counts = np.bincount(truth * size + predicted, minlength=size**2).reshape(size, size)
    figure = Figure((min(7.5, 3.2 + 0.4 * size), min(7, 2.2 + 0.4 * size)))
    axes = figure.subplots()
    axes.imshow(counts, cmap="Blues", vmin=0)
    for (i, j), count in np.ndenumerate(counts if size <= 20 else counts[:0]):
        axes.text(j, i, f"{count:,}", ha="center", va="center", color="w" if count > 0.6 * counts.max() else "k")
    ticks = range(0, size, 1 + size // 41)
    names = [short(classes[j], 16) for j in ticks]
    axes.set_xticks(ticks, names, rotation=0 if size <= 2 else 45, ha="center" if size <= 2 else "right")
    axes.set_yticks(ticks, names)
    axes.set(xlabel="predicted", ylabel="observed")
    table = pd.DataFrame(counts, columns=classes).add_prefix("predicted_")
    table = tasks.beside(pd.DataFrame({"observed": classes}), table)
    return Section("confusion", "Confusion matrix", which, figure, table, table_on_page=False)
