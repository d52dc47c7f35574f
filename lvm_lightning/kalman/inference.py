"""Filtering and smoothing by associative scans, in the state's dimension. Several series lie end to end.

A diffuse start adds B delta to the first state, with delta flat. Every mean is linear in delta, so it is carried as
a matrix: its value at delta = 0, then a column for each entry of delta. Uncertain coefficients of regressors, which
move the data by `effects` times e ~ N(0, I), are carried in the same way, in columns between the first and delta's.
"""

import math
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lvm_lightning.core.numerics import linalg
from lvm_lightning.kalman.noise import noise_of
from lvm_lightning.kalman.scan import Parts, affine, scan, symmetric
from lvm_lightning.kalman.system import System

_FLAT = 1e12  # the variance of delta. It enters only as a precision, so it costs no digits
_SERIES_CELLS = 2**12  # of all its steps' squares, above which a series is summed by one product


class GaussianStates(NamedTuple):
    mean: Tensor
    covariance: Tensor

    def std(self) -> Tensor:
        return self.covariance.diagonal(dim1=-2, dim2=-1).clamp(min=0).sqrt()


def _one_plus(a: Tensor, b: Tensor) -> Tensor:
    product = a @ b
    product.diagonal(dim1=-2, dim2=-1).add_(1)
    return product


def _apply(state: Parts, step: Parts, ahead: Tensor | None = None) -> Parts:
    """A step weighs its state by exp(h' z - z' J z / 2), and moves it on to N(A z + b, Q)."""
    (mean, covariance), (A, b, Q, h, J) = state, step
    ahead = A @ linalg.small_inverse(_one_plus(covariance, J)) if ahead is None else ahead
    return b.baddbmm(ahead, mean.baddbmm(covariance, h)), symmetric(Q.baddbmm(ahead @ covariance, A.mT))


def _join(first: Parts, second: Parts) -> Parts:
    """Compose two steps of the filter into one (Sarkka and Garcia-Fernandez, 2021)."""
    (A, b, Q, h, J), (next_A, _, _, next_h, next_J) = first, second
    contraction = linalg.small_inverse(_one_plus(Q, next_J))
    ahead, back = next_A @ contraction, (contraction @ A).mT
    joined_h = h.baddbmm(back, next_h.baddbmm(next_J, b, alpha=-1))
    return ahead @ A, *_apply((b, Q), second, ahead), joined_h, symmetric(J.baddbmm(back @ next_J, A))


