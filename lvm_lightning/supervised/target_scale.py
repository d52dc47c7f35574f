"""Whether a regression's target belongs on its logarithm, decided by trial fits on a sample of the rows."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from lvm_lightning.core.training.fit import fit
from lvm_lightning.data.columns import support
from lvm_lightning.data.schema import Schema, Support
from lvm_lightning.data.splits.parts import Part, Splits
from lvm_lightning.data.splits.screening import cells_of
from lvm_lightning.data.statistics.sampling import thin

_WORSE = 2  # times the squared error, which the logarithm may cost
_CEILING = 2  # times the largest target


def chosen(splits: Splits, new_module: Callable[[], Any], trial_rows: int) -> Splits:
    """Return the data with its targets on their logarithms, if left-out rows are then clearly likelier.

    An input far out is then taken to a power, so the squared error has a veto, and the predictions get a ceiling.
    """
    if not _are_sizes(splits):
        return splits
    schema, count = splits.schema, splits.schema.target_count
    largest = np.nanmax(splits.train.rows[:, -count:].numpy(), 0)
    targets = tuple(
        replace(target, kind="positive", support=Support(0.0, support.one_digit(_CEILING * most, math.ceil)))
        for target, most in zip(schema.targets, largest, strict=True)
    )
    logged, few = replace(schema, columns=schema.columns[:-count] + targets), splits.train.thinned(trial_rows)
    (plain, plain_error), (of_logs, error) = (_left_out(new_module(), own, few) for own in (schema, logged))
    is_likelier = (gains := of_logs - plain).mean() > 2 * gains.std() / len(gains) ** 0.5
    return replace(splits, schema=logged) if is_likelier and error <= _WORSE * plain_error else splits


def _are_sizes(splits: Splits) -> bool:
    """Say whether the targets are positive and span orders of magnitude, and the user gave them no type."""
    schema, at = splits.schema, slice(-splits.schema.target_count, None)
    is_typed = any(t.kind != "real" or t.is_declared_count or t.support == Support() for t in schema.targets)
    if not schema.inferred or schema.noise_std or is_typed:
        return False
    least = np.min([np.fmin.reduce(cells[:, at]) for cells in cells_of(splits.parts.values())], 0)
    sample = support.Sorted.of(thin(splits.train.rows[:, at], 5000).numpy())
    return bool((least > 0).all()) and len(support.spanning(sample, least)) == schema.target_count


def _left_out(module: Any, schema: Schema, rows: Part) -> tuple[np.ndarray, float]:
    """Return each row's log-likelihood given the other units, and the mean squared error of those predictions."""
    fit(module, Splits("A sample of the rows", schema, {"train": rows}), seed=0, review=False)
    with torch.no_grad():
        y, predictive = module._validated(rows) or module._validated(replace(rows, units=None))
        errors = (y - predictive.mean_and_std()[0]) / y.new_tensor([target.scale for target in schema.targets])
        return predictive.log_prob(y).cpu().numpy(), float(errors.square().nanmean())
