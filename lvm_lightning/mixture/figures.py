"""Figures of the mixtures, and of a density in one column."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from matplotlib.patches import Ellipse
from matplotlib.ticker import MaxNLocator

from lvm_lightning.core import tasks
from lvm_lightning.core.reports.common import LISTED_ROWS, can_list, labels_of, listing
from lvm_lightning.core.reports.section import COLOURS, SECTIONS, Section, rounded, short
from lvm_lightning.data.schema import Column
from lvm_lightning.data.splits.parts import Splits
from lvm_lightning.data.statistics.sampling import thin
from lvm_lightning.data.text import listed
from lvm_lightning.mixture.inference import Shapes
from lvm_lightning.mixture.module import FEWEST_SHOWN, MixtureModule

_PROFILED_COLUMNS, _TRAITS, _LABELS = 48, 3, 20
_DISTINCT = 0.25  # standard deviations


@SECTIONS.named("density")
def density_sections(module: Any, splits: Splits) -> Iterator[Section]:
    if module.schema.width != 1 or module.schema.columns[0].kind not in ("real", "date"):
        return
    data, column = thin(splits.train.rows, 20_000)[:, 0].double().numpy(), module.schema.columns[0]
    grid = np.linspace(data.min() - 0.4 * data.std(), data.max() + 0.4 * data.std(), 600)
    figure = Figure((7.5, 3.2))
    axes = figure.subplots()
    axes.hist(data, min(80, 2 * int(len(data) ** 0.5) + 10), density=True, color="#b9d0e8", label="data")
    axes.plot(grid, np.exp(tasks.score(module, torch.tensor(grid)[:, None])), color=COLOURS[1], label="model")
    axes.set(xlabel=short(column.name), ylabel="density")
    if column.kind == "date":
        axes.xaxis_date()
    axes.legend()
    yield Section("density", "Density", "The model's density over the training rows.", figure)


@SECTIONS.named("mixture")
def mixture_sections(module: MixtureModule, splits: Splits) -> Iterator[Section | None]:
    weights, shapes = module.posterior.weights().cpu().numpy(), module.posterior.shapes()
    contrasts = _contrasts(module, weights)
    yield _traits(module, contrasts, weights, thin(splits.train.rows, 2000))
    yield _profiles(module, contrasts, shapes.variances().sqrt().cpu().numpy())
    yield _by_label(module, splits)
    yield from density_sections(module, splits)
    if module.covariance == "factor":
        yield _factors(module, shapes)
    if shapes.mean.shape[1] > 1:
        yield _ellipses(module, splits, weights, *(part.cpu().numpy() for part in shapes))
    yield _weights(module, weights)
    if can_list(splits):
        table = listing(splits, tasks.clusters(module, torch.cat([part.rows for part in splits.parts.values()])))
        caption = "Every row's likeliest cluster, and its probability of each."
        yield Section("assignments", "Assignments", caption, table=table, table_on_page=False)


def _colour(cluster: int) -> str:
    return COLOURS[cluster % len(COLOURS)]


def _ellipses(
    module: MixtureModule,
    splits: Splits,
    weights: np.ndarray,
    means: np.ndarray,
    covariances: np.ndarray,
    factors: np.ndarray,
) -> Section:
    rows, unit = thin(splits.train.rows, 2000), module.mixture.reals(module.standardizer.unit[None])[0].cpu().numpy()
    labels = tasks.clusters(module, rows)["cluster"].to_numpy()
    filled = module.impute(module.schema.flatten(rows, torch.float64))[0]
    points = module.mixture.reals(module.schema.modelled(filled)).cpu().numpy()
    origin, view, names = np.zeros(2), np.eye(2), [short(module.schema.modelled_names[j]) for j in _reals(module)[:2]]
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
        variances, turn = np.linalg.eigh(projected + (view.T @ factors[k]) @ (factors[k].T @ view))
        angle, lengths = np.degrees(np.arctan2(turn[1, 0], turn[0, 0])), 2 * np.sqrt(-2 * np.log(0.05) * variances)
        if module.sizes[k] < FEWEST_SHOWN - 0.5:  # its centre would be a row
            continue
        axes.add_patch(Ellipse(center, *lengths, angle=angle, fill=False, color=_colour(k)))
        badge = {"boxstyle": "circle,pad=0.2", "facecolor": "w", "edgecolor": _colour(k)}
        axes.annotate(str(k), center, ha="center", va="center", bbox=badge)
    axes.autoscale_view()
    axes.set(xlabel=names[0], ylabel=names[1])
    return Section("clusters", "Clusters", caption, figure)


def _factors(module: MixtureModule, shapes: Shapes) -> Section:
    shares = (1 - shapes.rest / shapes.variances()).mean(1).cpu().numpy()
    table = pd.DataFrame({"cluster": range(len(shares)), "factors": module.ranks, "explained": shares})
    caption = "The number of factors that each cluster needs, and their mean share of a column's variance within it."
    return Section("cluster_factors", "Factors", caption, table=table, shown=rounded(table))


def _weights(module: MixtureModule, weights: np.ndarray) -> Section:
    table = pd.DataFrame({"cluster": range(len(weights)), "weight": weights, "rows": module.sizes.cpu().numpy()})
    figure = Figure((7.5, 2.3))
    axes = figure.subplots()
    axes.bar(table["cluster"], weights, color=list(map(_colour, table["cluster"])))
    axes.set(xlabel="cluster", ylabel="weight", xlim=(-0.6, max(len(weights), 8) - 0.4))
    axes.set_xticks(range(0, len(weights), 1 + len(weights) // 31))
    caption = f"{max(0, 1 - weights.sum()):.2%} is left for clusters that have no row yet."
    return Section("weights", module._weights_title, caption, figure, table)


def _reals(module: MixtureModule) -> list[int]:
    return list(range(module.schema.width) if module.mixture.discrete is None else module.mixture.discrete.real)


class _Contrasts(NamedTuple):
    profiles: pd.DataFrame
    places: list[tuple[int, int | None]]  # each line's column, and its level if it has any
    overall: np.ndarray  # the profiles' mean over the rows
    scores: np.ndarray  # each cluster's distance from that, in standard deviations


def _contrasts(module: MixtureModule, weights: np.ndarray) -> _Contrasts:
    profiles, places, units = tasks.profiles(module), module.posterior.profiles()[0], module.standardizer.unit.tolist()
    for j, column in enumerate(module.schema.columns):
        if column.kind == "count":
            units[j] = column.scale
    overall = profiles.to_numpy() @ weights / weights.sum()
    profiles.loc[:, module.sizes.cpu().numpy() < FEWEST_SHOWN - 0.5] = np.nan  # they would be those rows' own values
    scales = [
        units[j] if level is None else (p * (1 - p)) ** 0.5 for (j, level), p in zip(places, overall, strict=True)
    ]
    return _Contrasts(profiles, places, overall, (profiles.to_numpy() - overall[:, None]) / np.array(scales)[:, None])


def _spelled(column: Column, value: float) -> str:
    value = math.exp(value) if column.log_range else value
    return column.spell(value) if column.kind == "date" else f"{float(f'{float(column.spell(value)):.4g}'):,.10g}"


def _traits(module: MixtureModule, contrasts: _Contrasts, weights: np.ndarray, rows: torch.Tensor) -> Section:
    (profiles, places, overall, scores), lines = contrasts, []
    for k, weight in enumerate(weights):
        traits: dict[int, str] = {}
        for at in np.argsort(-np.abs(scores[:, k]), kind="stable"):
            (j, level), name, value = places[at], profiles.index[at], profiles.iat[at, k]
            if not abs(scores[at, k]) >= _DISTINCT or len(traits) == _TRAITS:
                break
            if level is None:
                spell = partial(_spelled, module.schema.columns[j] if module.schema.columns else Column(name))
                name = module.schema.value_names[j]
                traits[j] = (
                    f"{'high' if scores[at, k] > 0 else 'low'} {name} ({spell(value)} against {spell(overall[at])})"
                )
            elif scores[at, k] > 0:
                traits.setdefault(j, f"{name} ({value:.0%} against {overall[at]:.0%})")
        otherwise = "too few rows to show" if np.isnan(scores[0, k]) else "no single column"
        lines.append((k, f"{weight:.{int(weight < 0.01)}%}", "; ".join(traits.values()) or otherwise))
    table = pd.DataFrame(lines, columns=["cluster", "share", "set apart by"])
    finding = f"The rows form {len(weights)} clusters, which hold {listed(list(table['share']), 8)} of them."
    sure = module.cluster_probabilities(rows).amax(1).gt(0.9).double().mean().item()
    finding += f" For {sure:.0%} of the rows, one cluster has a probability over 0.9."
    finding = finding if len(weights) > 1 else "The rows form one cluster: the model finds no groups among them."
    caption = "Each cluster's most distinctive columns, against their value over all rows."
    return Section("traits", "What sets each cluster apart", caption, table=table, finding=finding)


def _by_label(module: MixtureModule, splits: Splits) -> Section | None:
    parts = [part.thinned(LISTED_ROWS) for part in splits.parts.values()]
    if (labels := labels_of(parts)) is None or len(set(labels.tolist())) > _LABELS:
        return None
    clusters = tasks.clusters(module, torch.cat([part.rows for part in parts]))["cluster"]
    counts = pd.crosstab(clusters, labels.astype(str))
    table = tasks.beside(pd.DataFrame({"cluster": counts.index}), counts)
    finding = (
        f"{counts.max(axis=1).sum() / len(labels):.0%} of the rows have the commonest label of their cluster; without "
        f"clusters it would be {counts.sum().max() / len(labels):.0%}."
    )
    caption = "The number of rows with each label, which the fit did not see."
    return Section("labels", "Clusters and labels", caption, table=table, finding=finding)


def _profiles(module: MixtureModule, contrasts: _Contrasts, spreads: np.ndarray) -> Section:
    profiles, places, _, scores = contrasts
    table, owners = pd.DataFrame({"column": profiles.index}), [j for j, _ in places]
    for k, spread in enumerate(spreads):
        by_line = pd.Series(spread, _reals(module)).reindex(owners).to_numpy()
        table = table.assign(**{f"mean {k}": profiles[k].to_numpy(), f"sd {k}": by_line})
    table = table.dropna(axis=1, how="all")
    shown = np.sort(np.argsort(-(sizes := np.abs(np.nan_to_num(scores))).max(1))[:_PROFILED_COLUMNS])
    figure, reach = Figure((min(7.5, 4.4 + 0.5 * len(spreads)), 1.2 + 0.2 * len(shown))), max(1.0, sizes.max())
    axes = figure.subplots()
    figure.colorbar(axes.imshow(scores[shown], cmap="RdBu_r", vmin=-reach, vmax=reach, aspect="auto"), aspect=30)
    axes.set_yticks(range(len(shown)), [short(table["column"][j], 34) for j in shown])
    axes.set_xlabel("cluster")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    caption = "Colours are a cluster's mean, or its share of a category, in standard deviations from that of all rows."
    means = rounded(profiles.add_prefix("cluster ").reset_index(names="mean or share")) if len(table) <= 20 else None
    return Section("profiles", "Profiles", caption, figure, table, table_on_page=False, shown=means)
