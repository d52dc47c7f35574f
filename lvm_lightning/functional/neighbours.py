"""Distances from many rows to many, in bounded memory."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lvm_lightning.functional.linalg import squared_distances


def distance_blocks(x: Tensor, known: Tensor, leave_out: bool = False) -> Iterator[Tensor]:
    """Yield squared distances for blocks of x's rows. With `leave_out`, row i is infinitely far from known[i]."""
    size = max(16, (2**18 if x.is_cpu else 2**25) // len(known))
    for start in range(0, len(x), size):
        part = x[start : start + size]
        block = (part - known.T).square_() if x.shape[1] == 1 else squared_distances(part, known).clamp_(min=0)
        if leave_out:
            block.diagonal(start).fill_(torch.inf)
        yield block


def nearest(x: Tensor, known: Tensor, count: int, leave_out: bool = False) -> Tensor:
    """Return positions in `known`, the nearest first. Of rows that are as near to 9 decimals, the earlier one wins."""
    order = torch.arange(len(known), device=x.device)
    blocks = (block.mul_(1e9).round_().mul_(len(known)).add_(order) for block in distance_blocks(x, known, leave_out))
    return torch.cat([block.topk(count, largest=False).indices for block in blocks])
