"""Draws from the posterior of a Gaussian process's hyperparameters, where the rows are too few to decide them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lvm_lightning.core.numerics import threads
from lvm_lightning.gp import metropolis, sparse
from lvm_lightning.gp.hyperparameters import Hyperparameters
from lvm_lightning.gp.process import GaussianProcess
from lvm_lightning.gp.sparse import Cells, Projection

_FEWEST = 8  # draws; where fewer would be left, the mode stands for them
_STEPS_PER_DIRECTION = 12  # which are enough for a chain
_MOST_LENGTHSCALES = 40
_TOL = 1e-3  # nats, of a draw's variational posterior


class Budget(NamedTuple):
    """The most draws, and the most steps for each. Beyond its number of rows, each falls in inverse proportion."""

    draws: int
    full_draws_up_to: int
    steps: int
    full_steps_up_to: int

    def at(self, rows: int) -> tuple[int, int]:
        draws = min(self.draws, self.draws * self.full_draws_up_to // rows)
        return draws if draws >= _FEWEST else 0, min(self.steps, self.steps * self.full_steps_up_to // rows)


# Without Gaussian noise, each proposal takes an inner iteration of its own.
GAUSSIAN, OTHER = Budget(32, 80, 120, 32), Budget(12, 50, 12, 50)


def drawn(process: GaussianProcess, max_iter: int) -> Tensor:
    """Return draws of theta given the cells that the process holds, as (draws, size). Its own theta is the mode.

    `max_iter` limits the chains' steps too. If it is too small for them to leave the mode, there are no draws.
    """
    vector, (count, steps) = process.hyperparameters, (GAUSSIAN if process.is_gaussian else OTHER).at(len(process.y))
    mode, (low, high) = vector.theta, vector.bounds
    if not count or max_iter < _STEPS_PER_DIRECTION or not len(directions := _directions(vector)):
        return mode.new_zeros(0, len(mode))
    steps = min(steps, _STEPS_PER_DIRECTION * len(directions), max_iter)

    def log_posterior(move: Tensor) -> Tensor:
        return process.log_marginal_likelihood(theta := mode + move @ directions) + vector.log_prior(theta)

    def log_posteriors(moves: Tensor) -> Tensor:
        thetas = mode + moves @ directions
        values = process.log_evidences(thetas.clamp(low, high)) + vector.log_prior(thetas)
        return values.where(((low <= thetas) & (thetas <= high)).all(1), -math.inf)

    with threads.only("none"):
        root = metropolis.laplace_root(log_posterior, still := mode.new_zeros(len(directions)))
        return mode + metropolis.sample(log_posteriors, still, root, count, steps) @ directions


def _directions(vector: Hyperparameters) -> Tensor:
    """Return those in which theta is drawn, as (directions, size).

    A network's weights, which have no prior, stay at the mode, and so does a value that has reached its bound. Of very
    many lengthscales, the shortest each have a direction, and the others share one.
    """
    theta, (low, high) = vector.theta, vector.bounds
    is_free, lengths = vector.has_prior() & (low < theta) & (theta < high), vector.positions("lengthscale")
    lengths = lengths[is_free[lengths]]
    longer = lengths[theta[lengths].argsort(stable=True)[_MOST_LENGTHSCALES:]]
    own = is_free.index_fill(0, longer, False).nonzero()
    directions = theta.new_zeros(len(own), len(theta)).scatter(1, own, 1.0)
    return (
        torch.cat([directions, torch.zeros_like(theta).index_fill(0, longer, 1)[None]]) if len(longer) else directions
    )


def draw_beside_inducing(process: GaussianProcess, cells: Cells, max_iter: int) -> None:
    """Give draws to a sparse process that has all its cells as inducing inputs, each with its own posterior."""
    process.hold(cells, counts_copies=False)
    thetas, start = drawn(process, max_iter), process.sparse_posterior
    process.hold(cells.take(torch.arange(0)))
    projections = (Projection(process, process.hyperparameters(theta), process.z) for theta in thetas)
    fits = (sparse.PosteriorSearch(each, process.is_gaussian, start, _TOL) for each in projections)
    process.set_draws(thetas, [sparse.run_on(cells, fit).posterior for fit in fits])
