"""What a run prints."""

import sys
from pathlib import Path
from typing import Any, cast

from lvm_lightning.core import abilities as can
from lvm_lightning.core import tasks
from lvm_lightning.core.abilities import choices_of
from lvm_lightning.core.reports import summary
from lvm_lightning.core.training.base import LatentModule
from lvm_lightning.data.splits.parts import Splits

_LISTED_EFFECTS = _LISTED_METRICS = 12


def describe_data(splits: Splits) -> str:
    return "\n  ".join([f"{splits.source}: {summary.size_of(splits)}", *summary.data_facts(splits)])


def describe_result(
    module: LatentModule, metrics: dict[str, Any], added: list[str], folder: Path, has_report: bool
) -> str:
    lines = [summary.ending_of(module, metrics)]
    for key, title in summary.headline_scores(module).items():
        parts = ("train", "leave_one_out", "val", "test")
        names = {part.replace("_", "-"): f"{part}/{key}" for part in parts}
        scores = [f"{part} {summary.with_error(metrics, name)}" for part, name in names.items() if name in metrics]
        lines += [f"{title}: {', '.join(scores)}"] if scores else []
    lines += [f"{key}: {metrics[key]:.4g}" for key in added[:_LISTED_METRICS]]
    lines += [*summary.found_by(module, metrics), *choices_of(module)]
    if module.schema.timing is not None and module.schema.timing.inputs:
        effects = tasks.coefficients(cast(can.HasRegressors, module)).head(_LISTED_EFFECTS).itertuples(index=False)
        lines += [f"effect of {name} on {column}: {mean:.4g} +- {std:.3g}" for column, name, mean, std in effects]
    shown = relative(folder)
    places = [f"report: {shown / 'report.html'}"] if has_report else []
    places += [f"model:  {shown / 'model.ckpt'}", f"curves: tensorboard --logdir {shown}"]
    return "\n  ".join([*lines, *module.notes, *summary.held_by(module), *places])


def say_stopped(last: Path | None, sweep: Path | None) -> None:
    if sweep is not None:
        advice = f"To go on, run the same command with hydra.sweep.dir={relative(sweep)}"
    elif last is not None:
        advice = f"To go on, run the same command with ckpt_path={relative(last)}"
    else:
        advice = "No epoch had ended, so nothing was saved."
    print(f"\nStopped. {advice}", file=sys.stderr, flush=True)


def relative(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
