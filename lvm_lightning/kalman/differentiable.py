"""The Kalman filter's log-likelihood in float64, as a function that a network can be trained through.

Its gradient is in closed form, from the same code that fits the model.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lvm_lightning.core.numerics.arguments import common_dtype, require_shape
from lvm_lightning.errors import DivergedError, InputError
from lvm_lightning.kalman import learning
from lvm_lightning.kalman.inference import Posterior, System
from lvm_lightning.kalman.scan import symmetric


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
    require_shape("transition_matrix", transition_matrix, (k, k))
    require_shape("observation_matrix", observation_matrix, (d, k))
    require_shape("initial_mean", mean, (k,))
    Q = _covariance("transition_covariance", transition_covariance, k)
    R = _covariance("observation_covariance", observation_covariance, d)
    first = _covariance("initial_covariance", x.new_ones(k) if initial_covariance is None else initial_covariance, k)
    if torch.linalg.cholesky_ex(R.detach()).info:
        raise DivergedError("observation_covariance is not positive definite; keep its variances above 0.")
    parts = x.reshape(-1, *x.shape[-2:]), transition_matrix, Q, observation_matrix, R, mean, first
    values = _KalmanLogDensity.apply(observation_covariance.ndim == 1, *(part.double() for part in parts))
    return values.view(x.shape[:-2]).to(common_dtype(x, transition_matrix, observation_matrix))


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
    require_shape(name, given, (size, size), (size,))
    if (given if given.ndim == 1 else given.diagonal()).lt(0).any():
        raise InputError(f"{name} has a negative variance; compute it from a logarithm or a Cholesky factor.")
    return given.double().diag_embed() if given.ndim == 1 else symmetric(given.double())
