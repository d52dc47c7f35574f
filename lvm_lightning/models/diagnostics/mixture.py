"""Notes on a fitted mixture whose clusters are not the groups that a user would take them for."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lvm_lightning.data.splits.parts import Part
from lvm_lightning.data.text import listed

if TYPE_CHECKING:
    from lvm_lightning.models.mixture import MixtureModule


def on_outliers(model: "MixtureModule", train: Part) -> Iterator[str]:
    sizes = model.count.sort(descending=True).values[: model.n_clusters]
    if lone := (sizes < 1.5).nonzero()[:, 0].tolist():
        chances, places = model.cluster_probabilities(train.rows)[:, lone].max(0)
        index = range(1, len(train) + 1) if train.keys is None else train.keys.index
        found = zip(lone, chances.tolist(), places.tolist(), strict=True)
        named = [f"cluster {k}" + f" (row {index[place]})" * (chance > 0.5) for k, chance, place in found]
        yield (
            f"A cluster of one row is an outlier, not a group: {listed(named)}. The other rows form "
            f"{model.n_clusters - len(lone)} cluster(s)."
        )


def on_discrete_columns(model: "MixtureModule", rows: Tensor) -> Iterator[str]:
    """A cluster that sits on one value of a column has a density without bound, which outweighs the other columns."""
    labels, on_one_value = model.cluster_probabilities(rows).argmax(1).cpu(), torch.zeros(model.schema.width)
    for own in (rows[labels == k] for k in (labels.bincount() >= 5).nonzero()[:, 0]):
        is_flat = (own == own.nanmedian(0).values).sum(0) >= 0.97 * (~own.isnan()).sum(0).clamp(min=1)
        on_one_value += is_flat * len(own) / len(rows)
    on_one_value *= torch.tensor([not (column.categories or column.kind == "count") for column in model.schema.columns])
    if names := model.schema.quoted(on_one_value > 0.25):
        yield (
            f"The clusters follow single values of {names}, as they do when a column has few distinct "
            "values, and may say little about the other columns. Leave it out, declare it ordinal, or if it has two "
            "values set categories=true."
        )
