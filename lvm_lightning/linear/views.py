"""Views: groups of columns that describe the same rows in different ways."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from lvm_lightning.data.schema import Column, Schema, Support
from lvm_lightning.data.statistics.sampling import thin
from lvm_lightning.data.text import listed, matching
from lvm_lightning.errors import InputError

_MARGIN = 0.02  # nats a cell, by which counts must be likelier than rounded Gaussian numbers
_JUDGED_ROWS = 2000


def members_of(views: Mapping[str, list[str]], schema: Schema) -> Tensor:
    """Return (views, columns), with 1 where a column is in a view."""
    if schema.is_image:
        raise InputError("views needs the columns of a table, and the data is images; leave it out.")
    places = {name: j for j, name in enumerate(schema.value_names)}
    members = torch.zeros(len(views), schema.width, dtype=torch.float64)
    for line, (view, patterns) in zip(members, views.items(), strict=True):
        line[[places[name] for pattern in patterns for name in matching(pattern, places)]] = 1
        if not line.any():
            raise InputError(
                f"The view {view!r} has no column that can be modelled; correct it. Those are {listed([*places], 30)}."
            )
    if (twice := members.sum(0) > 1).any():
        raise InputError(f"views has {schema.quoted(twice)} in several views; put each column into one.")
    if (left_out := members.sum(0) == 0).any():
        raise InputError(f"views gives no view to {schema.quoted(left_out)}; add them, or leave those columns out.")
    return members


def with_likelihoods(schema: Schema, members: Tensor, rows: Tensor) -> Schema:
    """Make a view's columns binary if they all hold only 0 and 1, and counts if those suit them better than numbers."""
    columns = list(schema.columns)
    for at in (line.nonzero()[:, 0].tolist() for line in members):
        supports, cells = [columns[j].support for j in at], thin(rows, _JUDGED_ROWS)[:, at].double().numpy()
        is_undeclared = all(columns[j].kind == "real" and not columns[j].logged for j in at)
        if not is_undeclared or Support() in supports:
            continue
        if ((own := rows[:, at].nan_to_num()) < 0).any() or (own % 1 > 0).any():
            continue
        is_binary = bool(own.max() <= 1)
        if is_binary or _gain_as_counts(cells) > _MARGIN:
            for j in at:
                name, center = columns[j].name, float(rows[:, j].double().nanmean())
                columns[j] = (
                    Column(name, "binary", center, categories=(0, 1)) if is_binary else Column(name, "count", center)
                )
    return replace(schema, columns=tuple(columns))


def _gain_as_counts(cells: np.ndarray) -> float:
    """Return by how much negative binomials beat rounded Gaussians with the same moments, in nats a cell."""
    mean, variance = np.nanmean(cells, 0).clip(1e-3), np.nanvar(cells, 0).clip(1e-3)
    shape = mean**2 / (variance - mean).clip(1e-4 * mean)
    distance = -np.abs(cells - mean) / np.sqrt(variance)
    rounded = stats.norm.cdf(distance + 0.5 / np.sqrt(variance)) - stats.norm.cdf(distance - 0.5 / np.sqrt(variance))
    return float(np.nanmean(stats.nbinom.logpmf(cells, shape, shape / (shape + mean)) - np.log(rounded.clip(1e-12))))
