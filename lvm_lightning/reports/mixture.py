"""Figures of the mixtures, and of a density in one column."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from matplotlib.patches import Ellipse
from matplotlib.ticker import MaxNLocator

from lvm_lightning.data.splits.parts import Splits
from lvm_lightning.functional.sampling import thin
from lvm_lightning.models.mixture import MixtureModule
from lvm_lightning.reports.common import can_list, listing
from lvm_lightning.reports.exhibit import COLOURS, EXHIBITS, Exhibit, short
from lvm_lightning.training import tasks

_PROFILED_COLUMNS = 40


@EXHIBITS.named("density")
def density_exhibits(module: Any, splits: Splits) -> Iterator[Exhibit]:
    if module.schema.width != 1:
        return
    data, column = thin(splits.train.rows, 20_000)[:, 0].double().numpy(), module.schema.columns[0]
    grid = np.linspace(data.min() - 0.4 * column.scale, data.max() + 0.4 * column.scale, 600)
    figure = Figure((7.5, 3.2))
    axes = figure.subplots()
    axes.hist(data, min(80, 2 * int(len(data) ** 0.5) + 10), density=True, color="#b9d0e8", label="data")
    axes.plot(grid, np.exp(tasks.score(module, torch.tensor(grid)[:, None])), color=COLOURS[1], label="model")
    axes.set(xlabel=short(column.name), ylabel="density")
    if column.kind == "date":
        axes.xaxis_date()
    axes.legend()
    yield Exhibit("density", "Density", "The model's density over the training rows.", figure)


@EXHIBITS.named("mixture")
def mixture_exhibits(module: MixtureModule, splits: Splits) -> Iterator[Exhibit | None]:
    weights, means, covariances = (part.cpu().numpy() for part in module.clusters())
    yield from density_exhibits(module, splits)
    if module.schema.width > 1:
        yield _ellipses(module, splits, weights, means, covariances)
    yield _weights(module, weights)
    yield _profiles(module, means, covariances)
    if can_list(splits):
        table = listing(splits, tasks.clusters(module, torch.cat([part.rows for part in splits.parts.values()])))
        caption = "Every row's likeliest cluster, and its probability of each."
        yield Exhibit("assignments", "Assignments", caption, table=table, table_on_page=False)


def _colour(cluster: int) -> str:
    return COLOURS[cluster % len(COLOURS)]


def _ellipses(
    module: MixtureModule, splits: Splits, weights: np.ndarray, means: np.ndarray, covariances: np.ndarray
) -> Exhibit:
    rows, unit = thin(splits.train.rows, 2000), module.standardizer.unit.cpu().numpy()
    labels = tasks.clusters(module, rows)["cluster"].to_numpy()
    points = module.impute(module.schema.flatten(rows, torch.float64))[0].flatten(1).cpu().numpy()
    origin, view, names = np.zeros(2), np.eye(2), [short(name) for name in module.schema.value_names[:2]]
    caption = "An ellipse holds 95% of its cluster. Gaps are imputed."
    if len(unit) > 2:
        origin, names = weights @ means / weights.sum(), ["direction 1", "direction 2"]
        # The rows count a little, for the directions that fewer than three clusters leave open.
        of_rows = 0.01 * (points - origin) / len(points) ** 0.5
        spread = np.vstack([np.sqrt(weights)[:, None] * (means - origin), of_rows])
        view = (np.linalg.svd(spread / unit, full_matrices=False)[2][:2] / unit).T
        caption += " The view is the plane of standardized columns in which the clusters' means differ most."
    figure = Figure((7.5, 4.8))
    axes = figure.subplots()
    across, up = ((points - origin) @ view).T
    axes.scatter(across, up, c=list(map(_colour, labels)), s=12, linewidths=0, alpha=0.7)
    for k, (center, covariance) in enumerate(zip((means - origin) @ view, covariances, strict=True)):
        projected = view.T @ (covariance[:, None] * view if covariance.ndim == 1 else covariance @ view)
        variances, turn = np.linalg.eigh(projected)
        angle, lengths = np.degrees(np.arctan2(turn[1, 0], turn[0, 0])), 2 * np.sqrt(-2 * np.log(0.05) * variances)
        axes.add_patch(Ellipse(center, *lengths, angle=angle, fill=False, color=_colour(k)))
        badge = {"boxstyle": "circle,pad=0.2", "facecolor": "w", "edgecolor": _colour(k)}
        axes.annotate(str(k), center, ha="center", va="center", bbox=badge)
    axes.autoscale_view()
    axes.set(xlabel=names[0], ylabel=names[1])
    return Exhibit("clusters", "Clusters", caption, figure)


def _weights(module: MixtureModule, weights: np.ndarray) -> Exhibit:
    rows = module.count.sort(descending=True).values[: len(weights)].cpu().numpy()
    table = pd.DataFrame({"cluster": range(len(weights)), "weight": weights, "rows": rows})
    figure = Figure((7.5, 2.3))
    axes = figure.subplots()
    axes.bar(table["cluster"], weights, color=list(map(_colour, table["cluster"])))
    axes.set(xlabel="cluster", ylabel="weight", xlim=(-0.6, max(len(weights), 8) - 0.4))
    axes.set_xticks(range(0, len(weights), 1 + len(weights) // 31))
    caption = f"{max(0, 1 - weights.sum()):.2%} is left for clusters that have no row yet."
    return Exhibit("weights", module._weights_title, caption, figure, table)


def _profiles(module: MixtureModule, means: np.ndarray, covariances: np.ndarray) -> Exhibit:
    spreads = np.sqrt(covariances if covariances.ndim == 2 else covariances.diagonal(axis1=1, axis2=2))
    table = pd.DataFrame({"column": module.schema.value_names})
    for k, (mean, spread) in enumerate(zip(means, spreads, strict=True)):
        table = table.assign(**{f"mean {k}": mean, f"sd {k}": spread})
    scores = module.standardizer(torch.tensor(means)).cpu().numpy().T
    shown = np.sort(np.argsort(-np.abs(scores).max(1))[:_PROFILED_COLUMNS])
    figure, reach = Figure((min(7.5, 3.6 + 0.5 * len(means)), 1.2 + 0.22 * len(shown))), max(1.0, np.abs(scores).max())
    axes = figure.subplots()
    figure.colorbar(axes.imshow(scores[shown], cmap="RdBu_r", vmin=-reach, vmax=reach, aspect="auto"), aspect=10)
    axes.set_yticks(range(len(shown)), [short(table["column"][j]) for j in shown])
    axes.set_xlabel("cluster")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    caption = "Colours are a cluster's mean in standard deviations from the column's. The table is in the data's units."
    return Exhibit("profiles", "Profiles", caption, figure, table)
