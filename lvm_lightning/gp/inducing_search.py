"""The search for a sparse process's hyperparameters and inducing inputs, by L-BFGS on its bound."""

import math
from collections.abc import Callable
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
from lvm_lightning.gp.sparse import BoundedPosterior, Cells, PosteriorSearch, Projection, SparsePosterior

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
    max_iter: int
    report: Callable[[BoundedPosterior], None]  # is told each posterior that is better than those before
    result: bool = False  # whether it has converged

    def __post_init__(self) -> None:
        """Go on from the state."""
        self._propose()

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

    def _gradient_by_rows(self, point: Tensor, posterior: SparsePosterior, cells: Cells) -> Tensor:
        def of(chunk: Cells) -> Tensor:
            return self._gradient(point, partial(sparse.stand_in_by_rows, posterior, cells=chunk))

        return posterior.projection.total(of, cells)

    def _propose(self) -> None:
        process, point = self.process, self.state.ascent.point
        free = point[len(process.hyperparameters.theta) :] + point.new_tensor([[-1e9], [1e9]])
        self._point = self.state.ascent.proposal(torch.cat([process.hyperparameters.bounds, free], 1))
        start, tol = process.sparse_posterior if process.is_sparse else None, 0.1 * self.tol * self.cells
        self._search = PosteriorSearch(self._projection(self._point), process.is_gaussian, start, tol)
        self._accepted: tuple[BoundedPosterior, float] | None = None  # with its value, while its gradient is awaited

    def statistics(self, cells: Cells) -> Any:
        """Return the sites' sums at the proposed point, or once that is accepted the gradient there."""
        if self._accepted is None:
            return self._search.statistics(cells)
        return self._gradient_by_rows(self._point, self._accepted[0].posterior, cells)

    def update(self, statistics: Any) -> bool:
        """Take in the statistics of all cells, and say whether the search is over."""
        if self._accepted is not None:
            self._move(*self._accepted, statistics)
            return False
        ascent, vector = self.state.ascent, self.process.hyperparameters
        try:
            if not self._search.update(statistics):
                return False
            fitted = self._search.result
            value = (fitted.bound + float(vector.log_prior(self._point[: len(vector.theta)]))) / self.cells
        except DivergedError:
            if ascent.gradient is None:
                raise
            value = -math.inf
        if ascent.gains(value):
            return self._accept(fitted, value)
        self.result = not ascent.shorten()
        if not self.result:
            self._propose()
        return self.result

    def _accept(self, fitted: BoundedPosterior, value: float) -> bool:
        reached = self.state.reached
        has_levelled_off = len(reached) >= _WINDOW and value - reached[-_WINDOW] < _WINDOW * self.tol
        self.result = has_levelled_off or not len(self._point)
        if not (self.result or len(reached) >= self.max_iter):
            self._accepted = fitted, value
            return False
        self.state.ascent.point = self._point
        self._keep(fitted, value)
        return True

    def _move(self, fitted: BoundedPosterior, value: float, gradient: Tensor) -> None:
        point, vector = self._point, self.process.hyperparameters
        gradient = gradient + self._gradient(point, partial(sparse.stand_in_for_divergence, fitted.posterior))
        gradient[: len(vector.theta)] += value_and_gradient(vector.log_prior, point[: len(vector.theta)])[1]
        self.state.ascent.move(point, value, gradient.nan_to_num(0, 0, 0) / self.cells)
        self._keep(fitted, value)
        self._propose()

    def _keep(self, fitted: BoundedPosterior, value: float) -> None:
        self.process.set_sparse(self._point[: len(self.process.hyperparameters.theta)], fitted.posterior)
        self.state.reached.append(value)
        self.report(fitted)


def _reach(process: GaussianProcess, z: Tensor) -> Tensor:
    """Return how far each coordinate moves to change the function by its own size, but at most its scale."""
    scale, some = process.inputs.scale[process.inputs.owner], z[:16, : len(process.inputs.owner)]

    def paired(a: Tensor, b: Tensor) -> Tensor:
        return process.covariance.between(process.hyperparameters(), a, b).trace()

    nudged = (some + 1e-3 * step for step in scale.diag())
    changes = torch.stack([paired(some, some) + paired(other, other) - 2 * paired(some, other) for other in nudged])
    return scale * (1e-3 / (changes / paired(some, some)).nan_to_num().clamp(min=1e-6).sqrt())
