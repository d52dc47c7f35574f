"""A comparison of runs, for the terminal, a spreadsheet and a browser."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure, FigureBase

from lvm_lightning.core.reports.page import cell, write_page
from lvm_lightning.core.reports.section import COLOURS, rendered, short, style
from lvm_lightning.data.files.disk import atomic_write
from lvm_lightning.data.files.write import write_table
from lvm_lightning.data.text import listed
from lvm_lightning.runs.ranking import Comparison, Ranking

_LEGEND = (
    "Log-likelihoods are in nats per row, averaged over seeds; higher is better. The intervals allow for how few the "
    "rows and the seeds are. A line whose gap may be 0 is as good as the best, as far as these rows can tell."
)
_OF_METRICS = "Metrics are means over seeds, each with its standard error where there are several."
_APART = "These runs were scored on different rows or in different measures, so each group has a table of its own."
_KINDS = {"exact": "exact", "lower bound": "bound", "importance estimate": "estimate"}
_TITLES = {
    "log_likelihood": "log-lik.",
    "lower_95": "95% interval",
    "se_seeds": "s.e. seeds",
    "behind_lower_95": "95% of gap",
    "test_log_likelihood": "test",
    "best_run": "best run",
}
_DRAWN = 30  # lines
_PRINTED = 4  # metrics


def as_text(comparison: Comparison) -> str:
    blocks = [_APART] if len(comparison.rankings) > 1 else []
    for ranking in comparison.rankings:
        shown = _shown(ranking, _PRINTED).drop(columns="best run", errors="ignore").map(cell)
        table = shown.apply(lambda column: _shortened(list(column), 40)).to_string(index=False)
        blocks.append("\n".join([ranking.title, table, ranking.verdict, *ranking.notes]))
        if more := ranking.metrics[_PRINTED:]:
            blocks[-1] += f"\nThe page and the .csv also have {listed(more, 6)}."
    blocks += [_legend(comparison)] if comparison.rankings else []
    for heading, reasons in comparison.left_out.items():
        blocks.append("\n  ".join([f"{heading}:", *(f"{folder}: {reason}" for folder, reason in reasons.items())]))
    return "\n\n".join(blocks)


def write_comparison(comparison: Comparison, folder: Path) -> None:
    rankings = comparison.rankings
    whole = pd.concat([ranking.table.assign(scored_on=ranking.title) for ranking in rankings], ignore_index=True)
    write_table(whole, folder / "comparison.csv")
    with style():
        heights = [0.9 + 0.22 * min(_DRAWN, len(ranking.table)) for ranking in rankings]
        pictures = [Figure((8.5, height)) for height in heights]
        together = Figure((8.5, sum(heights) + 0.3 * len(heights)))
        panels = together.subfigures(len(rankings), squeeze=False, height_ratios=heights)[:, 0]
        for ranking, picture, panel in zip(rankings, pictures, panels, strict=True):
            _draw(ranking, picture)
            _draw(ranking, panel)
            panel.suptitle(short(ranking.title, 110), fontsize=9)
    with atomic_write(folder / "comparison.png") as file:
        file.write(rendered(together, "png"))
    shown = {"pictures": pictures, "tables": [_shown(ranking) for ranking in rankings]}
    write_page(
        folder / "comparison.html",
        "comparison",
        comparison=comparison,
        legend=_legend(comparison),
        apart=_APART,
        **shown,
    )


def _legend(comparison: Comparison) -> str:
    parts = [_LEGEND] if any(ranking.by is None for ranking in comparison.rankings) else []
    if any(ranking.metrics for ranking in comparison.rankings):
        parts.append(_OF_METRICS)
    return " ".join(parts)


def _shortened(texts: list[str], most: int) -> list[str]:
    """Shorten texts. Where that would hide how two differ, show each from the word at which it leaves the others."""
    distinct = set(texts)
    if len({short(text, most) for text in distinct}) == len(distinct):
        return [short(text, most) for text in texts]

    def own_part(text: str) -> str:
        shared = max(_shared_length(text, other) for other in distinct - {text})
        start = max(text.rfind(" ", 0, shared) + 1, shared - most // 3)
        head = most // 3
        return short(text if start <= head or len(text) <= most else f"{text[:head]}…{text[start:]}", most)

    shortened = [own_part(text) for text in texts]
    return shortened if len(set(shortened)) == len(distinct) else [short(text, len(text)) for text in texts]


def _shared_length(one: str, other: str) -> int:
    return next((j for j, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def _names(settings: list[str]) -> dict[str, str]:
    """Return the settings' names, without their config group where that leaves them distinct."""
    last = [key.rpartition(".")[2] for key in settings]
    taken = [*last, "rank", "model", "kind", "seeds"]
    return {key: name if taken.count(name) == 1 else key for key, name in zip(settings, last, strict=True)}


