"""Figures of the models that predict a target."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from scipy.stats import norm
from torch import Tensor

from lvm_lightning.data.splits.parts import Splits
from lvm_lightning.functional.sampling import thin
from lvm_lightning.models import BayesianLinearModule, KNNModule
from lvm_lightning.models.gp import KernelModel
from lvm_lightning.models.supervised import Classifier, Regressor
from lvm_lightning.reports.common import LISTED_ROWS, can_list, listing
from lvm_lightning.reports.exhibit import COLOURS, EXHIBITS, Exhibit, short
from lvm_lightning.reports.summary import PARTS
from lvm_lightning.training import tasks

_PLOTTED_ROWS = 2000
_BARS = 25
_SHUFFLED_INPUTS = 100


@EXHIBITS.named("regression")
def regression_exhibits(module: Regressor, splits: Splits) -> Iterator[Exhibit]:
    inputs = module.schema.inputs.columns
    if len(inputs) == 1 and not inputs[0].categories:
        yield _curve(module, splits)
    held_out = splits.shown is not splits.train
    rows = thin(splits.shown.rows, None if module.needs.all_rows else LISTED_ROWS)
    mean, std = (v.cpu().numpy() for v in (module._observations if held_out else module._leave_one_out)(rows))
    yield _agreement(module, rows[:, -1].numpy(), mean, std, "Held-out rows." if held_out else "Each row, left out.")
    yield from _relevance(module, splits)


@EXHIBITS.named("classification")
def classification_exhibits(module: Classifier, splits: Splits) -> Iterator[Exhibit]:
    rows, classes = thin(splits.shown.rows, module._scored_training_rows), module.schema.columns[-1].categories
    chances, truth = tasks.probabilities(module, rows[:, :-1]), rows[:, -1].long().numpy()
    which = "Training rows, which flatter the model; set data.test_fraction."
    which = which if splits.shown is splits.train else "Held-out rows."
    yield _reliability(chances, truth, which)
    yield _confusion(chances.argmax(1), truth, [str(label) for label in classes], which)
    yield from _relevance(module, splits)


@EXHIBITS.named("neighbours")
def neighbours(module: KNNModule, splits: Splits) -> Iterator[Exhibit]:
    if len(accuracy := module.history["leave_one_out/accuracy"]) > 1:
        figure = Figure((7.5, 2.6))
        axes = figure.subplots()
        axes.plot(range(1, len(accuracy) + 1), accuracy, marker=".")
        axes.axvline(module.k, color=COLOURS[1])
        axes.set(xlabel="k", ylabel="leave-one-out accuracy")
        yield Exhibit("neighbours", "The number of neighbours", f"k = {module.k} was chosen.", figure)


@EXHIBITS.named("feature_weights")
def feature_weights(module: BayesianLinearModule, splits: Splits) -> Iterator[Exhibit]:
    intercept, weights, covariance = (part.cpu().numpy() for part in module.coefficients())
    table = pd.DataFrame({"feature": module.features.names(), "mean": weights, "sd": covariance.diagonal() ** 0.5})
    unit = "in the inputs' own units" if module.features.kind == "linear" else "of features of standardized inputs"
    caption, contrasts = f"Their posterior, {unit}. The intercept is {intercept:.6g}.", module.contrasts()
    if len(contrasts):
        caption += " The data decide only the differences between an input's categories: see Contrasts."
    yield Exhibit("weights", "Weights", caption, table=table)
    if len(contrasts):
        caption = "What a category adds to the target over its reference, with the other inputs held."
        yield Exhibit("contrasts", "Contrasts", caption, table=contrasts)


@EXHIBITS.named("predictions")
def predictions(module: Any, splits: Splits) -> Iterator[Exhibit]:
    if can_list(splits) and len(splits.train) <= (module._scored_training_rows or LISTED_ROWS):
        rows, target = torch.cat([part.rows for part in splits.parts.values()]), module.schema.columns[-1]
        observed = pd.Series(target.categories).to_numpy()[rows[:, -1].long()] if target.categories else rows[:, -1]
        table = tasks.beside(pd.DataFrame({target.name: observed}), tasks.predictions(module, module._inputs_of(rows)))
        caption = "Every row's target beside the model's prediction."
        yield Exhibit("predictions", "Predictions", caption, table=listing(splits, table), table_on_page=False)


def _curve(module: Regressor, splits: Splits) -> Exhibit:
    column, target = module.schema.columns[0], module.schema.columns[-1]
    low, high = (v.item() for v in torch.cat([part.rows[:, 0] for part in splits.parts.values()]).aminmax())
    span, is_time = high - low or 1.0, column.kind == "date" or column.name in module.schema.keys
    grid = np.linspace(low - (0.01 if is_time else 0.1) * span, high + (0.25 if is_time else 0.1) * span, 1200)
    mean, std = tasks.predict(module, torch.tensor(grid)[:, None], noise=False)
    total = np.sqrt(std**2 + module.fit_statistics["noise_variance"])
    figure = Figure((7.5, 4))
    axes = figure.subplots()
    for spread, colour, label in ((total, "#dbe7f3", "a new observation"), (std, "#a9c6e4", "the function")):
        axes.fill_between(grid, mean - 1.96 * spread, mean + 1.96 * spread, color=colour, label=label, linewidth=0)
    for (name, part), colour in zip(splits.parts.items(), ("#1f2933", *COLOURS[1:]), strict=False):
        rows = thin(part.rows, 2 * _PLOTTED_ROWS)
        size = 12 if len(splits.train) < 300 else 2
        axes.scatter(rows[:, 0], rows[:, -1], s=size, color=colour, linewidths=0, label=f"{PARTS[name]} rows")
    axes.plot(grid, mean, linewidth=1)
    axes.set(xlabel=short(column.name), ylabel=short(target.name), xlim=(grid[0], grid[-1]))
    if column.kind == "date":
        axes.xaxis_date()
    figure.legend(loc="outside upper center", ncols=5)
    return Exhibit("fit", "The fit", "The posterior mean with its 95% bands, carried on beyond the data.", figure)


def _agreement(module: Regressor, y: np.ndarray, mean: np.ndarray, std: np.ndarray, which: str) -> Exhibit:
    figure, name = Figure((7.5, 3.6)), short(module.schema.target, 20)
    left, right = figure.subplots(1, 2)
    points = thin(np.column_stack([y, mean, std]), _PLOTTED_ROWS).T
    if len(y) <= 300:
        left.vlines(points[0], points[1] - 1.96 * points[2], points[1] + 1.96 * points[2], "#c9dbee", linewidth=0.8)
    left.scatter(points[0], points[1], s=10, linewidths=0, zorder=2)
    left.axline((y[0], y[0]), slope=1, color="#9aa5b1", linewidth=1)
    left.set(xlabel=f"observed {name}", ylabel=f"predicted {name}")
    left.locator_params("x", nbins=5)
    levels = np.linspace(0.05, 0.95, 19).round(2)
    held = [np.mean(np.abs(y - mean) <= norm.ppf(0.5 + level / 2) * std) for level in levels]
    right.axline((0, 0), slope=1, color="#9aa5b1", linewidth=1)
    right.plot(levels, held, marker=".")
    right.set(xlabel="an interval's probability", ylabel="share of rows inside it", xlim=(0, 1), ylim=(0, 1.02))
    caption = f"{which} Calibration above the diagonal means intervals that are too wide; below it, too narrow."
    table = pd.DataFrame({"probability": levels, "share_inside": held})
    return Exhibit("calibration", "Predicted against observed, and calibration", caption, figure, table, False)


def _relevance(module: Any, splits: Splits) -> Iterator[Exhibit]:
    x, classifies = module._inputs_of(thin(splits.train.rows, 400)), module.needs.target == "categorical"
    if x.shape[1] == 1:
        return

    def answer(inputs: Tensor) -> np.ndarray:
        return tasks.probabilities(module, inputs) if classifies else tasks.predict(module, inputs, noise=False)[0]

    order, before, changes = np.random.default_rng(0).permutation(len(x)), answer(x), []
    names, tried = module.schema.inputs.value_names, np.arange(x.shape[1])
    if len(names) > _SHUFFLED_INPUTS:  # each costs a prediction from all inputs
        centred = torch.nn.functional.normalize(x - x.mean(0), dim=0).numpy()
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
    axes.set_xlabel("change in " + ("probability" if classifies else short(module.schema.target)))
    caption = "How far predictions move, as a root mean square, when one input is shuffled among the rows."
    caption += f" Only the {len(tried)} inputs that correlate most with them are tried." * (len(tried) < len(names))
    yield Exhibit("relevance", "Relevance of the inputs", caption, figure, table, table_on_page=False)


@EXHIBITS.named("hyperparameters")
def hyperparameters(module: KernelModel, splits: Splits) -> Iterator[Exhibit]:
    vector = module.process.hyperparameters
    lines = [
        (slot.term, slot.name, column, value, "learned" if slot.learned else "held")
        for slot in vector.slots
        for column, value in zip(slot.columns or [""], vector()[slot.at].tolist(), strict=True)
    ]
    table = pd.DataFrame(lines, columns=["term", "name", "input", "value", "how"])
    caption = "In the data's own units; a date's is the day. The function hardly changes within a lengthscale."
    yield Exhibit("hyperparameters", "Hyperparameters", caption, table=table)


def _reliability(chances: np.ndarray, truth: np.ndarray, which: str) -> Exhibit:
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
    return Exhibit("reliability", "Reliability", caption, figure, table, table_on_page=False)


def _confusion(predicted: np.ndarray, truth: np.ndarray, classes: list[str], which: str) -> Exhibit:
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
    return Exhibit("confusion", "Confusion matrix", which, figure, table, table_on_page=False)