def end_to_end(system: System, first: GaussianStates, last: Tensor, steps: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return each step's transition (A, b, Q). That of a series' `last` step leads to the next's `first` state."""
    A, b, Q = (part.expand(steps, system.states, -1) for part in (system.A, torch.zeros_like(first.mean[0]), system.Q))
    if len(last) > 1:
        A, b, Q = A.clone(), b.clone(), Q.clone()
        A[last[:-1]], b[last[:-1]], Q[last[:-1]] = 0, first.mean[1:], first.covariance[1:]
    return A, b, Q


class Surroundings(NamedTuple):
    """What the other blocks say about a block of steps that begins or ends inside a series."""

    continues: bool = False  # its first series began in an earlier block
    goes_on: bool = False  # its last series ends in a later one
    entering: Parts | None = None  # the predicted state at its first step
    predicted: Parts | None = None  # those at all its steps, if they are known already
    leaving: Parts | None = None  # r and N after its last step
    squares_before: Tensor | float = 0.0  # the squared errors of its first series' earlier steps
    series_squares: Tensor | None = None  # those of each of its series, whole


class KalmanSmoother:
    """The filter and smoother of x (steps, d), with NaN for missing. Each result is computed when first asked for.

    A matrix that varies must have one entry for each of these steps.
    """

    def __init__(
        self,
        system: System,
        x: Tensor,
        lengths: list[int],
        effects: Tensor | None = None,
        start: Tensor | None = None,
        around: Surroundings | None = None,
    ) -> None:
        """`effects` is (steps, d, entries of e), and `start` is e's effect on each series' initial state."""
        self.system, self.x, self.lengths, self.around = system, x, lengths, around or Surroundings()
        self.effects = x.new_zeros(*x.shape, 0) if effects is None else effects
        self._columns = 1 + self.effects.shape[2]  # before delta's
        sizes = torch.tensor(lengths, device=x.device)
        self.last, self.first = sizes.cumsum(0) - 1, sizes.cumsum(0) - sizes
        self._ending = slice(len(lengths) - self.around.goes_on)  # the series that end here
        self.series = torch.repeat_interleave(sizes, output_size=len(x))
        self.noise = noise_of(system.R, ~x.isnan(), system.C)
        self.extra = system.states * system.diffuse
        self._data = F.pad((x - system.offset).nan_to_num_()[..., None], (0, self._columns - 1 + self.extra))
        self._data[..., 1 : self._columns] = self.effects
        self._h, self._J = _each(system.C.mT, self.noise.times(self._data)), self.noise.information()
        self._A, b, Q, initial = self._moves(start)
        moves, initial = (self._A, b, Q, self._h, self._J), self.around.entering or initial
        self.forward = self.around.predicted or scan(moves, initial, _join, _apply)  # which goes one step further
        self._predicted = GaussianStates(*(part[: len(x)] for part in self.forward))

    @cached_property
    def _contraction(self) -> tuple[Tensor, Tensor]:
        """With P the predicted covariance, (I + P J)^-1 is the textbook's I - K C. Its inverse's log det follows."""
        return linalg.small_inverse_and_log_det(_one_plus(self._predicted.covariance, self._J))

    @cached_property
    def _score(self) -> Tensor:
        """C' F^-1 v, for the one-step error v and its covariance F."""
        return self._contraction[0].mT @ self._h.baddbmm(self._J, self._predicted.mean, alpha=-1)

    @cached_property
    def _filtered(self) -> GaussianStates:
        mean, covariance = self._predicted
        return GaussianStates(mean.baddbmm(covariance, self._score), symmetric(self._contraction[0] @ covariance))

    def _moves(self, start: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Parts]:
        """Return each step's transition (A, b, Q), and the first state."""
        system, count, k = self.system, len(self.lengths), self.system.states
        mean = system.initial_mean.expand(count, k)[..., None]
        covariance = system.initial_covariance.expand(count, k, k)
        mean = F.pad(mean, (0, self._columns - 1)) if start is None else torch.cat([mean, start], 2)
        if system.diffuse:
            mean = torch.cat([mean, covariance.diagonal(dim1=1, dim2=2).sqrt().diag_embed()], 2)
        return *end_to_end(system, GaussianStates(mean, covariance), self.last, len(self.x)), (mean[0], covariance[0])

    @cached_property
    def _errors(self) -> Parts:
        """a'b + c'd is a step's squared whitened error, as a quadratic form in (1, e, delta). Neither is negative."""
        left = self._data - _each(self.system.C, self._filtered.mean)
        return left, self.noise.times(left), self._score, self._filtered.mean - self._predicted.mean

    def _squares(self, rows: slice) -> Tensor:
        """Return some rows of each step's quadratic form."""
        a, b, c, d = self._errors
        return (a[..., rows].mT @ b).baddbmm_(c[..., rows].mT, d)

    def _delta(self, squares: Tensor) -> tuple[GaussianStates, Tensor]:
        """Return delta's posterior, and what integrating it out adds to the log-likelihood."""
        split, own = self._columns, squares[:, -self.extra :]
        precision, cross = own[..., split:].clone(), own[..., :split]
        precision.diagonal(dim1=1, dim2=2).mul_(1 + 1e-14).add_(1 / _FLAT)
        cholesky = torch.linalg.cholesky_ex(precision).L
        covariance, mean = linalg.inverse_from_cholesky(cholesky), -torch.cholesky_solve(cross, cholesky)
        # The flat prior has density (2 pi)^(-1/2) for each state that the data have decided, in the state's unit.
        open_states = (covariance.diagonal(dim1=1, dim2=2).sum(1) / _FLAT).round().clamp(max=self.extra)
        units = (1 - open_states / self.extra) * self.system.initial_covariance.diagonal().log().sum()
        fit, log_det = (mean * cross)[..., 0].sum(1), linalg.log_det_from_cholesky(cholesky)
        return GaussianStates(mean, covariance), 0.5 * (units - fit - log_det - open_states * math.log(_FLAT))

    @cached_property
    def series_squares(self) -> Tensor:
        """The sum of those squares over each series."""
        if self.around.series_squares is not None:
            return self.around.series_squares
        size = self._data.shape[2]
        if len(self.x) * size**2 > _SERIES_CELLS * len(self.lengths):
            by_series = zip(*(part.split(self.lengths) for part in self._errors), strict=True)
            sums = torch.stack(
                [a.flatten(0, 1).T @ b.flatten(0, 1) + c.flatten(0, 1).T @ d.flatten(0, 1) for a, b, c, d in by_series]
            )
        else:
            sums = self.x.new_zeros(len(self.lengths), size, size).index_add_(
                0, self.series, self._squares(slice(None))
            )
        sums[0] += self.around.squares_before
        return sums

    @cached_property
    def _delta_at_end(self) -> tuple[GaussianStates, Tensor]:
        return self._delta(self.series_squares)

    def squares(self) -> Tensor:
        """Return the summed squared errors as a quadratic form in (1, e): at delta = 0, and with delta integrated."""
        squares, split = self.series_squares, self._columns
        before = squares[:, :split, :split]
        after = before.baddbmm(squares[:, :split, split:], self._delta_at_end[0].mean) if self.extra else before
        counted = self._ending if self.extra else slice(None)  # only then do a series' earlier blocks count here too
        return torch.stack([before[counted].sum(0), after[counted].sum(0)])

    @cached_property
    def _delta_so_far(self) -> tuple[GaussianStates, Tensor]:
        rows = slice(self._columns - 1, None)  # those for e would cost the square of the regressors
        sums = [part.cumsum(0) for part in self._squares(rows).split(self.lengths)]
        if isinstance(before := self.around.squares_before, Tensor):
            sums[0] += before[rows]
        return self._delta(torch.cat(sums))

    def _without_delta(
        self, state: GaussianStates, delta: GaussianStates | None = None, sign: int = 1
    ) -> GaussianStates:
        """Integrate delta out, by default given each whole series. The mean keeps its columns for e."""
        if not self.extra:
            return state
        delta = delta or GaussianStates(*(part[self.series] for part in self._delta_at_end[0]))
        effect = state.mean[..., self._columns :]
        covariance = state.covariance.baddbmm(effect @ delta.covariance, effect.mT, alpha=sign)
        return GaussianStates(state.mean[..., : self._columns] + effect @ delta.mean, symmetric(covariance))

    def _log_densities(self) -> Tensor:
        a, b, c, d = (part[..., 0] for part in self._errors)
        return -0.5 * ((a * b).sum(1) + (c * d).sum(1) + self._contraction[1] + self.noise.log_det)

    def log_likelihood(self) -> Tensor:
        return self._log_densities().sum() + (self._delta_at_end[1][self._ending].sum() if self.extra else 0)

    def log_densities(self) -> Tensor:
        """Return log p(x_t | x_1..t-1) of each step."""
        if not self.extra:
            return self._log_densities()
        so_far = self._delta_so_far[1]
        before = so_far.roll(1).index_fill_(0, self.first, 0)
        if isinstance(squares := self.around.squares_before, Tensor):
            before[:1] = self._delta(squares[None])[1]
        return self._log_densities() + so_far - before

    def filtered(self) -> GaussianStates:
        """Return p(z_t | x_1..t)."""
        return marginal(self.filtered_columns())

    def filtered_columns(self) -> GaussianStates:
        return self._without_delta(self._filtered, self._delta_so_far[0] if self.extra else None)

    def predicted(self) -> GaussianStates:
        """Return p(z_t | x_1..t-1)."""
        return marginal(self.predicted_columns())

    def predicted_columns(self) -> GaussianStates:
        if not self.extra:
            return self._without_delta(self._predicted)
        mean, covariance = (part.roll(1, 0) for part in self._delta_so_far[0])
        mean[self.first], covariance[self.first] = 0, _FLAT * torch.eye(self.extra).to(mean)
        return self._without_delta(self._predicted, GaussianStates(mean, covariance))

    def ends(self) -> GaussianStates:
        """Return each series' last filtered state, with its columns for e."""
        last = GaussianStates(*(part[self.last] for part in self._filtered))
        return self._without_delta(last, self._delta_at_end[0] if self.extra else None)

    @cached_property
    def backward(self) -> Parts:
        """Durbin and Koopman's r and N at each predicted state, and after the last. Q need not be invertible."""
        contraction = self._contraction[0]
        steps = (self._A @ contraction).mT, self._score, contraction.mT @ self._J
        after_all = self.around.leaving or (torch.zeros_like(self._score[0]), torch.zeros_like(self._J[0]))
        matrix, shift, information = (part.flip(0) for part in steps)
        return tuple(part.flip(0) for part in affine(matrix, shift, information, after_all))

    @cached_property
    def has_next(self) -> Tensor:
        """1 for a step that its series goes on from, and 0 for a last one."""
        return torch.ones_like(self.x[:, 0]).index_fill_(0, self.last[self._ending], 0)

    def next_gradients(self) -> GaussianStates:
        """Return the log-likelihood's gradient r in each next predicted mean, with columns for e, and curvature N."""
        within = GaussianStates(*(part[1:] * self.has_next[:, None, None] for part in self.backward))
        return self._without_delta(within, sign=-1)

    def first_gradients(self) -> GaussianStates:
        """Return those in the initial mean of each series that starts here."""
        first = GaussianStates(*(part[self.first] for part in self.backward))
        r, N = self._without_delta(first, self._delta_at_end[0] if self.extra else None, sign=-1)
        return GaussianStates(r[int(self.around.continues) :], N[int(self.around.continues) :])

    def through_delta(self) -> Tensor:
        """Return the sum of Cov(r_t+1, z_t) that the uncertainty of delta makes, within each series."""
        r, columns = self.backward[0][1:], slice(self._columns, None)
        effect = self._filtered.mean.baddbmm(self.cross_covariance().mT, r)[..., columns]
        moved = r[..., columns] @ self._delta_at_end[0].covariance[self.series] * self.has_next[:, None, None]
        return torch.einsum("tic,tjc->ij", moved, effect)

    def cross_covariance(self) -> Tensor:
        """Return Cov(z_t+1, z_t | x_1..t) at a known delta."""
        return self._A @ self._filtered.covariance

    @cached_property
    def smoothed(self) -> GaussianStates:
        """The smoothed states, p(z_t | the whole series)."""
        return marginal(self.smoothed_columns)

    @cached_property
    def smoothed_columns(self) -> GaussianStates:
        (r, N), (mean, covariance), cross_covariance = self.backward, self._filtered, self.cross_covariance()
        smoothed = symmetric(covariance.baddbmm(cross_covariance.mT @ N[1:], cross_covariance, alpha=-1))
        return self._without_delta(GaussianStates(mean.baddbmm(cross_covariance.mT, r[1:]), smoothed))

    def residuals(self, state: GaussianStates) -> Tensor:
        """Return x - C z - offset with its columns for e, (steps, d, columns). A missing x counts as the offset."""
        return self._data[..., : self._columns] - _each(self.system.C, state.mean)

    def signal(self, state: GaussianStates) -> tuple[Tensor, Tensor]:
        """Return the mean and variance of x without its noise, for states with their columns for e."""
        mean, variance = observed(self.system, GaussianStates(state.mean[..., 0], state.covariance))
        return mean, variance + self.residuals(state)[..., 1:].square().sum(2)

    def cells(self) -> tuple[Tensor, Tensor]:
        """Return the mean and variance of each missing cell, given the whole series."""
        state, C = self.smoothed_columns, self.system.C
        signal, variance = self.signal(state)
        if not self.system.has_diagonal_noise:  # a step's other residuals tell about the noise in its gaps
            residuals = self.residuals(state)
            noise = self.noise.completed(residuals)
            effect = C - self.noise.completed(C.expand(len(signal), -1, -1))
            variance = ((effect @ state.covariance) * effect).sum(2).clamp(min=0)
            signal, variance = signal + noise[..., 0], variance + (noise - residuals)[..., 1:].square().sum(2)
        return signal, variance + self.noise.gap_variance()


def marginal(state: GaussianStates) -> GaussianStates:
    """Integrate e out of a state whose mean has columns for it."""
    (mean, covariance), effect = state, state.mean[..., 1:]
    return GaussianStates(mean[..., 0], covariance.baddbmm(effect, effect.mT) if effect.numel() else covariance)


def _each(matrix: Tensor, columns: Tensor) -> Tensor:
    """Multiply each of (steps, b, c) by its own matrix, or as one product all by one (a, b)."""
    if matrix.ndim == 3:
        return matrix @ columns
    return (columns.mT.flatten(0, 1) @ matrix.T).view(len(columns), -1, len(matrix)).mT


def observed(system: System, state: GaussianStates) -> tuple[Tensor, Tensor]:
    """Return the mean and variance of C z + offset, each (steps, d)."""
    if system.C.ndim == 3:
        variance = ((system.C @ state.covariance) * system.C).sum(2)
        return (system.C @ state.mean[..., None])[..., 0] + system.offset, variance.clamp(min=0)
    variance = state.covariance.flatten(1) @ linalg.outer(system.C, system.C).flatten(1).T
    return state.mean @ system.C.T + system.offset, variance.clamp(min=0)


def continued(system: System, ends: GaussianStates, last: Tensor | None = None) -> System:
    """Return the system whose series start one step after these states, which are at `last` on any axis of steps."""
    A, Q = system.at(last)[:2]
    mean, covariance = (A @ ends.mean[..., None])[..., 0], A @ ends.covariance @ A.mT + Q
    return system._replace(initial_mean=mean, initial_covariance=covariance, diffuse=False)
