"""Draws from the posterior of a Gaussian process's hyperparameters, where the rows are too few to decide them."""

import math

import torch
from torch import Tensor

from lvm_lightning.functional import metropolis, sparse_gp, threads
from lvm_lightning.functional.sparse_gp import Cells, Projection
from lvm_lightning.nn.gaussian_process import GaussianProcess

# The most draws, the steps of each one's chain, and the rows beyond which both fall in inverse proportion.
_GAUSSIAN, _OTHER = (32, 40, 80), (12, 12, 50)
_TOL = 1e-3  # nats, of a draw's variational posterior
_FEWEST = 8  # draws; where fewer would be left, the mode stands for them


def budget(process: GaussianProcess, cells: int) -> tuple[int, int]:
    """Return the number of draws, and of steps for each. Without Gaussian noise, a step costs an inner iteration."""
    draws, steps, rows = _GAUSSIAN if process.is_gaussian else _OTHER
    share = min(1.0, rows / cells)
    return (int(draws * share), math.ceil(steps * share)) if draws * share >= _FEWEST else (0, 0)


def drawn(process: GaussianProcess) -> Tensor:
    """Return draws of theta given the cells that the process holds, as (draws, size). Its own theta is the mode.

    A network's weights, which have no prior, stay at the mode, and so does a value that has reached its bound.
    """
    vector, (count, steps) = process.hyperparameters, budget(process, len(process.y))
    mode, (low, high) = vector.theta, vector.bounds
    free = (vector.has_prior() & (low < mode) & (mode < high)).nonzero()[:, 0]
    if not count or not len(free):
        return mode.new_zeros(0, len(mode))

    def whole(part: Tensor) -> Tensor:
        return mode.expand(*part.shape[:-1], -1).index_copy(-1, free, part)

    def log_posterior(part: Tensor) -> Tensor:
        return process.log_marginal_likelihood(theta := whole(part)) + vector.log_prior(theta)

    def log_posteriors(parts: Tensor) -> Tensor:
        thetas = whole(parts)
        values = process.log_evidences(thetas.clamp(low, high)) + vector.log_prior(thetas)
        return values.where(((low <= thetas) & (thetas <= high)).all(1), -math.inf)

    with threads.only("none"):
        root = metropolis.laplace_root(log_posterior, mode[free])
        return whole(metropolis.sample(log_posteriors, mode[free], root, count, steps))


def draw_beside_inducing(process: GaussianProcess, cells: Cells) -> None:
    """Give draws to a sparse process that has all its cells as inducing inputs, each with its own posterior."""
    process.hold(cells, counts_copies=False)
    thetas, start = drawn(process), process.sparse_posterior
    process.hold(cells.take(torch.arange(0)))
    projections = (Projection(process, process.hyperparameters(theta), process.z) for theta in thetas)
    fits = (sparse_gp.fit_posterior(each, process.is_gaussian, start, _TOL) for each in projections)
    process.set_draws(thetas, [sparse_gp.on_cells(fit, cells).posterior for fit in fits])
