"""Components that only restate one category, as the males and the females of a species do.

Within a component, a category is independent of the real columns. So one that merely shifts them, as sex shifts size,
gets a component for each of its levels. That is a good density, but no discovery.
"""

from dataclasses import replace
from itertools import combinations

import torch
from torch import Tensor

from lvm_lightning.mixture import moves
from lvm_lightning.mixture.discrete import Discrete
from lvm_lightning.mixture.inference import Mixture, Sums

_APART = 0.6  # the total variation between two components' shares of a column's levels
_CLEAR = 3  # nats
_FEWEST_ROWS = 2.5


def parting_column(discrete: Discrete, tallies: Tensor) -> int | None:
    """Return the category that parts two components, if they are alike in every other one."""
    by_column = tallies[:, : sum(discrete.sizes)].split(list(discrete.sizes), 1)
    shares = [own / own.sum(1, keepdim=True).clamp(min=1e-9) for own in by_column]
    distances = torch.stack([(own[0] - own[1]).abs().sum() / 2 for own in shares])
    if distances[at := int(distances.argmax())] < _APART:
        return None
    others, start = tallies.clone(), sum(discrete.sizes[:at])
    others[:, start : start + discrete.sizes[at]] = 0
    gain = discrete.log_evidence(others).sum() - discrete.log_evidence(others.sum(0, keepdim=True))
    return discrete.categorical[at] if gain < _CLEAR else None


def parting_columns(discrete: Discrete, sums: Sums) -> set[int]:
    """Return the `parting_column` of every pair of components that has one."""
    pairs = combinations((sums.count > _FEWEST_ROWS).nonzero()[:, 0].tolist(), 2)
    return {column for pair in pairs if (column := parting_column(discrete, sums.tallies[list(pair)])) is not None}


def clusters_of(model: Mixture, sums: Sums, rows: Tensor) -> Tensor:
    """Give each component the number of its cluster.

    Two form one cluster if a single category parts them, and the real columns alone would not have.
    """
    assert model.discrete is not None
    labels = rows.new_zeros(len(rows), dtype=torch.int64)
    sums, cluster, tried = model.e_step(rows, sums, labels), torch.arange(len(sums.count), device=rows.device), set()
    members = {k: (k,) for k in (sums.count > _FEWEST_ROWS).nonzero()[:, 0].tolist()}
    while pair := next((pair for pair in combinations(members.values(), 2) if pair not in tried), None):
        tried.add(pair)
        tallies = torch.stack([sums.tallies[list(own)].sum(0) for own in pair])
        if parting_column(model.discrete, tallies) is None:
            continue
        count, moments = (torch.stack([part[list(own)].sum(0) for own in pair]) for part in (sums.count, sums.moments))
        both = [*pair[0], *pair[1]]
        own_rows = model.reals(rows[torch.isin(labels, labels.new_tensor(both))])
        if not moves.are_apart(replace(model, discrete=None), own_rows, Sums(count, moments, count.new_zeros(()))):
            members[both[0]], cluster[both] = tuple(both), both[0]
            del members[pair[1][0]]
    return cluster
