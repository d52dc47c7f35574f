"""The likelihood of all training series, with the coefficients of any regressors integrated out.

Each column is x_t = B u_t + C z_t + offset + noise. B has a flat prior, as the states of a diffuse start have, and all
series share it. The likelihood's gradient is then the mean, over B's posterior, of the gradient at a known B.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lvm_lightning.core.numerics import linalg
from lvm_lightning.core.numerics.lbfgs import Maximum, maximize
from lvm_lightning.kalman import blocks, learning
from lvm_lightning.kalman.inference import KalmanSmoother
from lvm_lightning.kalman.learning import Learnable, SmoothedSums
from lvm_lightning.kalman.steps import Coefficients, Steps
from lvm_lightning.kalman.system import System


class Surface(NamedTuple):
    """The likelihood around a system, in coordinates with that system at their origin."""

    size: int
    system: Callable[[Tensor], System]
    gain: Callable[[Tensor], Tensor]  # in nats per step, with its gradient
    at_origin: float  # the log-likelihood per step


@dataclass
class SeriesLikelihood:
    """Each of `count` processes works on its own shares, and `gathered` gives it the results of all."""

    steps: Steps
    rank: int = 0
    count: int = 1
    gathered: Callable[[Any], list[Any]] = lambda own: [own]

    def __post_init__(self) -> None:
        self.shares, self.rows = self.steps.shares(), int((~self.steps.x.isnan()).any(1).sum())

    def _sum(self, term: Callable[[Steps], Any]) -> Any:
        own = {j: term(share) for j, share in enumerate(self.shares) if j % self.count == self.rank}
        every = {j: value for share in self.gathered(own) for j, value in share.items()}
        return reduce(add, (every[j] for j in sorted(every)))

    def _over_blocks(
        self, term: Callable[[KalmanSmoother], Any], system: System, found: Coefficients, smooths: bool
    ) -> Any:
        return self._sum(
            lambda share: reduce(add, (term(own) for own, _ in blocks.posteriors(share, system, found, smooths)))
        )

    def _squares(self, system: System) -> Tensor:
        width, size = self.steps.x.shape[1], self.steps.design.shape[1]
        identity = torch.eye(width * size).to(system.A).view(width, size, -1)
        return self._over_blocks(
            KalmanSmoother.squares, system, Coefficients(0 * identity[..., 0], identity), smooths=False
        )

    def coefficients(self, system: System) -> Coefficients:
        """Return the coefficients' posterior, by generalized least squares on the one-step errors."""
        width, size = self.steps.x.shape[1], self.steps.design.shape[1]
        if not size:
            return Coefficients(system.A.new_zeros(width, 0), system.A.new_zeros(width, 0, 0))
        squares = self._squares(system)[1]
        cholesky = torch.linalg.cholesky_ex(squares[1:, 1:]).L
        cov_sqrt = torch.linalg.solve_triangular(cholesky.T, torch.eye(len(cholesky)).to(cholesky), upper=True)
        mean = -(cov_sqrt @ (cov_sqrt.T @ squares[1:, 0]))
        return Coefficients(mean.view(width, size), cov_sqrt.reshape(width, size, -1))

    def undetermined(self, system: System) -> list[int]:
        """Return the regressors that the others, or the states, could replace."""
        if not (size := self.steps.design.shape[1]):
            return []
        before, after = self._squares(system)[:, 1:, 1:]
        scale = before.diagonal().sqrt().clamp(min=1e-150)
        values, vectors = torch.linalg.eigh(after / linalg.outer(scale, scale))
        return ((vectors[:, values < 1e-9].norm(dim=1) > 1e-3).nonzero()[:, 0] % size).unique().tolist()

    def e_step(self, system: System, moves_a: bool = False) -> SmoothedSums:
        found = self.coefficients(system)
        expected = self._over_blocks(lambda own: learning.e_step(own, moves_a), system, found, smooths=True)
        log_volume = found.cov_sqrt.flatten(0, 1).diagonal().log().sum()
        return replace(expected, log_likelihood=expected.log_likelihood + log_volume)

    def around(self, system: System, learnable: list[Learnable], units: System | None = None) -> Surface:
        """The variances of `units` set the least size of a step in a standard deviation."""
        moves_a = bool(learnable[0].columns)
        here = self.e_step(system, moves_a)
        errors = learning.OneStepErrors.of_each_regression(system.typical())
        least = [0 * part if units is None else part for _, part in learning.regressions((units or system).typical())]
        parts = zip(learning.regressions(system), here.each(), learnable, errors, least, strict=True)
        sizes, maps = zip(*(learning.local_coordinates(*part) for part in parts), strict=True)
        before = here.log_likelihood.item()

        def at(theta: Tensor) -> list[learning.LinearEquation]:
            return [to_regression(own) for to_regression, own in zip(maps, theta.split(sizes), strict=True)]

        def gain(theta: Tensor) -> Tensor:
            moved = at(theta)
            with torch.no_grad():
                expected = self.e_step(learning.with_regressions(system, moved), moves_a)
            return (learning.with_gradient(expected, moved) - before) / self.rows

        return Surface(sum(sizes), lambda theta: learning.with_regressions(system, at(theta)), gain, before / self.rows)

    def quasi_newton(
        self,
        system: System,
        learnable: list[Learnable],
        max_iter: int,
        tol: float,
        on_iteration: Callable[[float], object] = lambda value: None,
    ) -> tuple[System, Maximum]:
        """Run L-BFGS on the exact gradient. The value of the returned maximum is the gain in nats per step."""
        size, at, gain, before = self.around(system, learnable)
        found = maximize(
            gain, system.A.new_zeros(size), None, max_iter, tol, lambda value: on_iteration(value + before)
        )
        return at(found.point) if found.value > 0 else system, found
