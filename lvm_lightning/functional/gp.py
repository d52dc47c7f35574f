"""Exact Gaussian-process regression: y ~ N(H beta, C), with C = K + noise."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lvm_lightning.errors import DivergedError
from lvm_lightning.functional import linalg

# (hyperparameters, rows, columns) -> that block of K. Its diagonal is given apart, and is not read from here.
Block = Callable[[Tensor, slice, slice], Tensor]
# K's lower triangle, which it may overwrite -> a value, and on demand d value / d K, whose upper triangle is not read.
OfMatrix = Callable[[Tensor], tuple[Tensor, Callable[[], Tensor]]]

_KEPT_GRAPH_ROWS = 400


def _strips(n: int, device: torch.device) -> Iterator[tuple[slice, slice]]:
    """Blocks that cover the lower triangle, each small enough for the cache, or to be a trifle beside K on a GPU."""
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
    """Autograd would keep a dozen n x n matrices. Here it sees one block at a time, computed anew."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, diagonal: Tensor, block: Block, function: OfMatrix) -> Tensor:
        value, ctx.slope = function(lower_triangle(block, values, diagonal))
        ctx.values, ctx.block = values.detach().requires_grad_(), block
        return value

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor, Tensor, None, None]:  # type: ignore[override]
        slope, by_values = ctx.slope(), torch.zeros_like(ctx.values)
        del ctx.slope
        for rows, columns in _strips(len(slope), slope.device):
            with torch.enable_grad():
                part = ctx.block(ctx.values, rows, columns)
            if part.requires_grad:
                by_values += torch.autograd.grad(part, ctx.values, slope[rows, columns].tril(rows.start - 1))[0]
        return 2 * weight * by_values, weight * slope.diagonal(), None, None


class _OfSmallMatrix(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor, diagonal: Tensor, function: OfMatrix) -> Tensor:
        matrix = matrix.clone(memory_format=torch.contiguous_format)
        matrix.diagonal().copy_(diagonal)
        value, ctx.slope = function(matrix)
        return value

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor, Tensor, None]:  # type: ignore[override]
        slope = ctx.slope().mul_(weight)
        return slope.tril(-1).mul_(2), slope.diagonal(), None


def of_kernel(function: OfMatrix, block: Block, values: Tensor, diagonal: Tensor) -> Tensor:
    """A function of K, differentiable in the hyperparameters and in K's diagonal."""
    if len(diagonal) <= _KEPT_GRAPH_ROWS:
        return _OfSmallMatrix.apply(block(values, slice(None), slice(None)), diagonal, function)
    return _OfKernel.apply(values, diagonal, block, function)


@dataclass
class Solved:
    root: Tensor  # L L' = C
    beta: Tensor  # the mean's coefficients, by generalized least squares
    alpha: Tensor  # C^-1 (y - H beta)
    log_evidence: Tensor
    whitened_basis: Tensor  # L^-1 H
    beta_root: Tensor  # R R' = (H' C^-1 H)^-1, the covariance of beta under a flat prior


def solve(matrix: Tensor, y: Tensor, basis: Tensor) -> Solved | None:
    """From C's lower triangle, which is overwritten. None where C is not positive definite."""
    if (root := linalg.cholesky_(matrix)) is None:
        return None
    whitened = linalg.solve_lower(root, torch.column_stack([basis, y]))
    design, target = whitened[:, :-1], whitened[:, -1]
    inverse = torch.linalg.pinv(design, rtol=1e-10)
    beta = inverse @ target
    residual = target - design @ beta
    log_evidence = -0.5 * (residual @ residual + linalg.log_det_of_root(root) + len(y) * math.log(2 * math.pi))
    alpha = linalg.solve_lower(root, residual[:, None], transposed=True)[:, 0]
    return Solved(root, beta, alpha, log_evidence, design, torch.linalg.qr(inverse.T).R.T)


def solve_with_jitter(build: Callable[[], Tensor], y: Tensor, basis: Tensor) -> tuple[Solved, float]:
    """Also the variance that had to be added to the diagonal."""
    for share in (0, 1e-9, 1e-7, 1e-5):
        matrix = build()
        jitter = share * float(matrix.diagonal().mean())
        matrix.diagonal().add_(jitter)
        if (solved := solve(matrix, y, basis)) is not None and solved.log_evidence.isfinite():
            return solved, jitter
    raise DivergedError("The kernel matrix is not positive definite, even with jitter; check the kernel's values.")


def log_evidence(y: Tensor, basis: Tensor) -> OfMatrix:
    """log p(y) as a function of C, with the slope (alpha alpha' - C^-1) / 2."""

    def function(matrix: Tensor) -> tuple[Tensor, Callable[[], Tensor]]:
        if (solved := solve(matrix, y, basis)) is None:
            return y.new_tensor(-math.inf), matrix.zero_
        root, alpha = solved.root, solved.alpha
        return solved.log_evidence, lambda: linalg.cholesky_inverse_(root).addr_(alpha, alpha, beta=-0.5, alpha=0.5)

    return function


def mean_effect(solved: Solved, basis: Tensor, whitened_cross: Tensor) -> Tensor:
    """E such that E E' is what not knowing beta adds to the function's covariance at new rows.

    `basis` is their H, (rows, coefficients), and `whitened_cross` is L^-1 k, (training rows, rows).
    """
    return (basis - whitened_cross.T @ solved.whitened_basis) @ solved.beta_root


def leave_one_out(solved: Solved, y: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and variance of each target given the others, with the hyperparameters held and beta fitted anew.

    A row that alone decides one of beta's coefficients has no such prediction, and gets the prior's.
    """
    given_beta = linalg.cholesky_inverse_(solved.root.clone()).diagonal()
    through_beta = linalg.solve_lower(solved.root, solved.whitened_basis @ solved.beta_root, transposed=True)
    precision = given_beta - through_beta.square().sum(1)
    is_known = precision > 1e-9 * given_beta
    return (y - solved.alpha / precision).where(is_known, 0), (1 / precision).where(
        is_known, solved.root.norm(dim=1) ** 2
    )
