"""The exact process's log-likelihood in float64, as a function that a network can be trained through."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lvm_lightning.core.numerics import linalg
from lvm_lightning.core.numerics.arguments import common_dtype, require_shape
from lvm_lightning.core.numerics.densities import LOG_2PI
from lvm_lightning.errors import DivergedError, InputError


def gp_log_marginal_likelihood(covariance: Tensor, y: Tensor, noise_variance: Tensor | float = 0.0) -> Tensor:
    """Return log N(y; 0, covariance + noise_variance I) in nats, for all rows together.

    It is differentiable once in every tensor, and so in whatever they were computed from.

    Parameters
    ----------
    covariance : Tensor (n, n)
        The kernel's values between all rows.
    y : Tensor (n,) or (n, targets)
        The targets less their prior mean. Several are independent given the kernel. A row with NaN is left out.
    noise_variance : float, Tensor () or Tensor (n,)
        What is added to the diagonal.

    Examples
    --------
    >>> import torch
    >>> x = torch.linspace(0, 6, 30, requires_grad=True)
    >>> covariance = torch.exp(-0.5 * (x[:, None] - x) ** 2)
    >>> gp_log_marginal_likelihood(covariance, x.sin(), 0.01).backward()
    >>> x.grad.shape
    torch.Size([30])
    """
    n, dtype = len(y), common_dtype(covariance, y)
    noise = torch.as_tensor(noise_variance, dtype=torch.float64, device=y.device)
    require_shape("covariance", covariance, (n, n))
    require_shape("y", y, (n,), (n, y.shape[-1]))
    require_shape("noise_variance", noise, (), (1,), (n,))
    matrix, columns = covariance.double(), y.double().reshape(n, -1)
    matrix = ((matrix + matrix.T) / 2).diagonal_scatter(matrix.diagonal() + noise)
    if not (known := ~columns.isnan().any(1)).all():
        if not columns[~known].isnan().all():
            raise InputError("A row of y lacks only some of its targets; call this once for each target.")
        matrix, columns = matrix[known][:, known], columns[known]
    return _GaussianLogDensity.apply(matrix, columns).to(dtype)


class _GaussianLogDensity(torch.autograd.Function):
    """With alpha = C^-1 y, the gradient is -alpha in y, and (alpha alpha' - C^-1) / 2 for each target in C."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, y: Tensor) -> Tensor:
        cholesky = linalg.cholesky_(matrix.detach().clone(memory_format=torch.contiguous_format))
        if cholesky is None or not cholesky.diagonal().isfinite().all():
            raise DivergedError(
                "The covariance is not positive definite; compute it in float64, or raise noise_variance."
            )
        whitened = linalg.solve_lower(cholesky, y.detach())
        ctx.save_for_backward(cholesky, linalg.solve_lower(cholesky, whitened, transposed=True))
        return -0.5 * (
            whitened.square().sum() + y.shape[1] * linalg.log_det_from_cholesky(cholesky) + y.numel() * LOG_2PI
        )

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        cholesky, alpha = ctx.saved_tensors
        lower = linalg.cholesky_inverse_(cholesky.clone())
        inverse = lower + lower.tril(-1).T
        return inverse.addmm_(alpha, alpha.T, beta=-alpha.shape[1]).mul_(weight / 2), -weight * alpha
