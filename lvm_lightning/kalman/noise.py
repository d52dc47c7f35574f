"""The observation noise as each step sees it: W_t is the inverse of R among the observed cells, and 0 elsewhere."""

import math

import torch
from torch import Tensor

from lvm_lightning.core.numerics import linalg
from lvm_lightning.core.numerics.tracing import is_concrete
from lvm_lightning.kalman import covariances


class DiagonalNoise:
    """The variances (d,) and the loadings C (d, k) may each have a first axis of steps."""

    def __init__(self, variances: Tensor, seen: Tensor, loadings: Tensor) -> None:
        self.seen, self.variances, self.loadings = seen.to(variances), variances, loadings
        self.weight = self.seen / variances
        logs = (2 * math.pi * variances).log()
        self.log_det = self.seen @ logs if logs.ndim == 1 else (self.seen * logs).sum(1)

    def information(self) -> Tensor:
        """Return the information C' W_t C of each step: (steps, k, k)."""
        if self.loadings.ndim == 3:
            return self.loadings.mT @ self.times(self.loadings)
        return torch.tensordot(self.weight, linalg.outer(self.loadings, self.loadings), 1)

    def times(self, columns: Tensor) -> Tensor:
        return self.weight[..., None] * columns

    def expected(self, covariance: Tensor) -> tuple[Tensor, Tensor]:
        """Return the sums over steps of W C P and of the diagonal of W C P C' W - W, for states of covariance P."""
        if self.loadings.ndim == 3 or self.variances.ndim == 2:
            by_step = (weighted := self.times(self.loadings)) @ covariance
            return by_step.sum(0), ((by_step * weighted).sum(2) - self.weight).sum(0)[:, None]
        by_loading = linalg.each_times(torch.tensordot(self.weight.T, covariance, 1), self.loadings)
        return by_loading, ((by_loading * self.loadings).sum(1) / self.variances - self.weight.sum(0))[:, None]

    def sums(self, values: Tensor) -> Tensor:
        """Sum `values` for each column, over the steps that bear on it."""
        return torch.tensordot(self.seen.T, values, 1)

    def completed(self, residuals: Tensor) -> Tensor:
        """Return each cell's expected noise, given the step's observed residuals."""
        return self.seen[..., None] * residuals

    def gap_variance(self) -> Tensor:
        return (1 - self.seen) * self.variances


class FullNoise:
    """R is inverted once for each pattern of gaps, or for each step where R or C varies."""

    which: Tensor  # each step's pattern

    def __init__(self, covariance: Tensor, seen: Tensor, loadings: Tensor) -> None:
        each = seen, torch.arange(len(seen), device=seen.device)
        repeats = is_concrete(seen) and covariance.ndim == loadings.ndim == 2
        patterns, self.which = seen.unique(dim=0, return_inverse=True) if repeats else each
        both, self.covariance = linalg.outer(patterns, patterns), covariance
        inverse, log_det = linalg.inverse_and_log_det(covariance * both + (~patterns).diag_embed())
        self.weight = inverse * both
        self.log_det = (log_det + patterns.sum(1).to(log_det) * math.log(2 * math.pi))[self.which]
        self.loadings, self.weighted = loadings, self.weight @ loadings

    def information(self) -> Tensor:
        return (self.loadings.mT @ self.weighted)[self.which]

    def times(self, columns: Tensor) -> Tensor:
        size = max(1, 2**20 // self.weight[0].numel())
        parts = zip(self.which.split(size), columns.split(size), strict=True)
        return torch.cat([self.weight[which] @ part for which, part in parts])

    def expected(self, covariance: Tensor) -> tuple[Tensor, Tensor]:
        by_pattern = covariance.new_zeros(len(self.weight), *covariance.shape[1:]).index_add_(0, self.which, covariance)
        by_loading, counts = self.weighted @ by_pattern, self.which.bincount().to(covariance)
        by_noise = torch.einsum("pik,pjk->ij", by_loading, self.weighted) - torch.tensordot(counts, self.weight, 1)
        return by_loading.sum(0), by_noise

    def sums(self, values: Tensor) -> Tensor:
        return values.sum(0, keepdim=True)

    def completed(self, residuals: Tensor) -> Tensor:
        return self.covariance @ self.times(residuals)

    def gap_variance(self) -> Tensor:
        explained = ((self.covariance @ self.weight) * self.covariance).sum(2)
        return (self.covariance.diagonal(dim1=-2, dim2=-1) - explained).clamp(min=0)[self.which]


def noise_of(covariance: Tensor, seen: Tensor, loadings: Tensor) -> DiagonalNoise | FullNoise:
    if covariances.is_column(covariance):
        return DiagonalNoise(covariance[..., 0], seen, loadings)
    return FullNoise(covariance, seen, loadings)
