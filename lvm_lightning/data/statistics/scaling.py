"""These functions give the mean and standard deviation of columns that have gaps."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def center_and_scale(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return each column's mean and standard deviation over its observed cells, or 0 for both where it has none."""
    rows = rows.double()
    center = rows.nanmean(0).nan_to_num()
    scale = (rows - center).square_().nanmean(0).sqrt().nan_to_num()
    return center, _beyond_rounding(scale, center)


def pooled_center_and_scale(blocks: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the `center_and_scale` of all the blocks' rows together."""
    by_block = (((~block.isnan()).sum(0).double(), *center_and_scale(block)) for block in blocks)
    counts, centers, scales = map(torch.stack, zip(*by_block, strict=True))
    shares = counts / counts.sum(0).clamp(min=1)
    center = (shares * centers).sum(0)
    scale = (shares * (scales.square() + (centers - center).square())).sum(0).sqrt()
    return center, _beyond_rounding(scale, center)


def _beyond_rounding(scale: Tensor, center: Tensor) -> Tensor:
    return scale.where(scale > 1e-14 * center.abs(), 0)  # less is the mean's rounding error


def column_sample(rows: Any) -> Any:
    return rows[:: math.ceil(len(rows) / max(1000, 500_000 // max(1, rows.shape[1])))]
