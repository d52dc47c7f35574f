"""The exact process's log-likelihood and posterior, as functions that a network can be trained through.

They compute in float64, and answer in the dtype of their arguments.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from lvm_lightning.core.numerics.arguments import common_dtype, masked, require_shape
from lvm_lightning.core.numerics.tracing import shows_any
from lvm_lightning.errors import DivergedError, InputError
from lvm_lightning.gp.exact import ConditionedProcess


class Function(NamedTuple):
    mean: Tensor  # (..., rows), or (..., rows, targets)
    covariance: Tensor  # (..., rows, rows)
    log_likelihood: Tensor  # (...)


def gp_log_marginal_likelihood(
    covariance: Tensor, y: Tensor, noise_variance: Tensor | float = 0.0, *, mask: Tensor | None = None
) -> Tensor:
    """Return log N(y; 0, covariance + noise_variance I) in nats, for all rows of each process together.

    It is differentiable in every tensor, and so in whatever they were computed from.

    Parameters
    ----------
    covariance : Tensor (..., n, n)
        The kernel's values between all rows. Leading axes are a batch of processes, and 1 there stands for all.
    y : Tensor (..., n) or (..., n, targets)
        The targets less their prior mean, with as many leading axes. Several are independent given the kernel. A row
        with NaN is left out.
    noise_variance : float, Tensor (), Tensor (n,) or Tensor (..., n)
        What is added to the diagonal.
    mask : Tensor (..., n) of bool or None
        True where a row is observed.

    Examples
    --------
    >>> import torch
    >>> x = torch.linspace(0, 6, 30, requires_grad=True)
    >>> covariance = torch.exp(-0.5 * (x[:, None] - x) ** 2)
    >>> gp_log_marginal_likelihood(covariance, x.sin(), 0.01).backward()
    >>> x.grad.shape
    torch.Size([30])
    """
    return _conditioned(covariance, y, noise_variance, mask).log_marginal_likelihood().to(common_dtype(covariance, y))


def gp_posterior(
    covariance: Tensor, y: Tensor, noise_variance: Tensor | float = 0.0, *, mask: Tensor | None = None
) -> Function:
    """Return the `mean` and `covariance` of the function at all rows, and the `log_likelihood` of the observed ones.

    To predict, add the new rows to `covariance`, with NaN in y. The arguments are those of
    `gp_log_marginal_likelihood`.

    Examples
    --------
    >>> import torch
    >>> x, y = torch.tensor([0.0, 1.0, 0.5]), torch.tensor([1.0, -1.0, torch.nan])
    >>> gp_posterior(torch.exp(-0.5 * (x[:, None] - x) ** 2), y, 0.01).mean.round(decimals=1).abs()
    tensor([1., 1., 0.])
    """
    process, prior = _conditioned(covariance, y, noise_variance, mask), _symmetric(covariance)
    mean, removed = process.at(prior)
    parts = mean if y.ndim == covariance.ndim else mean[..., 0], prior - removed @ removed.mT
    return Function(*(part.to(common_dtype(covariance, y)) for part in (*parts, process.log_marginal_likelihood())))


def _symmetric(covariance: Tensor) -> Tensor:
    return (covariance.double() + covariance.mT) / 2


def _conditioned(
    covariance: Tensor, y: Tensor, noise_variance: Tensor | float, mask: Tensor | None
) -> ConditionedProcess:
    axes = max(0, covariance.ndim - 2)
    if y.ndim not in (axes + 1, axes + 2):
        raise InputError(f"y has shape {tuple(y.shape)}; give it the leading axes of covariance, and then its rows.")
    columns = masked(y, mask).double()
    columns = columns if y.ndim == axes + 2 else columns[..., None]
    batch, n = columns.shape[:axes], columns.shape[axes]
    shared = [1 if own == 1 else size for own, size in zip(covariance.shape, batch, strict=False)]
    require_shape("covariance", covariance, (*shared, n, n))
    noise = torch.as_tensor(noise_variance, dtype=torch.float64, device=y.device)
    require_shape("noise_variance", noise, (), (1,), *dict.fromkeys([(n,), (*batch, n)]))
    if shows_any(columns.isnan().any(-1) != columns.isnan().all(-1)):
        raise InputError("A row of y lacks only some of its targets; call this once for each target.")
    process = ConditionedProcess(_symmetric(covariance), columns, noise)
    if shows_any(~process.cholesky.diagonal(dim1=-2, dim2=-1).isfinite()):
        raise DivergedError("The covariance is not positive definite; compute it in float64, or raise noise_variance.")
    return process
