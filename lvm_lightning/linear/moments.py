"""The first two moments of rows, which are all that a linear-Gaussian model needs of complete data."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from lvm_lightning.core.numerics import linalg
from lvm_lightning.core.numerics.statistics import Statistics

LARGEST_SIDE = 4096  # of a square matrix that is formed


@dataclass
class Moments(Statistics):
    """Sums of x - center, in which a gap counts as 0. Wide data keeps its rows in place of d x d products."""

    rows: int
    seen: Tensor
    total: Tensor
    squares: Tensor
    products: Tensor
    blocks: list[Tensor]
    log_jacobian: Tensor | float = 0.0  # of any logarithms that were taken of the rows

    @classmethod
    def of(cls, x: Tensor, center: Tensor, wide: bool) -> Self:
        seen = torch.full_like(center, len(x))
        if wide:
            centred = x - center
            sums = centred.nansum(0), centred.square().nansum(0)
            return cls(len(x), seen - centred.isnan().sum(0), *sums, center.new_zeros(0), [x])
        if x.is_cpu:  # cheaper than looking for gaps first; a GPU would wait for the host
            total, products = linalg.scatter(x, center)
        if not x.is_cpu or total.isnan().any():
            seen -= x.isnan().sum(0)
            total, products = linalg.scatter(center.where(x.isnan(), x), center)
        return cls(len(x), seen, total, products.diagonal().clone(), products, [])

    @property
    def has_gaps(self) -> bool:
        return bool((self.seen < self.rows).any())

    @property
    def variance(self) -> Tensor:
        """The variance of each column's observed cells."""
        return (self.squares / self.seen - (self.total / self.seen).square()).clamp(min=0)


def is_wide(x: Tensor) -> bool:
    return x.shape[1] > min(len(x), LARGEST_SIDE)


class SampleCovariance:
    """S, the maximum-likelihood covariance of (x - center) / unit. Only data that is not wide has a `matrix`."""

    def __init__(self, moments: Moments, center: Tensor, unit: Tensor) -> None:
        self.rows, self._blocks, self._center, self._unit = moments.rows, moments.blocks, center, unit
        self.mean = moments.total / (self.rows * unit)
        self.variance = (moments.squares / (self.rows * unit.square()) - self.mean.square()).clamp(min=0)
        self.matrix = None
        if not self._blocks:
            self.matrix = (moments.products / torch.outer(self.rows * unit, unit)).addr_(self.mean, -self.mean)

    @classmethod
    def given(cls, mean: Tensor, matrix: Tensor) -> Self:
        ones, products = torch.ones_like(mean), matrix.addr(mean, mean)
        return cls(Moments(1, ones, mean, products.diagonal(), products, []), 0 * ones, ones)

    def _centred(self) -> Iterator[Tensor]:
        for block in self._blocks:
            for part in block.split(max(1, 2**20 // len(self.mean))):
                yield (part - self._center).div_(self._unit).nan_to_num_().sub_(self.mean)

    def times(self, columns: Tensor) -> Tensor:
        if self.matrix is not None:
            return self.matrix @ columns
        return sum((part.T @ (part @ columns) for part in self._centred()), torch.zeros_like(columns)) / self.rows

    def principal(self, count: int) -> tuple[Tensor, Tensor]:
        """Return the largest eigenvalues and their vectors."""
        if self.matrix is not None:
            values, vectors = linalg.top_eigenpairs(self.matrix, count)
        elif self.rows <= LARGEST_SIDE or count >= len(self.mean):  # X X' has the eigenvalues of X'X
            centred = torch.cat(list(self._centred()))
            values, left = linalg.top_eigenpairs(centred @ centred.T / self.rows, count)
            vectors = torch.linalg.qr(centred.T @ left).Q
        else:
            values, vectors = linalg.top_eigenpairs_of_product(self.times, self.mean, count)
        return values.clamp(min=0), vectors
