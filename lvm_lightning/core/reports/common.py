"""Figures that any model gets from what it can do."""

import math
from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd
from lightning.pytorch.utilities import move_data_to_device
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from lvm_lightning.core import tasks
from lvm_lightning.core.reports.section import COLOURS, Section, short
from lvm_lightning.core.reports.summary import PARTS
from lvm_lightning.core.training.global_state import seeded
from lvm_lightning.data.columns.encoding import possible
from lvm_lightning.data.schema import Column
from lvm_lightning.data.splits.parts import Part, Splits
from lvm_lightning.data.statistics import logarithms
from lvm_lightning.data.statistics.sampling import thin

PLOTTED_ROWS = 2000
LISTED_ROWS = 100_000
_PANELS = 12
_MOVE_MARKERS = {"merge": "v", "split": "^", "delete": "x", "prune": "<", "restart": "o"}
_CURVES = {"elbo": "ELBO", "log_likelihood": "log-likelihood", "log_marginal_likelihood": "log marginal likelihood"}


def learning_curve(module: Any) -> Section | None:
    curves = {key: curve for key, curve in module.history.items() if key.split("/")[-1] in _CURVES and len(curve) > 1}
    curves = curves or {key: c for key, c in module.history.items() if key.endswith("/objective") and len(c) > 1}
    if not curves:
        return None
    figure = Figure((7.5, 3))
    axes = figure.subplots()
    for key in sorted(curves):
        part, quantity = key.split("/")
        every = max(map(len, curves.values())) // len(curves[key])  # a Trainer may validate only every few epochs
        label = f"{PARTS[part]} {_CURVES.get(quantity, quantity)}"
        axes.plot(every * np.arange(1, len(curves[key]) + 1), curves[key], label=label)
    moves = {kind: steps for kind in _MOVE_MARKERS if (steps := module.history.get(f"moves/{kind}"))}
    for kind, steps in moves.items():
        reached = [curves["train/elbo"][int(step) - 1] for step in steps]
        axes.plot(steps, reached, _MOVE_MARKERS[kind], markersize=5, label=kind)
    later = np.concatenate([values[len(values) // 20 :] for values in curves.values()])
    if np.isfinite(later).all() and not moves:  # the first steps are often far below the rest
        margin = max(0.1 * np.ptp(later), 1e-3)  # a rise in the last digits must look level
        axes.set_ylim(later.min() - margin, later.max() + margin)
    axes.set(xlabel="epoch" if module.uses_minibatches else "iteration", ylabel="nats per row")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(loc="lower right")
    return Section("training", "Training", "Higher is better. A curve that still rises has not converged.", figure)


def under_conditions_of(module: Any, part: Part, count: int) -> Any:
    """Return the module, ready to draw that many rows under conditions like the part's."""
    if part.conditions is None:
        return module
    return tasks.given(module, part.conditions[np.linspace(0, len(part) - 1, count).round().astype(int)])


def embedded(module: Any, parts: Collection[Part]) -> np.ndarray:
    module = tasks.for_point_estimates(module)
    return np.concatenate([tasks.embed(tasks.given(module, part.conditions), part.rows)[0] for part in parts])


def embedding(module: Any, splits: Splits) -> Section:
    parts = list(splits.parts.values())
    total = sum(map(len, parts))
    listed = can_list(splits) and total * module.latent_dim <= 32 * LISTED_ROWS
    parts = [p if listed else p.thinned(math.ceil(PLOTTED_ROWS * len(p) / total)) for p in parts]
    return _latent_space(module, embedded(module, parts), labels_of(parts), splits if listed else None)


def embedding_of_batches(module: Any, splits: Splits) -> Section:
    """A model that embeds whole batches is given them as its data module makes them."""
    batches = (move_data_to_device(batch, module.device) for part in splits.batches.values() for batch in part())
    points = []
    for batch in batches:
        points.append(tasks.embed(module, batch)[0])
        if not can_list(splits) and sum(map(len, points)) >= PLOTTED_ROWS:
            return _latent_space(module, np.concatenate(points), None, None)
    return _latent_space(module, np.concatenate(points), labels_of(splits.parts.values()), splits)


def _latent_space(module: Any, z: np.ndarray, labels: np.ndarray | None, listed: Splits | None) -> Section:
    figure, drawn = Figure((7.5, 4.5)), thin(np.arange(len(z)), PLOTTED_ROWS)
    axes, names = figure.subplots(), tasks.latent_names_of(module, z.shape[1])
    uses_one = getattr(module, "fit_statistics", {}).get("active_units") == 1  # another axis would magnify rounding
    shown = sorted(np.argsort(-_use_of_dimensions(module, z))[: 1 if uses_one else 2])
    points = z[drawn][:, shown] if len(shown) == 2 else np.column_stack([drawn, z[drawn][:, shown]])
    scatter(axes, points, None if labels is None else labels[drawn])
    axes.set(xlabel=names[shown[0]] if len(shown) == 2 else "row", ylabel=names[shown[-1]])
    which = ", on its two most used dimensions" if len(shown) == 2 else ", on the one dimension that it uses"
    caption = f"Each point is a row, placed by the model{which if len(names) > len(shown) else ''}."
    if listed is None:
        return Section("embedding", "Latent space", f"{caption} predict.py task=embed lists all rows.", figure)
    table = listing(listed, pd.DataFrame(z, columns=names))
    return Section("embedding", "Latent space", caption, figure, table, table_on_page=False)


def _use_of_dimensions(module: Any, z: np.ndarray) -> np.ndarray:
    return module.relevance.cpu().numpy() if isinstance(getattr(module, "relevance", None), Tensor) else z.var(0)


def labels_of(parts: Collection[Part]) -> np.ndarray | None:
    labels = [part.labels for part in parts if part.labels is not None]
    return np.concatenate(labels) if len(labels) == len(parts) else None


def can_list(splits: Splits) -> bool:
    return not splits.is_streamed and sum(map(len, splits.parts.values())) <= LISTED_ROWS


def listing(splits: Splits, results: pd.DataFrame) -> pd.DataFrame:
    """Put the results for the rows of all parts beside their ids, in the file's order."""
    keys = [pd.DataFrame(index=range(len(part))) if part.keys is None else part.keys for part in splits.parts.values()]
    ids = pd.concat(keys)
    own = pd.DataFrame({"part": np.repeat(list(splits.parts), list(map(len, keys)))})
    if splits.train.keys is not None:
        own.insert(0, "row", ids.index)
    if (labels := labels_of(splits.parts.values())) is not None:
        own["label"] = labels
    own = tasks.beside(own, results)
    order = np.argsort(ids.index, kind="stable") if "row" in own else slice(None)
    return tasks.beside(ids, own).iloc[order]


def scatter(axes: Axes, points: np.ndarray, labels: np.ndarray | None) -> None:
    """Draw points coloured by label: on a scale for many numbers, and else with a legend of the commonest."""
    look: dict[str, Any] = {"s": 18 if len(points) < 600 else 8, "linewidths": 0, "alpha": 0.8}
    if labels is None:
        axes.scatter(*points.T, **look)
        return
    counts = Counter(labels.tolist())
    numbers = pd.to_numeric(pd.Series(labels), errors="coerce")
    if len(counts) > len(COLOURS) and numbers.count() > 0.5 * len(labels):
        axes.scatter(*points[numbers.isna()].T, color="#cccccc", **look)
        axes.figure.colorbar(axes.scatter(points[:, 0], points[:, 1], c=numbers, cmap="viridis", **look), label="label")
        return
    # A label that hardly any rows share may be somebody's name.
    commonest = sorted((label for label, count in counts.most_common(len(COLOURS)) if count > 2), key=str)
    groups = [(short(label), labels == label, colour) for label, colour in zip(commonest, COLOURS, strict=False)]
    if len(counts) > len(commonest):
        groups.insert(0, ("others", ~np.isin(labels, commonest), "#cccccc"))
    handles = [axes.scatter(*points[chosen].T, color=colour, **look) for _, chosen, colour in groups]
    axes.legend(handles, [name for name, _, _ in groups], loc="upper left", bbox_to_anchor=(1, 1), markerscale=1.5)


def marginals(module: Any, splits: Splits) -> Section:
    columns = splits.schema.columns[:_PANELS]
    ranges = splits.schema.log_ranges(range(len(columns)))
    data = logarithms.of(thin(splits.train.rows, 20_000)[:, :_PANELS], ranges).numpy()
    with seeded(0, module.device):
        count = min(4000, 10**7 // splits.schema.width)
        drawn = under_conditions_of(module, splits.train, count).sample(count).cpu()
    drawn = logarithms.of(possible(splits.schema, drawn)[:, :_PANELS], ranges).numpy()
    across = min(3, len(columns))
    down = math.ceil(len(columns) / across)
    figure = Figure((7.5, 0.4 + 1.8 * down))
    for j, column in enumerate(columns):
        _compare(figure.add_subplot(down, across, j + 1), column, data[~np.isnan(data[:, j]), j], drawn[:, j])
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper right", ncols=2)
    more = f" The first {_PANELS} columns are shown." if splits.schema.width > _PANELS else ""
    caption = f"Rows drawn from the model should be spread like the training rows.{more}"
    return Section("marginals", "The model beside the data", caption, figure)


def _compare(axes: Axes, column: Column, data: np.ndarray, drawn: np.ndarray) -> None:
    both = np.concatenate([data, drawn])
    if column.categories:
        edges = np.arange(len(column.categories) + 1) - 0.5
        few = len(column.categories) <= 10
        axes.set_xticks(edges[:-1] + 0.5 if few else [], [short(name, 12) for name in column.categories] if few else [])
        axes.tick_params(axis="x", labelrotation=0 if len(column.categories) <= 3 else 45, labelsize=8)
    else:
        low, high = np.quantile(both, [0.002, 0.998])
        whole = high - low < 25 and bool((data == data.round()).all())
        edges = np.arange(round(low) - 0.5, round(high) + 1) if whole else np.histogram_bin_edges([low, high], 24)
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=whole))
        if column.kind == "date":
            axes.xaxis_date()
    for values, look in (
        (data, {"fill": True, "color": "#b9d0e8", "label": "data"}),
        (drawn, {"color": COLOURS[1], "label": "model", "linewidth": 1.5}),
    ):
        axes.stairs(np.histogram(values, edges)[0] / max(1, len(values)), edges, **look)  # type: ignore[arg-type]
    axes.set(title=("log " if column.is_on_log_scale else "") + short(column.name), yticks=[])
    axes.spines.left.set_visible(False)
