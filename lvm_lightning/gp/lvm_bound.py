"""The Bayesian GP-LVM (Titsias and Lawrence, 2010): each column is a sparse Gaussian process of an unseen input.

With q(z_i) = N(mean_i, diag variance_i), the sparse process's sums become expectations under q:

    psi0 = E k(z, z)    psi1 = E k(z, Z)    psi2 = E k(Z, z) k(z, Z)

There are n rows, d columns and m inducing inputs Z. A symmetric m x m matrix is packed as its lower triangle.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lvm_lightning.core.numerics.densities import LOG_2PI
from lvm_lightning.core.numerics.linalg import log_det_from_cholesky


class Expectations(NamedTuple):
    psi0: Tensor  # (n,)
    psi1: Tensor  # (n, m)
    psi2: Tensor  # (n, m (m + 1) / 2); or where `counted` (n, groups) was given, each group's sum over its rows


def _pairs(like: Tensor, m: int) -> tuple[Tensor, Tensor]:
    first, second = torch.tril_indices(m, m, device=like.device)
    return first, second


def _unpacked(packed: Tensor, m: int) -> Tensor:
    index = torch.arange(m, device=packed.device)
    high, low = index.maximum(index[:, None]), index.minimum(index[:, None])
    return packed[..., high * (high + 1) // 2 + low]


def _as_weights(matrices: Tensor) -> Tensor:
    """Pack symmetric matrices A, so that the product with a packed B is the trace of A B."""
    first, second = _pairs(matrices, matrices.shape[-1])
    return matrices[..., first, second] * (2 - (first == second).to(matrices))


def _powers(left: Tensor, right: Tensor) -> Tensor:
    exponent = left @ right.T
    exponent.detach().clamp_(min=-300)  # denormal numbers are slow
    return exponent.exp2_()


class _SumOfPowers(torch.autograd.Function):
    """counted' 2^(left right'), in blocks that fit a CPU's cache. The backward pass computes each block again."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, counted: Tensor) -> Tensor:
        ctx.save_for_backward(left, right, counted)
        ctx.rows = max(16, (2**16 if left.is_cpu else 2**25) // len(right))
        total = left.new_zeros(counted.shape[1], len(right))
        for part, counts in zip(left.split(ctx.rows), counted.split(ctx.rows), strict=True):
            total.addmm_(counts.T, _powers(part, right))
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:  # type: ignore[override]
        left, right, counted = ctx.saved_tensors
        by_left, by_right, gradient = [], torch.zeros_like(right), gradient * math.log(2)
        for part, counts in zip(left.split(ctx.rows), counted.split(ctx.rows), strict=True):
            by_exponent = _powers(part, right).mul_(counts @ gradient)
            by_left.append(by_exponent @ right)
            by_right.addmm_(by_exponent.T, part)
        return torch.cat(by_left), by_right, None


def rbf_expectations(mean: Tensor, variance: Tensor, z: Tensor, size: Tensor, counted: Tensor | None) -> Expectations:
    """Return the closed forms, for inputs in lengthscales and a kernel of the variance `size`."""

    def factors(centres: Tensor, log_heights: Tensor, sharpness: float) -> tuple[Tensor, Tensor]:
        """Return two matrices whose product is log2 E height exp(-sharpness |z - centre|^2 / 2)."""
        widened = 1 / sharpness + variance
        own = -0.5 * ((sharpness * widened).log() + mean.square() / widened).sum(1, keepdim=True)
        left = torch.cat([-0.5 / widened, mean / widened, own, torch.ones_like(own)], 1)
        right = torch.column_stack([centres.square(), centres, torch.ones_like(log_heights), log_heights])
        return left, right / math.log(2)

    a, b = (z.index_select(0, index) for index in _pairs(z, len(z)))
    of_pairs = factors((a + b) / 2, 2 * size.log() - (a - b).square().sum(1) / 4, 2)
    psi2 = _powers(*of_pairs) if counted is None else _SumOfPowers.apply(*of_pairs, counted)
    return Expectations(size.expand(len(mean)), _powers(*factors(z, size.log().expand(len(z)), 1)), psi2)


def cubature_expectations(
    mean: Tensor,
    variance: Tensor,
    cross: Callable[[Tensor], Tensor],
    diagonal: Callable[[Tensor], Tensor],
    counted: Tensor | None,
) -> Expectations:
    """Average any kernel over two points on each axis. That is exact for a linear kernel, and else approximate."""
    axes = mean.shape[1] ** 0.5 * torch.eye(mean.shape[1]).to(mean)
    points = mean[:, None] + variance.sqrt()[:, None] * torch.cat([axes, -axes])
    k = cross(points.flatten(0, 1)).unflatten(0, points.shape[:2])
    if counted is not None and counted.shape[1] == 1:
        products = (k.flatten(0, 1).T @ k.flatten(0, 1))[None]
    else:
        products = k.mT @ k if counted is None else torch.tensordot(counted.T, k.mT @ k, 1)
    first, second = _pairs(k, k.shape[2])
    psi2 = products.flatten(1).index_select(1, first * k.shape[2] + second) / points.shape[1]
    return Expectations(diagonal(points.flatten(0, 1)).view(points.shape[:2]).mean(1), k.mean(1), psi2)


class Mapping(NamedTuple):
    """The columns' posterior: f_j(z) has the mean k' weights_j and the variance k(z, z) - k' C_j k."""

    weights: Tensor  # (m, d)
    explained: Tensor  # (d or 1, packed): C_j, which columns without gaps share

    def moments(self, at: Expectations) -> tuple[Tensor, Tensor]:
        """Return each column's mean and variance (n, d), with z integrated out."""
        mean = at.psi1 @ self.weights
        return mean, (at.psi0[:, None] + at.psi2 @ self.second_moment().T - mean.square()).clamp(min=0)

    def second_moment(self) -> Tensor:
        """Return the (d, packed) matrix whose product with psi2 is E f^2 - psi0."""
        return _as_weights(self.weights.T[:, :, None] * self.weights.T[:, None]) - self.explained


class Collapsed:
    """The bound on log p(x | z) under q, with the best q(u) put in. Rows x are standardized, with NaN for missing."""

    def __init__(
        self, x: Tensor, expect: Callable[[Tensor], Expectations], among_inducing: Tensor, noise: Tensor
    ) -> None:
        m, seen, filled = len(among_inducing), (~x.isnan()).to(x), x.nan_to_num()
        counted = seen[:, :1] if seen.all() else seen  # each column's sums run over the rows that have it
        identity, at = torch.eye(m).to(x), expect(counted)
        cholesky = torch.linalg.cholesky_ex(among_inducing + 1e-6 * among_inducing.diagonal().mean() * identity).L
        self._whiten = whiten = torch.linalg.solve_triangular(cholesky, identity, upper=False)
        gained = whiten @ _unpacked(at.psi2, m) @ whiten.T / noise
        self._cholesky, failed = torch.linalg.cholesky_ex(identity + gained)
        shifts = (whiten @ (at.psi1.T @ filled) / noise).T.reshape(len(gained), -1, m).mT
        self._solved = torch.linalg.solve_triangular(self._cholesky, shifts, upper=False)
        lost = counted.T @ at.psi0 / noise - gained.diagonal(dim1=1, dim2=2).sum(1)
        shared = x.shape[1] * (log_det_from_cholesky(self._cholesky) + lost).mean()
        misfit = filled.square().sum() / noise - self._solved.square().sum()
        self.bound = (-0.5 * (seen.sum() * (LOG_2PI + noise.log()) + misfit + shared)).where(~failed.any(), -math.inf)

    def mapping(self) -> Mapping:
        identity = torch.eye(len(self._whiten)).to(self._whiten)
        inverse = torch.linalg.solve_triangular(self._cholesky, identity, upper=False)
        weights = (inverse.mT @ self._solved).mT.flatten(0, 1) @ self._whiten
        return Mapping(
            weights.T.contiguous(), _as_weights(self._whiten.T @ (identity - inverse.mT @ inverse) @ self._whiten)
        )
