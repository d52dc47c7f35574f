"""The search for a Gaussian process's hyperparameters: L-BFGS on the marginal likelihood, from several starts."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lvm_lightning.core.numerics import threads
from lvm_lightning.core.numerics.lbfgs import Maximum, maximize
from lvm_lightning.core.training.inference import FitState
from lvm_lightning.gp.cycles import strongest_cycles
from lvm_lightning.gp.process import GaussianProcess

_SAMPLE_ROWS = 400  # each start is optimized on a sample of this size, and only the best goes on with all rows
_SAMPLE_TOL = 1e-5


@dataclass
class SearchState(FitState):
    starts: int = 0  # tried so far
    best: float = -math.inf


@dataclass
class HyperparameterSearch:
    """Maximizes log p(y | x, theta) + log p(theta), and leaves the best theta in `process`.

    theta is log(value / starting value) of each learned hyperparameter.
    """

    process: GaussianProcess
    max_iter: int
    tol: float
    log: Callable[[float], None]  # is told each value per row that is reached on all rows

    def objective(self, theta: Tensor, rows: Tensor | slice) -> Tensor:
        """Return the objective per row and free of the target's unit, so that `tol` means the same for all data."""
        value = self.process.log_marginal_likelihood(theta, rows) + self.process.hyperparameters.log_prior(theta)
        return value / len(self.process.y[rows]) + math.log(self.process.unit)

    def try_next_start(self, state: SearchState) -> None:
        process, n, is_first = self.process, len(self.process.y), not state.starts
        if is_first:
            self._choose_periods()
        start = torch.zeros_like(process.hyperparameters.theta) if is_first else _restart(process, state.starts)
        found = self._maximize(start, min(n, _SAMPLE_ROWS), max(self.tol, _SAMPLE_TOL))
        # Starts are compared on all rows: what a sample cannot resolve, it takes for noise.
        value = self.objective(found.point, slice(None)).item() if n > _SAMPLE_ROWS else found.value
        if is_first or value > state.best + 1e-7:
            process.set_theta(found.point)
            state.best = value
        state.starts += 1
        self._log(state.best)

    def finish(self) -> bool:
        """Optimize the best start on all rows, and say whether that converged."""
        process, vector, n = self.process, self.process.hyperparameters, len(self.process.y)
        found = self._maximize(vector.theta, n, self.tol)
        process.set_theta(found.point)
        if process.bound_noise():  # the kernel that went with less noise may be far from the best now
            starts = (start.clamp(*vector.bounds) for start in (found.point, torch.zeros_like(found.point)))
            best = max(starts, key=lambda start: float(self.objective(start, slice(None))))
            found = self._maximize(best, n, self.tol)
            process.set_theta(found.point)
        return found.converged

    def _maximize(self, start: Tensor, size: int, tol: float, holds_periods: bool = False) -> Maximum:
        """Run L-BFGS on `size` of the rows."""
        vector, n = self.process.hyperparameters, len(self.process.y)
        sample = torch.randperm(n, generator=torch.Generator().manual_seed(0))[:size].to(start.device)
        rows = slice(None) if size == n else sample
        watch = self._log if size == n and not holds_periods else lambda value: None
        bounds = vector.bounds.index_fill(1, vector.positions("period"), 0) if holds_periods else vector.bounds
        with threads.only(threads.for_matrix(size)):
            return maximize(lambda theta: self.objective(theta, rows), start, bounds, self.max_iter, tol, watch)

    def _log(self, value: float) -> None:
        if math.isfinite(value):
            self.log(value - math.log(self.process.unit))

    def _choose_periods(self) -> None:
        """Start each period that the user did not give at the best of the cycles that its column shows."""
        vector, size = self.process.hyperparameters, min(len(self.process.y), _SAMPLE_ROWS)
        for at, periods in _period_candidates(self.process):
            values = []
            for period in periods:
                vector.start[at] = period
                values.append(size * self._maximize(0 * vector.theta, size, 1e-4, holds_periods=True).value)
            # Any multiple of a period fits about as well, so a later candidate must be clearly better.
            vector.start[at] = next(p for p, value in zip(periods, values, strict=True) if value >= max(values) - 3)


def _period_candidates(process: GaussianProcess) -> Iterator[tuple[int, list[float]]]:
    """For each period that the user did not give, yield its place among the hyperparameters and the values to try."""
    x, y = process.x.cpu().numpy(), process.y.reshape(len(process.y), -1)[:, 0].cpu().numpy()
    owner = process.inputs.owner.cpu().numpy()
    for term in process.covariance.terms:
        if term.length is not None and term.length.name == "period" and term.length.given is None:
            for j, column in enumerate(term.columns):
                times = x[:, owner == column][:, 0]
                if len(np.unique(times)) > 5:
                    peaks = strongest_cycles(times, y, x[:, owner != column], count=3)
                    # A wave that is no sine may be stronger in an overtone than in its own period.
                    multiples = [k * peaks[0] for k in (2, 3) if k * peaks[0] < np.ptp(times) / 2]
                    is_new = [not any(math.isclose(m, peak, rel_tol=1e-3) for peak in peaks) for m in multiples]
                    yield term.length.at.start + j, peaks + [m for m, new in zip(multiples, is_new, strict=True) if new]


def _restart(process: GaussianProcess, number: int) -> Tensor:
    """Return the start of restart `number`, from 1. Odd ones try a wiggly function, and even ones a smooth one."""
    vector = process.hyperparameters
    generator = torch.Generator().manual_seed(number)
    theta = torch.randn(len(vector.theta), generator=generator, dtype=torch.float64).to(vector.theta)
    theta *= 0.5 if number <= 2 else 1.0
    inputs = len(process.inputs.columns)
    theta[vector.positions("lengthscale")] += -3 / inputs**0.5 if number % 2 else 1.0
    theta[vector.positions("noise_variance")] += -3.0 if number % 2 else -1.0
    theta[vector.positions("period")] = 0  # a random period would only find a poor local maximum
    return theta.clamp(*vector.bounds)
