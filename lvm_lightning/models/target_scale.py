"""Whether a regression's target belongs on its logarithm, decided by trial fits on a sample of the rows."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from lvm_lightning.data.columns import support
from lvm_lightning.data.schema import Schema, Support
from lvm_lightning.data.splits.parts import Part, Splits
from lvm_lightning.data.splits.screening import cells_of
from lvm_lightning.functional.sampling import thin
from lvm_lightning.training.fit import fit

_TRIAL_ROWS = 300


def chosen(splits: Splits, new_module: Callable[[], Any]) -> Splits:
    """Return the data with its targets on their logarithms, if left-out rows are then clearly likelier."""
    if not _are_sizes(splits):
        return splits
    schema, count = splits.schema, splits.schema.target_count
    targets = tuple(replace(target, kind="positive", support=None) for target in schema.targets)
    logged, few = replace(schema, columns=schema.columns[:-count] + targets), splits.train.thinned(_TRIAL_ROWS)
    plain, of_logs = (_left_out(new_module(), own, few) for own in (schema, logged))
    gains = of_logs - plain
    return replace(splits, schema=logged) if gains.mean() > 2 * gains.std() / len(gains) ** 0.5 else splits


def _are_sizes(splits: Splits) -> bool:
    """Say whether the targets are positive and span orders of magnitude, and the user gave them no type."""
    schema, at = splits.schema, slice(-splits.schema.target_count, None)
    is_typed = any(t.kind != "real" or t.is_declared_count or t.support == Support() for t in schema.targets)
    if not schema.inferred or schema.noise_std or is_typed:
        return False
    least = np.min([np.fmin.reduce(cells[:, at]) for cells in cells_of(splits.parts.values())], 0)
    sample = support.Sorted.of(thin(splits.train.rows[:, at], 5000).numpy())
    return bool((least > 0).all()) and len(support.spanning(sample, least)) == schema.target_count


@torch.no_grad()
def _left_out(module: Any, schema: Schema, rows: Part) -> np.ndarray:
    """Return each row's log-likelihood given the other units."""
    with torch.enable_grad():
        fit(module, Splits("A sample of the rows", schema, {"train": rows}), seed=0, review=False)
    y, predictive = module._validated(rows) or module._validated(replace(rows, units=None))
    return predictive.log_prob(y).numpy()
