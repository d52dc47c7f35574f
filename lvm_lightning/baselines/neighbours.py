"""Distances from many rows to many, in bounded memory."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lvm_lightning.core.numerics.linalg import squared_distances


def distance_blocks(x: Tensor, known: Tensor) -> Iterator[Tensor]:
    """Yield squared distances for blocks of x's rows."""
    size = max(16, (2**18 if x.is_cpu else 2**25) // len(known))
    for start in range(0, len(x), size):
        part = x[start : start + size]
        yield (part - known.T).square_() if x.shape[1] == 1 else squared_distances(part, known).clamp_(min=0)


def nearest(x: Tensor, known: Tensor, count: int, units: Tensor | None = None) -> Tensor:
    """Return positions in `known`, the nearest first. Of rows that are as near to 9 decimals, the earlier one wins.

    With the `units` of the known rows, x is the first of those, and no row is near to one of its own unit.
    """
    order, start, found = torch.arange(len(known), device=x.device), 0, []
    for block in distance_blocks(x, known):
        if units is not None:
            block.masked_fill_(units[start : start + len(block), None] == units, torch.inf)
        found.append(block.mul_(1e9).round_().mul_(len(known)).add_(order).topk(count, largest=False).indices)
        start += len(block)
    return torch.cat(found)
