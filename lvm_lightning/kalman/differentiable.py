"""The Kalman model's filter, smoother and sampler, as functions that a network can be trained through.

They compute in float64, and answer in the dtype of their arguments.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from lvm_lightning.core.numerics.arguments import common_dtype, masked, require_shape
from lvm_lightning.core.numerics.tracing import shows_any
from lvm_lightning.errors import DivergedError, InputError
from lvm_lightning.kalman import covariances
from lvm_lightning.kalman.inference import GaussianStates, KalmanSmoother
from lvm_lightning.kalman.sampling import draw_states
from lvm_lightning.kalman.scan import symmetric
from lvm_lightning.kalman.steps import Steps
from lvm_lightning.kalman.system import System


class States(NamedTuple):
    mean: Tensor  # (..., steps, states)
    covariance: Tensor  # (..., steps, states, states)
    log_likelihood: Tensor  # (...), of each whole series


def kalman_filter(
    x: Tensor,
    transition_matrix: Tensor,
    transition_covariance: Tensor,
    observation_matrix: Tensor,
    observation_covariance: Tensor,
    initial_mean: Tensor | None = None,
    initial_covariance: Tensor | None = None,
    *,
    mask: Tensor | None = None,
) -> States:
    """Return the `mean` and `covariance` of each state given the steps up to it, and each series' `log_likelihood`.

    The model is z_t+1 ~ N(A z_t, Q) and x_t ~ N(C z_t, R). Subtract an offset, or the effect of inputs, from x. The
    results are differentiable in every tensor. Each of A, Q, C and R may have the leading axes (steps,) or
    (series, steps), in which 1 stands for all, and the initial state may have the axis (series,).

    Parameters
    ----------
    x : Tensor (steps, columns) or (series, steps, columns)
        The observations, with NaN for missing. The results have its leading axes.
    transition_matrix : Tensor (states, states)
        A. Where it varies, that of step t leads to step t + 1.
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
    mask : Tensor of bool or None
        True where a cell is observed, in the shape of x, or without its last axis for whole steps.

    Examples
    --------
    >>> import torch
    >>> x, one = torch.randn(8, 50, 1).cumsum(1), torch.ones(1, 1)
    >>> kalman_filter(x, one, one, one, one).covariance.shape
    torch.Size([8, 50, 1, 1])
    """
    parts = transition_matrix, transition_covariance, observation_matrix, observation_covariance
    batch = _Batch(masked(x, mask), *parts, initial_mean, initial_covariance)
    return batch.states((posterior := batch.posterior()).filtered(), posterior)


def kalman_smoother(
    x: Tensor,
    transition_matrix: Tensor,
    transition_covariance: Tensor,
    observation_matrix: Tensor,
    observation_covariance: Tensor,
    initial_mean: Tensor | None = None,
    initial_covariance: Tensor | None = None,
    *,
    mask: Tensor | None = None,
) -> States:
    """Return the `mean` and `covariance` of each state given its whole series, and each series' `log_likelihood`.

    The arguments are those of `kalman_filter`.

    Examples
    --------
    >>> import torch
    >>> x, one = torch.tensor([[0.0], [torch.nan], [4.0]]), torch.ones(1, 1)
    >>> kalman_smoother(x, one, one, one, 1e-9 * one).mean[1].round()
    tensor([2.])
    """
    parts = transition_matrix, transition_covariance, observation_matrix, observation_covariance
    batch = _Batch(masked(x, mask), *parts, initial_mean, initial_covariance)
    return batch.states((posterior := batch.posterior()).smoothed, posterior)


def kalman_sample(
    x: Tensor,
    transition_matrix: Tensor,
    transition_covariance: Tensor,
    observation_matrix: Tensor,
    observation_covariance: Tensor,
    initial_mean: Tensor | None = None,
    initial_covariance: Tensor | None = None,
    *,
    mask: Tensor | None = None,
) -> Tensor:
    """Draw one path of the states for each series, given its observed cells: (..., steps, states).

    The draw is reparameterized, and so differentiable. A series without any cell gives a draw from the prior. The
    arguments are those of `kalman_filter`.

    Examples
    --------
    >>> import torch
    >>> x, one = torch.randn(50, 1).cumsum(0), torch.ones(1, 1)
    >>> kalman_sample(x.expand(20, -1, -1), one, one, one, one).shape
    torch.Size([20, 50, 1])
    """
    parts = transition_matrix, transition_covariance, observation_matrix, observation_covariance
    batch = _Batch(masked(x, mask), *parts, initial_mean, initial_covariance)
    return batch.as_given(draw_states(batch.system, batch.steps))


def kalman_log_likelihood(
    x: Tensor,
    transition_matrix: Tensor,
    transition_covariance: Tensor,
    observation_matrix: Tensor,
    observation_covariance: Tensor,
    initial_mean: Tensor | None = None,
    initial_covariance: Tensor | None = None,
    *,
    mask: Tensor | None = None,
) -> Tensor:
    """Return log p(x) in nats for each whole series, as () or (series,). The arguments are those of `kalman_filter`.

    Examples
    --------
    >>> import torch
    >>> x, one, noise = torch.randn(50, 1).cumsum(0), torch.ones(1, 1), torch.ones(1, requires_grad=True)
    >>> kalman_log_likelihood(x, one, one, one, noise).backward()
    >>> noise.grad.shape
    torch.Size([1])
    """
    parts = transition_matrix, transition_covariance, observation_matrix, observation_covariance
    return kalman_filter(x, *parts, initial_mean, initial_covariance, mask=mask).log_likelihood


class _Batch:
    """A user's arguments, checked, with the series laid end to end."""

    def __init__(
        self, x: Tensor, A: Tensor, Q: Tensor, C: Tensor, R: Tensor, mean: Tensor | None, covariance: Tensor | None
    ) -> None:
        if x.ndim not in (2, 3) or not x.numel():
            raise InputError(f"x has shape {tuple(x.shape)}; give (steps, columns) or (series, steps, columns).")
        self.leading, self.dtype = x.shape[:-1], common_dtype(x, A, C)
        series, (steps, d), k = x.shape[:-2].numel(), x.shape[-2:], A.shape[-1] if A.ndim else 1
        self.steps = Steps.of(x.double().reshape(-1, d), [steps] * series)

        mean = x.new_zeros(k) if mean is None else mean
        require_shape("initial_mean", mean, (k,), *[(series, k)] if mean.ndim > 1 else [])
        covariance = _covariance("initial_covariance", x.new_ones(k) if covariance is None else covariance, k)
        require_shape("initial_covariance", covariance, (k, k), (series, k, k))
        if R.ndim == 1:
            noise = _checked("observation_covariance", R, d)[:, None]
        else:
            noise = self._by_step("observation_covariance", _covariance("observation_covariance", R, d), d, d)
        self.system = System(
            self._by_step("transition_matrix", A, k, k),
            self._by_step("transition_covariance", _covariance("transition_covariance", Q, k), k, k),
            self._by_step("observation_matrix", C, d, k),
            x.new_zeros(d, dtype=torch.float64),
            noise,
            mean.double(),
            covariance,
        )
        if shows_any(covariances.is_singular(noise.detach())):
            raise DivergedError("observation_covariance is not positive definite; keep its variances above 0.")

    def _by_step(self, name: str, matrix: Tensor, *shape: int) -> Tensor:
        own = matrix.shape[:-2]
        if len(own) > len(self.leading) or any(
            a not in (1, b) for a, b in zip(own[::-1], self.leading[::-1], strict=False)
        ):
            raise InputError(
                f"{name} has shape {tuple(matrix.shape)}; it must be {shape}, or by step {(*self.leading, *shape)}."
            )
        require_shape(name, matrix, (*own, *shape))
        return matrix.double().expand(*self.leading, *shape).reshape(-1, *shape) if own else matrix.double()

    def posterior(self) -> KalmanSmoother:
        return KalmanSmoother(self.system, self.steps.x, self.steps.lengths)

    def as_given(self, by_step: Tensor) -> Tensor:
        return by_step.unflatten(0, self.leading).to(self.dtype)

    def states(self, states: GaussianStates, posterior: KalmanSmoother) -> States:
        log_likelihood = posterior.log_densities().view(self.leading).sum(-1).to(self.dtype)
        return States(self.as_given(states.mean), self.as_given(states.covariance), log_likelihood)


def _checked(name: str, given: Tensor, size: int) -> Tensor:
    require_shape(name, given, (*given.shape[:-2], size, size), (size,))
    if shows_any((given if given.ndim == 1 else given.diagonal(dim1=-2, dim2=-1)) < 0):
        raise InputError(f"{name} has a negative variance; compute it from a logarithm or a Cholesky factor.")
    return given.double()


def _covariance(name: str, given: Tensor, size: int) -> Tensor:
    given = _checked(name, given, size)
    return given.diag_embed() if given.ndim == 1 else symmetric(given)
