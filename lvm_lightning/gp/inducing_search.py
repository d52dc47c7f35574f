"""The search for a sparse process's hyperparameters and inducing inputs, by L-BFGS on its bound."""

import math
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lvm_lightning.core.numerics.ascent import Ascent, value_and_gradient
from lvm_lightning.errors import DivergedError
from lvm_lightning.gp import sparse
from lvm_lightning.gp.process import GaussianProcess
from lvm_lightning.gp.search import SearchState
from lvm_lightning.gp.sparse import Cells, Fitted, Pass, Posterior, Projection

_WINDOW = 3  # iterations over which progress is judged


@dataclass
class SparseState(SearchState):
    cells: int = 0  # of all training rows; 0 while the fit is exact
    jacobian: float = 0.0  # what taking the targets' logarithms adds to the log-likelihood of all rows
    start_value: float | None = None  # the log marginal likelihood per cell of the sample that gave the start
    ascent: Ascent = field(default_factory=Ascent)
    z_unit: Tensor | None = None  # of each coordinate of the inducing inputs in the ascent's point, if they move
    reached: list[float] = field(default_factory=list)  # the objective after each iteration on the present rows


@dataclass
class InducingSearch:
    """Maximizes the bound per cell, and keeps the best posterior so far in `process`.

    An iteration takes one pass over the cells for the bound and one for its gradient. For a likelihood that is not
    Gaussian, the bound takes several.
    """

    process: GaussianProcess
    state: SparseState
    z: Tensor
    cells: int
    tol: float
    report: Callable[[Fitted], None]  # is told each posterior that is better than those before

    @staticmethod
    def prepare(process: GaussianProcess, state: SparseState, z: Tensor, moves_z: bool) -> None:
        """Start the ascent. A step of 1 moves an inducing input as far as it takes to change the bound like theta."""
        theta = process.hyperparameters.theta
        state.z_unit, state.ascent = None, Ascent(theta)
        if moves_z:
            state.z_unit = 0.7 * len(z) ** 0.5 * _reach(process, z)
            state.ascent = Ascent(
                torch.cat([theta, (z[:, : len(state.z_unit)] / state.z_unit).flatten()]), split=len(theta)
            )

    def _projection(self, point: Tensor) -> Projection:
        vector, unit, z = self.process.hyperparameters, self.state.z_unit, self.z
        if unit is not None:
            z = torch.cat([point[len(vector.theta) :].view(len(z), -1) * unit, z[:, len(unit) :]], 1)
        return Projection(self.process, vector(point[: len(vector.theta)]), z)

    def _gradient(self, point: Tensor, stand_in: Callable[[Projection], Tensor]) -> Tensor:
        return value_and_gradient(lambda at: stand_in(self._projection(at)), point)[1]

    def _gradient_by_rows(self, point: Tensor, posterior: Posterior, cells: Cells) -> Tensor:
        def of(chunk: Cells) -> Tensor:
            return self._gradient(point, partial(sparse.stand_in_by_rows, posterior, cells=chunk))

        return posterior.projection.total(of, cells)

    def run(self, max_iter: int) -> Generator[Pass, Any, bool]:
        """Go on from the state, for `max_iter` steps at most, and say whether the search converged."""
        process, ascent, reached = self.process, self.state.ascent, self.state.reached
        vector, size = process.hyperparameters, len(process.hyperparameters.theta)
        bounds = torch.cat([vector.bounds, ascent.point[size:] + ascent.point.new_tensor([[-1e9], [1e9]])], 1)
        while True:
            point, start = ascent.proposal(bounds), process.sparse_posterior if process.is_sparse else None
            try:
                fitted = yield from sparse.fit_posterior(
                    self._projection(point), process.is_gaussian, start, 0.1 * self.tol * self.cells
                )
                value = (fitted.bound + float(vector.log_prior(point[:size]))) / self.cells
            except DivergedError:
                if ascent.gradient is None:
                    raise
                value = -math.inf
            if not ascent.gains(value):
                if ascent.shorten():
                    continue
                return True
            converged = len(reached) >= _WINDOW and value - reached[-_WINDOW] < _WINDOW * self.tol
            if ends := converged or len(reached) >= max_iter or not len(point):
                ascent.point = point
            else:
                gradient = yield partial(self._gradient_by_rows, point, fitted.posterior)
                gradient += self._gradient(point, partial(sparse.stand_in_for_divergence, fitted.posterior))
                gradient[:size] += value_and_gradient(vector.log_prior, point[:size])[1]
                ascent.move(point, value, gradient.nan_to_num(0, 0, 0) / self.cells)
            process.set_sparse(point[:size], fitted.posterior)
            reached.append(value)
            self.report(fitted)
            if ends:
                return converged or not len(point)


def _reach(process: GaussianProcess, z: Tensor) -> Tensor:
    """Return how far each coordinate moves to change the function by its own size, but at most its scale."""
    scale, some = process.inputs.scale[process.inputs.owner], z[:16, : len(process.inputs.owner)]

    def paired(a: Tensor, b: Tensor) -> Tensor:
        return process.covariance.between(process.hyperparameters(), a, b).trace()

    nudged = (some + 1e-3 * step for step in scale.diag())
    changes = torch.stack([paired(some, some) + paired(other, other) - 2 * paired(some, other) for other in nudged])
    return scale * (1e-3 / (changes / paired(some, some)).nan_to_num().clamp(min=1e-6).sqrt())
