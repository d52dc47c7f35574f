"""Gaussians with full covariance, conditioned on each row's observed cells."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lvm_lightning.core.numerics import linalg
from lvm_lightning.core.numerics.tracing import is_concrete

_CELLS, _MASKED_CELLS = 2**19, 2**24
_WIDEST_MASKED = 32  # columns; with more, inverting whole precisions would cost a GPU more than its waits do


class ConditionedGaussians(NamedTuple):
    """K Gaussians, conditioned on n rows that each lack m cells, or some of those m."""

    rows: Tensor  # (n,), their positions
    missing: Tensor  # (n, m), columns
    deviation: Tensor  # (K, n, d) from the mean, with gaps at their expected value
    distance: Tensor  # (K, n), squared Mahalanobis, of the observed cells
    covariance: Tensor  # (K, n, m, m) of the gaps
    log_det: Tensor  # (K, n) of that covariance
    lacking: Tensor  # (n,), the number of gaps


def conditioned(x: Tensor, mean: Tensor, precision: Tensor) -> Iterator[ConditionedGaussians]:
    """Yield the conditionals in chunks. Only the m x m part of the precision is inverted, once for each pattern."""
    if not is_concrete(x):
        yield from _masked(x, mean, precision)
        return
    gaps = x.isnan()
    lacking, clusters = gaps.sum(1), len(mean)
    for m in lacking.unique().tolist():
        for rows in (lacking == m).nonzero()[:, 0].split(max(16, _CELLS // (clusters * max(x.shape[1], m * m)))):
            deviation = (x[rows] - mean[:, None]).nan_to_num_()
            missing = gaps[rows].nonzero()[:, 1].view(len(rows), m)
            covariance, log_det = x.new_zeros(clusters, len(rows), 0, 0), x.new_zeros(clusters, len(rows))
            if m:
                patterns, which = missing.unique(dim=0, return_inverse=True)
                inverse, log_dets = linalg.inverse_and_log_det(precision[:, patterns[:, :, None], patterns[:, None]])
                covariance, log_det, at = inverse[:, which], -log_dets[:, which], missing.expand(clusters, -1, -1)
                coupling = (deviation @ precision).gather(2, at)
                deviation.scatter_(2, at, -(covariance * coupling[..., None, :]).sum(-1))
            distance = (deviation @ precision).mul_(deviation).sum(2)
            yield ConditionedGaussians(rows, missing, deviation, distance, covariance, log_det, lacking[rows].to(x))


def conditioned_for_sums(x: Tensor, mean: Tensor, precision: Tensor) -> Iterator[ConditionedGaussians]:
    """Sorting rows by their gaps would make a GPU wait, so there each row masks the whole precision instead."""
    return (conditioned if x.is_cpu or x.shape[1] > _WIDEST_MASKED else _masked)(x, mean, precision)


def _masked(x: Tensor, mean: Tensor, precision: Tensor) -> Iterator[ConditionedGaussians]:
    columns = torch.arange(x.shape[1], device=x.device)
    for rows in torch.arange(len(x), device=x.device).split(max(1, _MASKED_CELLS // precision.numel())):
        gaps, deviation = x[rows].isnan().to(x), (x[rows] - mean[:, None]).nan_to_num_()
        both = linalg.outer(gaps, gaps)
        inverse, log_det = linalg.inverse_and_log_det(precision[:, None] * both + (1 - gaps).diag_embed())
        covariance = inverse * both
        deviation = deviation - (covariance @ (deviation @ precision)[..., None])[..., 0]
        distance = (deviation @ precision).mul_(deviation).sum(2)
        yield ConditionedGaussians(
            rows, columns.expand_as(gaps), deviation, distance, covariance, -log_det, gaps.sum(1)
        )
