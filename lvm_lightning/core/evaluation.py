"""A fitted model's scores on the parts of its data."""

import hashlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor

from lvm_lightning.core.abilities import (
    CrossValidates,
    MeasuresItself,
    most_scored_training_rows,
    summary_of,
    takes_batches,
)
from lvm_lightning.core.training.base import LatentModule
from lvm_lightning.core.training.means import RowMeans, prefixed
from lvm_lightning.data.loaders import tensors_of
from lvm_lightning.data.schema import Schema
from lvm_lightning.data.splits.parts import Part, Splits
from lvm_lightning.errors import DivergedError

_KEPT_SCORES = 1_000_000  # of a part; enough for a standard error
_IN_NATS = ("log_likelihood", "elbo")


@dataclass
class RunScores:
    metrics: dict[str, Any] = field(default_factory=dict)  # the flat record that becomes metrics.json
    by_row: dict[str, np.ndarray] = field(default_factory=dict)  # each held-out part's log-likelihoods
    fingerprints: dict[str, str] = field(default_factory=dict)  # of the values that those score


@torch.no_grad()
def evaluate(module: LatentModule, splits: Splits) -> RunScores:
    result, limit = RunScores(), most_scored_training_rows(module)
    train, has_errors = splits.train.thinned(limit), hasattr(module, "_rough_scores")
    for name, part in splits.parts.items():
        scored = train if name == "train" and limit else part
        running, kept, digest, blocks = RowMeans(), [], hashlib.sha256(), []
        for rows, scores, values in _scored_blocks(module, splits, name, scored):
            for key in scores.keys() & _IN_NATS:
                scores[key] = scores[key] + splits.schema.log_jacobian(rows.to(scores[key].device))
            if name != "train" and "log_likelihood" in scores:
                kept.append(scores["log_likelihood"][: max(0, _KEPT_SCORES - running.rows)].cpu().clone())
                digest.update(values())
            if has_errors and running.rows < _KEPT_SCORES:
                blocks.append({key: scores[key].double().cpu() for key in _IN_NATS if key in scores})
            if scores:
                running.add(scores)
        count, means = running.rows, running.pop()
        if blocks:
            by_row = {key: torch.cat([block[key] for block in blocks]) for key in blocks[0]}
            if count < part.size:
                means, count = means | _of_all_rows(module, by_row, scored, part), part.size
            elif count > 1:
                means |= {f"{key}_se": values.std().item() / math.sqrt(count) for key, values in by_row.items()}
        result.metrics |= prefixed(name, summary_of(module, means) | {"rows_scored": count})
        if kept:
            result.by_row[name], result.fingerprints[name] = torch.cat(kept).numpy(), digest.hexdigest()[:16]
    metrics = result.metrics
    metrics |= (
        module._figures(train.rows, **train.given) if isinstance(module, MeasuresItself) else module.fit_statistics
    )
    metrics |= module._cross_validate(splits.train) if isinstance(module, CrossValidates) else {}
    if broken := [key for key, value in metrics.items() if not math.isfinite(value)]:
        raise DivergedError(f"{broken[0]} is {metrics[broken[0]]}; look for extreme values in those rows.")
    if "train/log_likelihood" in metrics:
        metrics["log_likelihood_kind"] = module.log_likelihood_kind
    metrics["converged"] = module.converged
    return result


def _scored_blocks(
    module: LatentModule, splits: Splits, name: str, part: Part
) -> Iterator[tuple[Tensor, dict[str, Tensor], Callable[[], bytes]]]:
    """Yield rows, their scores, and a function that gives all values that were scored."""
    if takes_batches(module, "log_likelihood"):
        for batch in splits.batches[name]():
            scores = module._row_scores(move_data_to_device(batch, module.device))
            yield module._rows_of(batch), scores, partial(_values_of, batch)
        return
    for rows, given in part.given_blocks():
        scores = module._row_scores(splits.parts[name].sequences or rows, **given)  # type: ignore[arg-type]
        yield rows, scores, partial(_scored_values, splits.schema, rows)


def _values_of(batch: Any) -> bytes:
    views = [view.double().reshape(len(view), -1) for view in tensors_of(batch)]
    return torch.cat([view for view in views if len(view) == len(views[0])], 1).numpy().tobytes()


def _of_all_rows(module: Any, by_row: dict[str, Tensor], sample: Part, whole: Part) -> dict[str, float]:
    """Return the mean scores of all rows with their standard errors, given the scores of a sample of them.

    This is the regression estimator: a rough score of every row shows how lucky the sample was, and corrects for it.
    """
    rough = module._rough_scores(sample.rows, **sample.given).double().cpu()
    everywhere = sum(module._rough_scores(rows, **given).double().sum().item() for rows, given in whole.given_blocks())
    luck, centred, figures = rough.mean().item() - everywhere / whole.size, rough - rough.mean(), {}
    for key, values in by_row.items():
        slope = (centred @ values / centred.square().sum()).nan_to_num().item()
        unexplained = (values - slope * rough).var() * (1 / len(values) - 1 / whole.size)
        figures[key] = values.mean().item() - slope * luck
        figures[f"{key}_se"] = math.sqrt(values.var() / whole.size + unexplained)
    return figures


def _scored_values(schema: Schema, rows: Tensor) -> bytes:
    """Return the scored values in a form that ignores the columns' order and, beside a target, the inputs."""
    if not schema.is_image:
        order = sorted(range(schema.width)[-len(schema.targets) :], key=schema.value_names.__getitem__)
        rows = rows[:, order].double().nan_to_num(math.inf)
    return rows.numpy().tobytes()
