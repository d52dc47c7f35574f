"""What a linear model takes from its training rows before it fits: its size, and the start of its posterior."""

from typing import Any

import numpy as np
from torch import Tensor

from lvm_lightning.data.schema import Schema
from lvm_lightning.data.statistics.sampling import thin
from lvm_lightning.errors import InputError
from lvm_lightning.linear import factor_gibbs
from lvm_lightning.linear.em_steps import Parameters
from lvm_lightning.linear.factor_fit import degrees_of_freedom
from lvm_lightning.linear.moments import LARGEST_SIDE
from lvm_lightning.linear.parallel_analysis import parallel_analysis
from lvm_lightning.linear.pattern import Pattern


def sample_of(rows: Tensor) -> Tensor:
    return thin(rows, 10_000 if rows.shape[1:].numel() <= LARGEST_SIDE else 1000)


def components_for(schema: Schema, given: int | None, sample: Tensor, n_rows: int) -> int:
    if given is None:
        return max(1, parallel_analysis(schema.modelled(sample_of(sample)))[0])
    if given > (most := min(schema.width, n_rows)):
        raise InputError(
            f"latent_dim={given} is more than {n_rows:,} rows of {schema.width:,} modelled columns can have; "
            f"set it to {most} or less."
        )
    return given


def factors_among(schema: Schema, given: int | None, sample: Tensor, n_rows: int) -> int:
    """A factor model that chooses its own size takes no more than the columns can determine."""
    size = components_for(schema, given, sample, n_rows)
    while given is None and size > 1 and degrees_of_freedom(schema.width, size) < 0:
        size -= 1
    return size


def observe(
    model: Any, n_rows: int, seen: Tensor | None = None, start: Parameters | None = None, pattern: Pattern | None = None
) -> None:
    """Give the parameters' posterior the training rows, or if they are many, each column's number of cells.

    Its sampler begins at `start`, or else at the model's own parameters. It has no orthogonal patterns.
    """
    if not model.hparams["parameter_uncertainty"]:
        return
    part, sample, problem = model.gaussian, model._sample.flatten(1), None
    if seen is None:
        seen = (~sample.isnan()).sum(0) * (n_rows / len(sample))
    has_sampler = part.has_sampler and not (pattern and pattern.is_orthogonal)
    if len(sample) == n_rows and factor_gibbs.is_small(*sample.shape) and has_sampler:
        weight, noise = (part.pattern(), part.noise) if start is None else start[1:3]
        rows, weight, noise = (
            each.detach().cpu().numpy() for each in (part.standardizer(model._sample), weight, noise)
        )
        levels = np.array([len(column.categories) for column in model.schema.columns] or [0] * model.schema.width)
        free = None if pattern is None else pattern.mask.numpy()
        problem = factor_gibbs.Problem(rows, weight, noise, levels, free, model._isotropic, model._noise_floor)
    model.uncertainty.observe(seen, problem if problem is not None and problem.is_affordable else None)
