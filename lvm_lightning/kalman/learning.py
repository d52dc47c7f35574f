"""EM and the exact gradient for a state-space model.

The model is three regressions, y ~ N(coefficient u, covariance): of a state on the last, of a row on its state and 1,
and of the first state on 1. One E-step gives the likelihood's gradient in each, and its EM update follows from that.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from lvm_lightning.core.numerics import linalg
from lvm_lightning.core.numerics.statistics import Statistics
from lvm_lightning.kalman import covariances
from lvm_lightning.kalman.inference import KalmanSmoother
from lvm_lightning.kalman.scan import symmetric
from lvm_lightning.kalman.system import System


class LinearEquation(NamedTuple):
    coefficient: Tensor
    covariance: Tensor


class Learnable(NamedTuple):
    """What a fit may change in one regression."""

    columns: list[int]  # of the coefficient
    floor: Tensor | None = None  # of the variances; None holds the covariance
    ties: Tensor | None = None  # a diagonal covariance: its entries with the same number are equal
    # A given matrix with NaN has these masks of its free entries. EM's closed forms do not hold then.
    in_coefficient: Tensor | None = None
    in_covariance: Tensor | None = None

    @property
    def learns_full_covariance(self) -> bool:
        return self.floor is not None and self.ties is None

    @property
    def is_partial(self) -> bool:
        return self.in_coefficient is not None or self.in_covariance is not None


@dataclass
class RegressionSums(Statistics):
    by_coefficient: Tensor  # the log-likelihood's gradient
    by_covariance: Tensor
    gram: Tensor  # sums of E[u u'], for each output or one for all
    count: Tensor


@dataclass
class SmoothedSums(Statistics):
    log_likelihood: Tensor
    transition: RegressionSums
    observation: RegressionSums
    initial: RegressionSums

    def each(self) -> tuple[RegressionSums, ...]:
        return self.transition, self.observation, self.initial


def regressions(system: System) -> list[LinearEquation]:
    steps = torch.broadcast_shapes(system.C.shape[:-1], system.offset.shape)
    return [
        LinearEquation(system.A, system.Q),
        LinearEquation(torch.cat([system.C.expand(*steps, -1), system.offset.expand(steps)[..., None]], -1), system.R),
        LinearEquation(system.initial_mean[:, None], system.initial_covariance),
    ]


def with_regressions(system: System, parts: list[LinearEquation]) -> System:
    (A, Q), (loadings, R), (mean, covariance) = parts
    C, offset = loadings[..., :-1], loadings[..., -1]
    C, offset = C[0] if C.ndim > system.C.ndim else C, offset[0] if offset.ndim > system.offset.ndim else offset
    values = A, Q, C, offset, R, mean[:, 0], covariance
    changes: dict[str, Any] = {name: value.contiguous() for name, value in zip(System._fields, values, strict=False)}
    return system._replace(**changes)


def e_step(posterior: KalmanSmoother, moves_a: bool = False) -> SmoothedSums:
    """Take the E-step: return the log-likelihood, and for each regression its gradients and the sums of E[u u'].

    Means have a column for each entry of e ~ N(0, I), so the expectation of a product is its sum over columns.
    The gradient in A lacks the part of a diffuse start, unless the fit `moves_a`.
    """
    noise, (mean, covariance), (next_r, next_N) = (
        posterior.noise,
        posterior.smoothed_columns,
        posterior.next_gradients(),
    )
    u, goes_on = F.pad(mean, (0, 0, 0, 1)), posterior.has_next
    u[:, -1, 0] = 1
    second = F.pad(covariance, (0, 1, 0, 1)) + (u * u.mT if u.shape[2] == 1 else u @ u.mT)
    known_start = posterior.backward[1][1:] * goes_on[:, None, None] if posterior.extra and moves_a else next_N
    by_transition = _products(next_r, mean) - torch.einsum("tij,tjk->ik", known_start, posterior.cross_covariance())
    transition = RegressionSums(
        by_transition + posterior.through_delta() if posterior.extra and moves_a else by_transition,
        0.5 * (_products(next_r, next_r) - next_N.sum(0)),
        torch.tensordot(goes_on, second, 1)[None, :-1, :-1],
        goes_on.sum()[None],
    )
    weighted = noise.times(posterior.residuals(posterior.smoothed_columns))
    by_loading, by_noise = noise.expected(covariance)
    gram = noise.sums(second)
    by_coefficient = _products(weighted, u) - F.pad(by_loading, (0, 1))
    is_diagonal = posterior.system.has_diagonal_noise
    squares = weighted.square().sum((0, 2))[:, None] if is_diagonal else _products(weighted, weighted)
    by_covariance = 0.5 * (squares + by_noise)
    observation = RegressionSums(by_coefficient, by_covariance, gram, gram[:, -1, -1])
    first_r, first_N = posterior.first_gradients()
    by_covariance, count = 0.5 * (_products(first_r, first_r) - first_N.sum(0)), u.new_full((1,), len(first_r))
    initial = RegressionSums(first_r.sum(0)[:, :1], by_covariance, count[:, None, None], count)
    return SmoothedSums(posterior.log_likelihood(), transition, observation, initial)


def _products(a: Tensor, b: Tensor) -> Tensor:
    """Sum a b' over steps and columns."""
    return a.mT.flatten(0, 1).T @ b.mT.flatten(0, 1)


def _gram_cholesky(sums: RegressionSums, free: Learnable) -> Tensor:
    gram = sums.gram[:, free.columns][:, :, free.columns]
    if (mask := free.in_coefficient) is not None:
        gram = gram * linalg.outer(mask, mask) + (~mask).diag_embed()
    return torch.linalg.cholesky_ex(gram + (1e-12 * gram.diagonal(dim1=1, dim2=2) + 1e-300).diag_embed()).L


def _by_tie(values: Tensor, ties: Tensor) -> Tensor:
    return values.new_zeros(len(ties)).index_add(0, ties, values.expand(len(ties)))[ties]


def m_step(now: LinearEquation, sums: RegressionSums, free: Learnable) -> LinearEquation:
    """Take the M-step of one regression, which is least squares written in terms of the gradients G.

    With S the covariance, the sum of E[error u'] is S G_coefficient, and that of E[error error'] is 2 S G_S S + n S.
    The coefficient moves by sum E[error u'] (sum E[u u'])^-1, and S becomes the mean square of the new errors.
    """
    coefficient, covariance = now.coefficient.clone(), now.covariance
    is_full = free.learns_full_covariance  # otherwise only the diagonal is of use
    moved = covariance @ sums.by_covariance @ covariance if is_full else covariance.square() * sums.by_covariance
    squares = 2 * moved + sums.count[:, None] * covariance
    if free.columns:
        cross = covariances.times(covariance, sums.by_coefficient[:, free.columns])
        change = torch.cholesky_solve(cross[..., None], _gram_cholesky(sums, free))[..., 0]
        coefficient[:, free.columns] += change
        squares -= (change * cross).sum(1, keepdim=True) if covariances.is_column(squares) else change @ cross.T
    if free.floor is not None and free.ties is not None:
        variances = _by_tie(covariances.variances(squares), free.ties) / _by_tie(sums.count, free.ties).clamp(min=1)
        covariance = covariances.diagonal_like(covariance, variances.maximum(free.floor))
    elif free.floor is not None:
        floors = torch.outer(free.floor, free.floor).sqrt()
        values, vectors = torch.linalg.eigh(symmetric(squares) / sums.count.clamp(min=1) / floors)
        covariance = symmetric((vectors * values.clamp(min=1)) @ vectors.T) * floors
    return LinearEquation(coefficient, covariance)


class OneStepErrors(NamedTuple):
    """Errors with the covariance `own` + `shared` `shared`'. Its methods return maps of matrices."""

    own: Tensor
    shared: Tensor

    @classmethod
    def of_each_regression(cls, system: System) -> list[Self]:
        nothing, moved = system.Q[:, :0], system.C @ _scaled_sqrt(system.Q)
        return [cls(system.Q, nothing), cls(system.R, moved), cls(system.initial_covariance, nothing)]

    def times_std(self) -> Callable[[Tensor], Tensor]:
        variances = covariances.variances(self.own) + self.shared.square().sum(1)
        return variances.sqrt().where(variances > 0, 1)[:, None].mul

    def times_sqrt(self) -> Callable[[Tensor], Tensor]:
        """With a diagonal D and the SVD D^-1/2 shared = U S V', a root is D^1/2 (I + U (sqrt(1 + S^2) - 1) U')."""
        if self.own.shape[0] == self.own.shape[1]:
            return _scaled_sqrt(self.own + self.shared @ self.shared.T).matmul
        U, S, _ = torch.linalg.svd(self.shared / (std := self.own.sqrt()), full_matrices=False)
        return lambda matrix: std * matrix.addmm(U * ((1 + S.square()).sqrt() - 1), U.T @ matrix)


def local_coordinates(
    now: LinearEquation, sums: RegressionSums, free: Learnable, errors: OneStepErrors, least: Tensor
) -> tuple[int, Callable[[Tensor], LinearEquation]]:
    """Return a number of coordinates for L-BFGS, and the map from them to a regression, with `now` at their origin.

    They are scaled so that the likelihood's Hessian is near a multiple of I, and they let a variance reach its floor.
    The outputs' one-step `errors` set how well the coefficient is known.
    A standard deviation moves in proportion to itself, or to that in `least` if it is smaller.
    """
    size, count, mask = now.covariance.shape[-2], sums.count.clamp(min=1), free.in_coefficient
    split = size * len(free.columns) if mask is None else int(mask.sum())
    floor = covariances.diagonal_like(now.covariance, count.new_zeros(size) if free.floor is None else free.floor)
    above = _shared(now.covariance) - floor
    above = above if free.in_covariance is None else above * free.in_covariance
    above = _scaled_sqrt(above) if free.learns_full_covariance else covariances.variances(above).clamp(min=0)
    whitening = torch.linalg.inv_ex(_gram_cholesky(sums, free)).inverse
    times_error_sqrt = errors.times_sqrt() if mask is None else errors.times_std()  # with a mask, rows must not mix

    def coefficient_at(theta: Tensor) -> Tensor:
        coefficient = now.coefficient.clone()
        if free.columns:
            theta = theta if mask is None else theta.new_zeros(mask.shape).masked_scatter(mask, theta)
            coefficient[..., free.columns] += times_error_sqrt((theta.view(size, 1, -1) @ whitening)[:, 0])
        return coefficient

    def covariance_at(theta: Tensor) -> Tensor:
        if free.floor is None:
            return now.covariance
        if free.ties is not None:
            unit = (above.maximum(covariances.variances(least)) / (2 * _by_tie(count, free.ties))).sqrt()
            covariance = floor + covariances.diagonal_like(floor, (above.sqrt() + unit * theta[free.ties]).square())
        else:
            step = symmetric(theta.view(size, size)) * (1 if free.in_covariance is None else free.in_covariance)
            moved = above + above @ step / (2 * count).sqrt()
            covariance = floor + moved @ moved.T
        return covariance if free.in_covariance is None else covariance.where(free.in_covariance, now.covariance)

    def at(theta: Tensor) -> LinearEquation:
        return LinearEquation(coefficient_at(theta[:split]), covariance_at(theta[split:]))

    return split + (0 if free.floor is None else size if free.ties is not None else size**2), at


def _shared(matrix: Tensor) -> Tensor:
    """Return the first of a matrix that varies. The entries that are learned are the same at all steps."""
    return matrix[0] if matrix.ndim == 3 else matrix


def _scaled_sqrt(covariance: Tensor) -> Tensor:
    """Return the square root of a covariance that a change of units only rescales."""
    scale = covariance.diagonal().clamp(min=1e-300).sqrt()[:, None]
    values, vectors = torch.linalg.eigh(covariance / scale / scale.T)
    return scale * (vectors * values.clamp(min=0).sqrt()) @ vectors.T


def with_gradient(expected: SmoothedSums, parts: list[LinearEquation]) -> Tensor:
    """Return the log-likelihood, tied to `parts` so that autograd finds its gradient."""
    value = expected.log_likelihood
    for (coefficient, covariance), sums in zip(parts, expected.each(), strict=True):
        value = value + (sums.by_coefficient * _shared(coefficient - coefficient.detach())).sum()
        value = value + (sums.by_covariance * _shared(covariance - covariance.detach())).sum()
    return value
