"""Exact Gaussian-process regression: y ~ N(H beta, C), with C = K + noise and H the basis of the mean.

`solve` gives the marginal likelihood. `with_kernel_gradient` carries its gradient in C back to the hyperparameters.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lvm_lightning.core.numerics import linalg
from lvm_lightning.core.numerics.densities import LOG_2PI
from lvm_lightning.errors import DivergedError
from lvm_lightning.supervised.left_out import given_precision

# Gives the block K[rows, columns] from (hyperparameters, rows, columns). K's diagonal is given apart, not read here.
Block = Callable[[Tensor, slice, slice], Tensor]
# Takes K's lower triangle, which it may overwrite. Gives a value, and a function for d value / dK's lower triangle.
OfMatrix = Callable[[Tensor], tuple[Tensor, Callable[[], Tensor]]]

_KEPT_GRAPH_ROWS = 400


def _strips(n: int, device: torch.device) -> Iterator[tuple[slice, slice]]:
    """Yield blocks that cover the lower triangle. Each fits a CPU's cache, or on a GPU is small beside K."""
    cells, start = 2**17 if device.type == "cpu" else 2**24, 0
    while start < n:
        stop = min(n, int((start + math.sqrt(start**2 + 4 * cells)) / 2) + 1)
        yield slice(start, stop), slice(0, stop)
        start = stop


@torch.no_grad()
def lower_triangle(block: Block, values: Tensor, diagonal: Tensor) -> Tensor:
    matrix = linalg.empty_square(diagonal)
    for rows, columns in _strips(len(diagonal), diagonal.device):
        matrix[rows, columns] = block(values, rows, columns)
    matrix.diagonal().copy_(diagonal)
    return matrix


