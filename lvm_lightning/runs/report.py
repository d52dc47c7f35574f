"""report.html, and its tables as results/*.csv."""

from pathlib import Path
from typing import Any

import pandas as pd

from lvm_lightning.core.abilities import choices_of
from lvm_lightning.core.reports import summary
from lvm_lightning.core.reports.page import write_page
from lvm_lightning.core.reports.section import Section
from lvm_lightning.core.training.base import LatentModule
from lvm_lightning.data.files.write import write_table
from lvm_lightning.data.splits.parts import Splits
from lvm_lightning.data.text import shareable
from lvm_lightning.runs.record import shown_settings

_SCORE_NAMES = {"log_likelihood": "log-likelihood", "elbo": "ELBO", "rmse": "RMSE"}


def write_report(
    folder: Path,
    module: LatentModule,
    splits: Splits,
    settings: dict[str, Any],
    metrics: dict[str, Any],
    shown: list[Section],
) -> None:
    columns = None if splits.schema.is_image else summary.column_table(splits)
    for name, table in {"columns": columns, **{section.name: section.table for section in shown}}.items():
        if table is not None:
            write_table(table, folder / "results" / f"{name}.csv")
    write_page(
        folder / "report.html",
        "report",
        module=module,
        source=" + ".join(Path(file).name or file for file in splits.source.split(" + ")),
        size=summary.size_of(splits),
        ending=summary.ending_of(module, metrics),
        findings=[section.finding for section in shown if section.finding] or summary.scores_in_words(module, metrics),
        found=summary.found_by(module, metrics),
        scores=_score_table(splits, metrics),
        has_likelihood="train/log_likelihood" in metrics,
        notes=shareable(module.notes),
        facts=[*summary.data_facts(splits), *choices_of(module), *summary.held_by(module)],
        columns=columns,
        sections=shown,
        settings=shown_settings(settings),
    )


def _title_of(score: str) -> str:
    if score.endswith("_se"):
        return f"s.e. of {_title_of(score.removesuffix('_se'))}"
    return _SCORE_NAMES.get(score, score.replace("_", " "))


def _score_table(splits: Splits, metrics: dict[str, Any]) -> pd.DataFrame:
    names = [key.removeprefix("train/") for key in metrics if key.startswith("train/")]
    names = [name for name in names if not name.startswith(("rolling_", "naive_"))]  # they have a table of their own
    titles = {name: _title_of(name) for name in names}
    lines = [
        {"part": summary.PARTS[part], **{title: metrics.get(f"{part}/{name}") for name, title in titles.items()}}
        for part in splits.parts
    ]
    if "leave_one_out/log_likelihood" in metrics:
        left_out = {name: metrics.get(f"leave_one_out/{key}", metrics[f"train/{key}"]) for key, name in titles.items()}
        lines.insert(1, {"part": "training, each row left out", **left_out})
    return pd.DataFrame(lines)
