"""What an evaluation is, and how a run carries its evaluations out."""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
import torch

from lvm_lightning.core import tasks
from lvm_lightning.core.reports.section import Section, style
from lvm_lightning.core.reports.summary import PARTS
from lvm_lightning.core.training.global_state import all_seeded, seeded
from lvm_lightning.data.splits.parts import Part, Splits
from lvm_lightning.errors import InputError

MOST_ROWS = 10_000  # of a part


class Findings(NamedTuple):
    metrics: dict[str, float]
    section: Section


class Evaluation:
    """The base of the built-in ones. A user's own is any function with the arguments and result of `__call__`."""

    method: ClassVar[str]  # that the model must have

    def lack(self, part: Part) -> str | None:
        """Say what these rows lack for it, if anything, and how to give that."""
        return None

    def findings(self, module: Any, train: Part, held_out: Part) -> Findings:
        raise NotImplementedError

    def __call__(self, module: Any, train: Part, held_out: Part) -> dict[str, float]:
        """Return metrics of a fitted module on the held-out rows."""
        return self.findings(module, train, held_out).metrics


def latent_means(module: Any, part: Part) -> np.ndarray:
    z = tasks.embed(tasks.given(tasks.for_point_estimates(module), part.conditions), part.rows)[0]
    if not z.shape[1]:
        raise InputError(f"This {module.name} has kept no latent dimension to evaluate; leave evaluate out.")
    return z.astype(float)


def require_possible(evaluations: Mapping[str, Callable[..., Any]], module: Any, splits: Splits) -> None:
    """Refuse, before the fit, what could not be measured after it."""
    for name, evaluation in evaluations.items():
        if not callable(evaluation):
            raise InputError(f"evaluate.{name} must give a function of (module, train, held_out); add _partial_: true.")
        if len(splits.parts) < 2:
            raise InputError(f"evaluate={name} needs held-out rows; set data.test_fraction=0.2.")
        if not isinstance(evaluation, Evaluation):
            continue
        if splits.schema.timing is not None or not hasattr(module, evaluation.method):
            raise InputError(
                f"evaluate={name} needs a model that can {evaluation.method} independent rows, which {module.name} "
                "cannot; leave it out."
            )
        for part, rows in splits.parts.items():
            if lack := evaluation.lack(rows):
                raise InputError(f"evaluate={name} cannot use the {PARTS[part]} rows: {lack}.")


def carry_out(
    evaluations: Mapping[str, Callable[..., Any]], module: Any, splits: Splits
) -> tuple[dict[str, float], list[Section]]:
    """Return the metrics of each held-out part, and each evaluation's section on the last of those parts."""
    metrics, sections = dict[str, float](), dict[str, Section]()
    for name, evaluation in evaluations.items():
        for part in (part for part in ("val", "test") if part in splits.parts):
            given = module, splits.train.thinned(MOST_ROWS), splits.parts[part].thinned(MOST_ROWS)
            with all_seeded(0), seeded(0, module.device), torch.no_grad(), style():
                is_built_in = isinstance(evaluation, Evaluation)
                found = evaluation.findings(*given) if is_built_in else _findings_of(name, evaluation(*given))  # type: ignore[attr-defined]
            metrics |= {f"{part}/{key}": value for key, value in found.metrics.items()}
            found.section.caption += f" These are the {PARTS[part]} rows."
            sections[name] = found.section
    return metrics, list(sections.values())


def _findings_of(name: str, result: Any) -> Findings:
    """A single number takes the evaluation's name."""
    try:
        metrics = {str(key): float(v) for key, v in (result if isinstance(result, Mapping) else {name: result}).items()}
    except (TypeError, ValueError) as error:
        raise InputError(f"evaluate.{name} must return a number or a dictionary of numbers: {error}.") from None
    for key in (key for key, value in metrics.items() if not math.isfinite(value)):
        raise InputError(f"evaluate.{name} gives {key}={metrics[key]}; it must give finite numbers.")
    table = pd.DataFrame({"metric": list(metrics), "value": list(metrics.values())})
    file = "".join(letter if letter.isalnum() else "_" for letter in name)
    return Findings(metrics, Section(f"evaluate_{file}", name, "Your own evaluation.", table=table))
