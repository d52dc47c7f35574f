"""Notes on a fitted mixture whose clusters are not the groups that a user would take them for."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lvm_lightning.data.splits.parts import Part
from lvm_lightning.data.text import Quoting, counted, listed
from lvm_lightning.mixture.posterior import MixturePosterior


def on_outliers(model: MixturePosterior, train: Part) -> Iterator[str]:
    if lone := (model.sizes < 1.5).nonzero()[:, 0].tolist():
        chances, places = model.cluster_probabilities(train.rows)[:, lone].max(0)
        found = zip(lone, chances.tolist(), places.tolist(), strict=True)
        named = [
            f"cluster {k}" + (f" (row {train.row_numbers[place]})" if chance > 0.5 else "")
            for k, chance, place in found
        ]
        whole, without_rows = (
            f"A cluster of one row is an outlier, not a group: {listed(clusters)}. The other rows form "
            f"{counted(model.n_clusters - len(lone), 'cluster')}."
            for clusters in (named, [f"cluster {k}" for k in lone])
        )
        yield Quoting.of(whole, without_rows)


def on_discrete_columns(model: MixturePosterior, rows: Tensor) -> Iterator[str]:
    """A cluster that sits on one value of a column has a density without bound, which outweighs the other columns."""
    labels, on_one_value = (
        model.cluster_probabilities(rows).argmax(1).cpu(),
        torch.zeros(model.standardizer.schema.width),
    )
    for own in (rows[labels == k] for k in (labels.bincount() >= 5).nonzero()[:, 0]):
        is_flat = (own == own.nanmedian(0).values).sum(0) >= 0.97 * (~own.isnan()).sum(0).clamp(min=1)
        on_one_value += is_flat * len(own) / len(rows)
    on_one_value *= torch.tensor(
        [not (column.categories or column.kind == "count") for column in model.standardizer.schema.columns]
    )
    if names := model.standardizer.schema.quoted(on_one_value > 0.25):
        yield (
            f"The clusters follow single values of {names}, which many rows share, and may say little about the other "
            "columns."
        )