class _OfKernel(torch.autograd.Function):
    """Backpropagates through K one recomputed block at a time, where autograd would keep a dozen n x n matrices."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, diagonal: Tensor, block: Block, function: OfMatrix) -> Tensor:
        value, ctx.gradient = function(lower_triangle(block, values, diagonal))
        ctx.values, ctx.block = values.detach().requires_grad_(), block
        return value

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor, Tensor, None, None]:  # type: ignore[override]
        gradient, by_values = ctx.gradient(), torch.zeros_like(ctx.values)
        del ctx.gradient
        for rows, columns in _strips(len(gradient), gradient.device):
            with torch.enable_grad():
                part = ctx.block(ctx.values, rows, columns)
            if part.requires_grad:
                by_values += torch.autograd.grad(part, ctx.values, gradient[rows, columns].tril(rows.start - 1))[0]
        return 2 * weight * by_values, weight * gradient.diagonal(), None, None


class _OfSmallMatrix(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor, diagonal: Tensor, function: OfMatrix) -> Tensor:
        matrix = matrix.clone(memory_format=torch.contiguous_format)
        matrix.diagonal().copy_(diagonal)
        value, ctx.gradient = function(matrix)
        return value

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor, Tensor, None]:  # type: ignore[override]
        gradient = ctx.gradient().mul_(weight)
        return gradient.tril(-1).mul_(2), gradient.diagonal(), None


def with_kernel_gradient(function: OfMatrix, block: Block, values: Tensor, diagonal: Tensor) -> Tensor:
    """Evaluate a function of K, so that it is differentiable in K's diagonal and in all that its blocks depend on.

    Blocks are recomputed to save memory only where that is nothing but the hyperparameters' values.
    """
    if len(diagonal) <= _KEPT_GRAPH_ROWS or block(values.detach(), slice(1, 2), slice(1)).requires_grad:
        return _OfSmallMatrix.apply(block(values, slice(None), slice(None)), diagonal, function)
    return _OfKernel.apply(values, diagonal, block, function)


@dataclass
class Solved:
    cholesky: Tensor  # L L' = C
    beta: Tensor  # the mean's coefficients, by generalized least squares
    alpha: Tensor  # C^-1 (y - H beta)
    log_marginal_likelihood: Tensor
    whitened_basis: Tensor  # L^-1 H
    least_squares: Tensor  # its pseudo-inverse

    @property
    def beta_cov_sqrt(self) -> Tensor:
        """R R' = (H' C^-1 H)^-1, which is the covariance of beta under a flat prior."""
        return torch.linalg.qr(self.least_squares.T).R.T


def solve(matrix: Tensor, y: Tensor, basis: Tensor) -> Solved | None:
    """Factorize C = L L' from its lower triangle, which is overwritten. Return None if C is not positive definite.

        log p(y) = -(r' C^-1 r + log det C + n log 2 pi) / 2, with r = y - H beta

    beta maximizes this, by least squares on L^-1 H and L^-1 y (Rasmussen and Williams, 2006, section 2.7).
    """
    if (cholesky := linalg.cholesky_(matrix)) is None:
        return None
    whitened = linalg.solve_lower(cholesky, torch.column_stack([basis, y]))
    design, target = whitened[:, :-1], whitened[:, -1]
    inverse = torch.linalg.pinv(design, rtol=1e-10)
    beta = inverse @ target
    residual = (target - design @ beta)[:, None]
    alpha = linalg.solve_lower(cholesky, residual, transposed=True)[:, 0]
    return Solved(cholesky, beta, alpha, log_density(cholesky, residual), design, inverse)


def log_density(cholesky: Tensor, whitened: Tensor) -> Tensor:
    """Return log N(r; 0, L L') of all columns r together, given L (..., n, n) and L^-1 r (..., n, columns)."""
    rows, columns = whitened.shape[-2:]
    return -0.5 * (
        whitened.square().sum((-2, -1)) + columns * (linalg.log_det_from_cholesky(cholesky) + rows * LOG_2PI)
    )


def explained(cholesky: Tensor, cross: Tensor) -> Tensor:
    """Return the E such that the rows' values take E E' from the covariance of new rows, and add E L^-1 r to its mean.

    `cross` is the kernel between the new rows and the others, (..., new, n), which is also the shape of E.
    """
    return linalg.solve_lower(cholesky, cross.mT).mT


def solve_with_jitter(build: Callable[[], Tensor], y: Tensor, basis: Tensor) -> tuple[Solved, float]:
    """Solve with as little jitter as will do. Also return the variance that was added to the diagonal."""
    for share in (0, 1e-9, 1e-7, 1e-5):
        matrix = build()
        jitter = share * float(matrix.diagonal().mean())
        matrix.diagonal().add_(jitter)
        if (solved := solve(matrix, y, basis)) is not None and solved.log_marginal_likelihood.isfinite():
            return solved, jitter
    raise DivergedError("The kernel matrix is not positive definite, even with jitter; check the kernel's values.")


def log_marginal_likelihood(y: Tensor, basis: Tensor) -> OfMatrix:
    """Return log p(y) as a function of C. Its gradient in C is (alpha alpha' - C^-1) / 2, with alpha = C^-1 r."""

    def function(matrix: Tensor) -> tuple[Tensor, Callable[[], Tensor]]:
        if (solved := solve(matrix, y, basis)) is None:
            return y.new_tensor(-math.inf), matrix.zero_
        cholesky, alpha, value = solved.cholesky, solved.alpha, solved.log_marginal_likelihood
        return value, lambda: linalg.cholesky_inverse_(cholesky).addr_(alpha, alpha, beta=-0.5, alpha=0.5)

    return function


def log_evidences(matrices: Tensor, y: Tensor, basis: Tensor) -> Tensor:
    """Return log p(y) for each C of `matrices` (count, n, n), with beta integrated out under its flat prior.

    Up to a constant, that is the marginal likelihood at the best beta, less log det(H' C^-1 H) / 2.
    """
    vectors, sizes, _ = torch.linalg.svd(basis, full_matrices=False)
    basis = vectors[:, sizes > 1e-10 * sizes[:1]]
    cholesky, failed = torch.linalg.cholesky_ex(matrices)
    whitened = torch.linalg.solve_triangular(cholesky, torch.column_stack([basis, y]), upper=False)
    lengths, rank = torch.linalg.qr(whitened, mode="r").R.diagonal(dim1=1, dim2=2).abs(), basis.shape[1]
    misfit = lengths[:, rank:].square().sum(1) + linalg.log_det_from_cholesky(cholesky)
    return (-0.5 * misfit - lengths[:, :rank].log().sum(1)).where(failed == 0, -math.inf)


def mean_effect(solved: Solved, basis: Tensor, whitened_cross: Tensor) -> Tensor:
    """Return an E such that E E' is what the uncertainty of beta adds to the function's covariance at new rows.

    `basis` is their H, (rows, coefficients), and `whitened_cross` is L^-1 k, (training rows, rows).
    """
    return (basis - whitened_cross.T @ solved.whitened_basis) @ solved.beta_cov_sqrt


def leave_one_out(solved: Solved, y: Tensor, units: np.ndarray | None = None) -> tuple[Tensor, Tensor]:
    """Return each target's mean and variance given the others, with the hyperparameters held and beta fitted anew.

    Rows with equal `units` are left out together.
    A row that alone decides one of beta's coefficients has no such prediction, and gets the prior's.
    """
    inverse = linalg.cholesky_inverse_(solved.cholesky.clone())
    through_beta = linalg.solve_lower(solved.cholesky, solved.whitened_basis @ solved.beta_cov_sqrt, transposed=True)
    if units is None:
        precision = inverse.diagonal() - through_beta.square().sum(1)
        residual, variance = solved.alpha / precision, 1 / precision
        is_known = precision > 1e-9 * inverse.diagonal()
    else:  # only its lower triangle is read
        residual, variance = given_precision(
            inverse.addmm_(through_beta, through_beta.T, alpha=-1), solved.alpha, units
        )
        is_known = ~variance.isnan()
    return (y - residual).where(is_known, 0), variance.where(is_known, solved.cholesky.norm(dim=1) ** 2)


class ConditionedProcess:
    """Processes with the mean 0, given noisy values y (..., n, targets) in which a row of NaN is missing.

    All of it is differentiable. A missing row is cut loose from the others, so that the batch keeps its shape.
    """

    def __init__(self, covariance: Tensor, y: Tensor, noise_variance: Tensor) -> None:
        self.seen = ~y[..., 0].isnan()
        matrix = covariance * linalg.outer(self.seen, self.seen) + noise_variance.where(self.seen, 1).diag_embed()
        cholesky = linalg.cholesky_(matrix)
        self.cholesky = torch.full_like(matrix, math.nan) if cholesky is None else cholesky
        self.whitened = linalg.solve_lower(self.cholesky, y.nan_to_num())

    def log_marginal_likelihood(self) -> Tensor:
        missing = (~self.seen).sum(-1).to(self.whitened) * self.whitened.shape[-1]
        return log_density(self.cholesky, self.whitened) + 0.5 * LOG_2PI * missing

    def at(self, cross: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean (..., new, targets) at new rows, and what is `explained` of their covariance."""
        removed = explained(self.cholesky, cross * self.seen[..., None, :])
        return removed @ self.whitened, removed
