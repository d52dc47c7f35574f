"""Whether a model's samples pass for real rows, and whether they do so by copying."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import pairwise_distances_argmin_min, roc_auc_score, roc_curve
from sklearn.model_selection import StratifiedKFold, cross_val_predict

from lvm_lightning.core import tasks
from lvm_lightning.core.reports.section import COLOURS, Section
from lvm_lightning.data.columns.encoding import possible
from lvm_lightning.data.splits.parts import Part
from lvm_lightning.evaluations.base import Evaluation, Findings

_FOLDS, _FEWEST_ROWS, _MOST_ROWS = 5, 10, 2000
_COLUMNS_AT_A_SPLIT = 50


def sample_auc(real: Any, drawn: Any) -> float:
    """Return the cross-validated AUC with which boosted trees tell two arrays of rows apart. At 0.5 they cannot."""
    return float(roc_auc_score(*_told_apart(np.asarray(real, float), np.asarray(drawn, float))))


def nearness(train: Any, held_out: Any, drawn: Any, categorical: Sequence[int] = ()) -> float:
    """Return the chance that a sample lies nearer to the training rows than a held-out row does. Copying exceeds 0.5.

    Numbers count in standard deviations. The columns at the positions `categorical` count as 1 where they differ.
    """
    train, held_out, drawn = (np.asarray(rows, float) for rows in (train, held_out, drawn))
    return _chance_of_less(*_distances(train, drawn, held_out, categorical))


def _told_apart(real: np.ndarray, drawn: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return whether each row is drawn, and the chance of that by trees that have not seen it."""
    rows, is_drawn = np.concatenate([real, drawn]), np.arange(len(real) + len(drawn)) >= len(real)
    trees = HistGradientBoostingClassifier(
        min_samples_leaf=int(np.clip(len(rows) // 20, 2, 20)),
        max_features=min(1.0, _COLUMNS_AT_A_SPLIT / rows.shape[1]),
        random_state=0,
    )
    rows = rows[:, (~np.isnan(rows)).sum(0) > len(rows) / _FOLDS]  # each fold must see a column's values
    folds = StratifiedKFold(_FOLDS, shuffle=True, random_state=0)
    return is_drawn, cross_val_predict(trees, rows, is_drawn, cv=folds, method="predict_proba")[:, 1]


def _distances(train: np.ndarray, drawn: np.ndarray, held_out: np.ndarray, categorical: Sequence[int]) -> list[Any]:
    """Return each drawn and each held-out row's distance from its nearest training row. A gap counts as the mean."""
    numbers = np.delete(np.arange(train.shape[1]), list(categorical))
    center, scale = np.nanmean(train[:, numbers], 0), np.nanstd(train[:, numbers], 0)
    scale = np.where(scale > 0, scale, scale.max(initial=0) or 1)

    def points(rows: np.ndarray) -> np.ndarray:
        levels = [(rows[:, [j]] == np.unique(train[:, j])) * 0.5**0.5 for j in categorical]
        return np.hstack([np.nan_to_num((rows[:, numbers] - center) / scale), *levels])

    known = points(train)
    return [pairwise_distances_argmin_min(points(rows), known)[1].round(5) for rows in (drawn, held_out)]


def _chance_of_less(one: np.ndarray, other: np.ndarray) -> float:
    return float(roc_auc_score(np.arange(len(one) + len(other)) >= len(one), np.concatenate([one, other])))


class Samples(Evaluation):
    """Draws a sample for each held-out row, under its condition and with its gaps, and compares the two sets.

    `sample_auc` is 0.5 where a classifier cannot tell them apart. `sample_nearness` exceeds 0.5 where samples copy.
    """

    method = "sample"

    def lack(self, part: Part) -> str | None:
        return f"they are fewer than {_FEWEST_ROWS}; hold more rows out" if len(part) < _FEWEST_ROWS else None

    def findings(self, module: Any, train: Part, held_out: Part) -> Findings:
        schema, held_out = module.schema, held_out.thinned(_MOST_ROWS)
        sample = possible(schema, tasks.given(module, held_out.conditions).sample(len(held_out)).cpu())
        known, real, drawn = (
            schema.flatten(rows, torch.float64).numpy() for rows in (train.rows, held_out.rows, sample)
        )
        drawn = np.where(np.isnan(real), np.nan, drawn)
        categorical = [j for j, column in enumerate(schema.columns) if column.kind in ("binary", "categorical")]
        verdicts, distances = _told_apart(real, drawn), _distances(known, drawn, real, categorical)
        auc, near = float(roc_auc_score(*verdicts)), _chance_of_less(*distances)
        caption = (
            f"Boosted trees tell samples from real rows at an AUC of {auc:.2f}, where 0.5 would be the best. A sample "
            f"is nearer to the training rows than a real row in {near:.0%} of pairs; well over half would be copying."
        )
        section = Section("sample_quality", "Samples beside real rows", caption, _figure(verdicts, distances))
        return Findings({"sample_auc": auc, "sample_nearness": near}, section)


def _figure(verdicts: tuple[np.ndarray, np.ndarray], distances: list[np.ndarray]) -> Figure:
    figure = Figure((7.5, 2.9))
    curve, near = figure.subplots(1, 2, width_ratios=(2, 3))
    curve.axline((0, 0), slope=1, color="#cccccc", zorder=0)
    curve.plot(*roc_curve(*verdicts)[:2])
    curve.set(xlabel="real rows taken for samples", ylabel="samples found")
    edges = np.linspace(0, np.quantile(np.concatenate(distances), 0.99) or 1, 31)
    near.stairs(np.histogram(distances[1], edges)[0], edges, fill=True, color="#b9d0e8", label="real rows")
    near.stairs(np.histogram(distances[0], edges)[0], edges, color=COLOURS[1], linewidth=1.5, label="samples")
    near.set(xlabel="distance from the nearest training row", ylabel="rows")
    near.legend()
    return figure
