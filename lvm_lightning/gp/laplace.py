"""Gaussian-process classification, p(y = 1 | f) = sigmoid(f), by the Laplace approximation."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lvm_lightning.core.numerics import linalg
from lvm_lightning.errors import DivergedError
from lvm_lightning.gp.exact import OfMatrix

_NEWTON_STEPS = 100


@dataclass
class Mode:
    """The posterior is N(K alpha, (K^-1 + W)^-1), with W the likelihood's curvature at the mode."""

    alpha: Tensor
    probability: Tensor
    sqrt_curvature: Tensor
    cholesky: Tensor  # L L' = I + W^1/2 K W^1/2
    log_marginal_likelihood: Tensor


def symmetric(lower: Tensor) -> Tensor:
    return lower.tril_().add_(lower.tril(-1).T)


def find_mode(kernel: Tensor, y: Tensor, alpha: Tensor | None = None) -> Mode:
    """Find the posterior mode by Newton's method from `alpha`, halving a step that does not gain. y is 0 or 1.

    At the mode f, log p(y) is about log p(y | f) - f' K^-1 f / 2 - log det(I + W^1/2 K W^1/2) / 2.
    """

    def log_joint(alpha: Tensor, f: Tensor) -> Tensor:
        return F.logsigmoid((2 * y - 1) * f).sum() - 0.5 * alpha @ f

    if alpha is None or not log_joint(alpha, kernel @ alpha) > -len(y) * math.log(2):
        alpha = torch.zeros_like(y)
    f, converged, workspace = kernel @ alpha, False, torch.empty_like(kernel)
    for _ in range(_NEWTON_STEPS):
        probability, value = f.sigmoid(), log_joint(alpha, f)
        weight = (probability * (-f).sigmoid()).sqrt()
        torch.mul(kernel, weight, out=workspace).mul_(weight[:, None]).diagonal().add_(1)
        if (cholesky := linalg.cholesky_(workspace)) is None:
            break
        if converged:
            return Mode(alpha, probability, weight, cholesky, value - 0.5 * linalg.log_det_from_cholesky(cholesky))
        gradient = y - probability - alpha
        half = linalg.solve_lower(cholesky, (weight * (kernel @ gradient))[:, None])
        step = gradient - weight * linalg.solve_lower(cholesky, half, transposed=True)[:, 0]
        move = kernel @ step
        converged = bool(gradient @ move < 1e-10)  # the error after this step is that squared
        for _ in range(0 if converged else 30):
            if log_joint(alpha + step, f + move) >= value:
                break
            step, move = step / 2, move / 2
        else:
            converged = True
        alpha, f = alpha + step, f + move
    raise DivergedError("The latent function has no mode that can be found; check the kernel's values.")


def _gradient_in_kernel(kernel: Tensor, mode: Mode) -> Tensor:
    """Return d log p(y) / dK, with the implicit part that comes through the mode's dependence on K."""
    weight, alpha = mode.sqrt_curvature, mode.alpha
    inverse = linalg.cholesky_inverse_(mode.cholesky)
    # diag((K^-1 + W)^-1) W = 1 - diag(B^-1), and d W / d f = W (1 - 2 p).
    by_mode = -0.5 * (1 - inverse.diagonal()) * (1 - 2 * mode.probability)
    inverse.mul_(weight).mul_(weight[:, None])
    spread = kernel @ by_mode
    moved = by_mode - (inverse @ spread + spread @ inverse - inverse.diagonal() * spread)
    return inverse.addr_(alpha + moved, alpha, beta=-0.5, alpha=0.5).addr_(alpha, moved, alpha=0.5)


def log_marginal_likelihood(targets: Tensor, alphas: list[Tensor | None]) -> OfMatrix:
    """Return the approximate log p(y) as a function of K, summed over the columns of `targets`.

    `alphas` carries each mode over to the next call, as its start.
    """

    def function(matrix: Tensor) -> tuple[Tensor, Callable[[], Tensor]]:
        kernel, value, gradient = symmetric(matrix), targets.new_zeros(()), torch.zeros_like(matrix)
        for j, y in enumerate(targets.T):
            try:
                mode = find_mode(kernel, y, alphas[j])
            except DivergedError:  # the search has gone too far, and backs away
                return targets.new_tensor(-math.inf), gradient.zero_
            alphas[j], value = mode.alpha, value + mode.log_marginal_likelihood
            gradient += _gradient_in_kernel(kernel, mode)
        return value, lambda: gradient

    return function


def log_expected_sigmoid(mean: Tensor, std: Tensor) -> Tensor:
    """Return log E[sigmoid(f)] for f ~ N(mean, std^2), to about 1e-13.

    It is P(f + t > 0) for a logistic t. The trapezoid rule sums over whichever of the two is narrower.
    """
    t = torch.arange(-36, 36.1, 0.5, dtype=mean.dtype, device=mean.device)
    mean, std, z = mean[..., None], std[..., None], t / 4
    over_normal = F.logsigmoid(mean + std * z) + (-0.5 * z.square()).log_softmax(0)
    logistic = (F.logsigmoid(t) + F.logsigmoid(-t)).log_softmax(0)
    over_logistic = torch.special.log_ndtr((mean + t) / std.clamp(min=1)) + logistic
    return torch.where(std > 2, over_logistic, over_normal).logsumexp(-1)
