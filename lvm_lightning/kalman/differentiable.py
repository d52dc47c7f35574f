"""The exact models' log-likelihoods, as functions that a network can be trained through.

Both compute in float64, and take their gradients in closed form from the same code that fits the models.
"""

from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lvm_lightning.core.numerics import linalg
from lvm_lightning.core.numerics.densities import LOG_2PI
from lvm_lightning.errors import DivergedError, InputError
from lvm_lightning.kalman import learning
from lvm_lightning.kalman.inference import Posterior, System
from lvm_lightning.kalman.scan import symmetric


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
    n, dtype = len(y), _common_dtype(covariance, y)
    noise = torch.as_tensor(noise_variance, dtype=torch.float64, device=y.device)
    _require_shape("covariance", covariance, (n, n))
    _require_shape("y", y, (n,), (n, y.shape[-1]))
    _require_shape("noise_variance", noise, (), (1,), (n,))
    matrix, columns = covariance.double(), y.double().reshape(n, -1)
    matrix = symmetric(matrix).diagonal_scatter(matrix.diagonal() + noise)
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


def kalman_log_likelihood(
    x: Tensor,
    transition_matrix: Tensor,
    transition_covariance: Tensor,
    observation_matrix: Tensor,
    observation_covariance: Tensor,
    initial_mean: Tensor | None = None,
    initial_covariance: Tensor | None = None,
) -> Tensor:
    """Return log p(x) in nats for each whole series, where z_t ~ N(A z_t-1, Q) and x_t ~ N(C z_t, R).

    It is differentiable once in every tensor. Subtract an offset, or the effect of inputs, from x.

    Parameters
    ----------
    x : Tensor (steps, columns) or (series, steps, columns)
        The observations, with NaN for missing. The result has the shape () or (series,).
    transition_matrix : Tensor (states, states)
        A.
    transition_covariance : Tensor (states, states) or (states,)
        Q, or its diagonal. It may be singular.
    observation_matrix : Tensor (columns, states)
        C.
    observation_covariance : Tensor (columns, columns) or (columns,)
        R, or its diagonal, which is faster.
    initial_mean : Tensor (states,) or None
        The mean of the first state. None is 0.
    initial_covariance : Tensor (states, states), (states,) or None
        Its covariance, or the diagonal of that. None is I.

    Examples
    --------
    >>> import torch
    >>> x, one, noise = torch.randn(50, 1).cumsum(0), torch.ones(1, 1), torch.ones(1, requires_grad=True)
    >>> kalman_log_likelihood(x, one, one, one, noise).backward()
    >>> noise.grad.shape
    torch.Size([1])
    """
    if x.ndim not in (2, 3) or not x.numel():
        raise InputError(f"x has shape {tuple(x.shape)}; give (steps, columns) or (series, steps, columns).")
    d, k = x.shape[-1], len(transition_matrix)
    mean = x.new_zeros(k) if initial_mean is None else initial_mean
    _require_shape("transition_matrix", transition_matrix, (k, k))
    _require_shape("observation_matrix", observation_matrix, (d, k))
    _require_shape("initial_mean", mean, (k,))
    Q = _covariance("transition_covariance", transition_covariance, k)
    R = _covariance("observation_covariance", observation_covariance, d)
    first = _covariance("initial_covariance", x.new_ones(k) if initial_covariance is None else initial_covariance, k)
    if torch.linalg.cholesky_ex(R.detach()).info:
        raise DivergedError("observation_covariance is not positive definite; keep its variances above 0.")
    parts = x.reshape(-1, *x.shape[-2:]), transition_matrix, Q, observation_matrix, R, mean, first
    values = _KalmanLogDensity.apply(observation_covariance.ndim == 1, *(part.double() for part in parts))
    return values.view(x.shape[:-2]).to(_common_dtype(x, transition_matrix, observation_matrix))


class _KalmanLogDensity(torch.autograd.Function):
    """The smoother gives the gradient in the system. That in x is -R^-1 (x - C E[z | the whole series])."""

    @staticmethod
    def forward(
        ctx: Any, diagonal: bool, x: Tensor, A: Tensor, Q: Tensor, C: Tensor, R: Tensor, *first: Tensor
    ) -> Tensor:
        parts: Any = (part.detach() for part in (A, Q, C, x.new_zeros(len(C)), R, *first))
        system = System(*parts)._replace(diagonal=diagonal)
        ctx.posterior = Posterior(system, x.detach().flatten(0, 1), [x.shape[1]] * len(x))
        return ctx.posterior.log_densities().view(x.shape[:2]).sum(1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        whole, steps = ctx.posterior, ctx.posterior.lengths[0]
        x = whole.x.view(len(weights), steps, -1)
        by_x = -weights[:, None, None] * whole.noise.times(whole.residuals(whole.smoothed_columns)).view_as(x)
        totals: list[Any] = [0] * 6
        for weight in weights.unique():  # an E-step sums over series, so those of one weight share it
            own = x[weights == weight]
            posterior = whole if len(own) == len(x) else Posterior(whole.system, own.flatten(0, 1), [steps] * len(own))
            moves, rows, first = learning.e_step(posterior).each()
            gradients = [moves.by_coefficient, moves.by_covariance, rows.by_coefficient[:, :-1], rows.by_covariance]
            gradients += [first.by_coefficient[:, 0], first.by_covariance]
            totals = [total + weight * gradient for total, gradient in zip(totals, gradients, strict=True)]
        return None, by_x, *totals


def _covariance(name: str, given: Tensor, size: int) -> Tensor:
    _require_shape(name, given, (size, size), (size,))
    if (given if given.ndim == 1 else given.diagonal()).lt(0).any():
        raise InputError(f"{name} has a negative variance; compute it from a logarithm or a Cholesky factor.")
    return given.double().diag_embed() if given.ndim == 1 else symmetric(given.double())


def _require_shape(name: str, given: Tensor, *shapes: tuple[int, ...]) -> None:
    if given.shape not in shapes:
        raise InputError(f"{name} has shape {tuple(given.shape)}; it must be {' or '.join(map(str, shapes))}.")


def _common_dtype(*tensors: Tensor) -> torch.dtype:
    return reduce(torch.promote_types, (tensor.dtype for tensor in tensors), torch.float32)