def _setting(value: Any) -> str:
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _interval(lower: float, upper: float) -> str:
    return "" if np.isnan(lower) else f"{cell(lower)} to {cell(upper)}"


def _with_error(mean: float, error: float) -> str:
    return "" if np.isnan(mean) else cell(mean) if np.isnan(error) else f"{cell(mean)} ± {cell(error)}"


def _shown(ranking: Ranking, most_metrics: int | None = None) -> pd.DataFrame:
    table = ranking.table.assign(**{key: ranking.table[key].map(_setting) for key in ranking.settings})
    table = table.astype({"seeds": int, "converged": int})
    for key in ranking.metrics:
        table[key] = list(map(_with_error, table[key], table.pop(f"{key}_se")))
    table = table.drop(columns=ranking.metrics[most_metrics:] if most_metrics else [])
    if ranking.by is None:
        table = table.assign(kind=table["kind"].map(_KINDS)).drop(columns=["se_rows", "se_behind"])
        for lower, upper in (("lower_95", "upper_95"), ("behind_lower_95", "behind_upper_95")):
            table[lower] = [_interval(*ends) for ends in zip(table[lower], table.pop(upper), strict=True)]
    if len(table) == 1:
        table = table.drop(columns=["rank", "behind", "behind_lower_95", "best_run"], errors="ignore")
    return table.dropna(axis=1, how="all").rename(columns=_TITLES | _names(ranking.settings))


def _draw(ranking: Ranking, figure: FigureBase) -> None:
    table, names = ranking.table.head(_DRAWN), _names(ranking.settings)
    if ranking.by is None:
        panels = {
            "log-likelihood, with its 95% interval": table[["log_likelihood", "lower_95", "upper_95"]],
            "difference from the best, row by row": -table[["behind", "behind_upper_95", "behind_lower_95"]],
        }
    else:
        panels = {
            f"{short(key)}\n± its s.e.": pd.concat(
                [table[key] + side * table[f"{key}_se"].fillna(0) for side in (0, -1, 1)], axis=1
            )
            for key in ranking.metrics[:3]
        }
    colours = np.take(COLOURS, pd.factorize(table["model"], sort=True)[0], mode="wrap")
    all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (title, values) in zip(all_axes, panels.items(), strict=True):
        mean, lower, upper = values.to_numpy(float).T
        axes.scatter(mean, table.index, s=16, c=colours)
        axes.hlines(table.index, lower, upper, colors=colours)
        axes.set_xlabel(title)
        axes.locator_params("x", nbins=7 - len(panels))
    if ranking.by is None:
        all_axes[1].axvline(0, color="0.7", linewidth=0.8, zorder=0)
    labels = [
        ", ".join([line["model"], *(f"{names[key]}={_setting(line[key])}" for key in names if line[key] is not None)])
        for line in table.to_dict("records")
    ]
    all_axes[0].set_yticks(table.index, _shortened(labels, 56))
    all_axes[0].set_ylim(len(table) - 0.4, -0.6)
