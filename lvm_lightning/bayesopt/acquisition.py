"""Acquisition functions, which rate a point as the next trial, and the search for their maxima."""

import math
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from lvm_lightning.bayesopt.space import Space
from lvm_lightning.bayesopt.surrogate import Surrogate
from lvm_lightning.core.numerics.densities import LOG_2PI
from lvm_lightning.core.numerics.lbfgs import maximize_with_gradient

Acquisition = Literal["ei", "ucb", "thompson"]
AcquisitionFunction = Callable[[Tensor], Tensor]

ENUMERATED = 4096  # a space of no more points is searched whole
_SPREAD, _NEARBY, _STARTS = 1024, 256, 8
_SPENT = 1.5e-3  # a gain that is too little, as a share of the values' range
_LAST_TRIALS, _MOST_BASINS = 4, 3
_REFINING_TURN, _NEAR = 3, 0.9  # one turn in so many still goes to a point that correlates so closely with the best
_NUDGE = 1e-5  # of a position, for a difference
_CERTAIN = 10.0  # standard deviations, beyond which the expected improvement is z itself
_UCB_WIDTH = 2.0  # standard deviations


def log_improvement(z: Tensor) -> Tensor:
    """Return log E max(0, z + e) = log(phi(z) + z Phi(z)) for e ~ N(0, 1). It stays finite at very low z."""
    usual = z.clamp(-1e4, _CERTAIN)
    share = torch.log1p(usual * math.sqrt(math.pi / 2) * torch.special.erfcx(usual / -math.sqrt(2)))
    return share - 0.5 * (z.clamp(max=_CERTAIN).square() + LOG_2PI) + (z.clamp(min=_CERTAIN) / _CERTAIN).log()


def acquisition_function(kind: Acquisition, model: Surrogate, generator: torch.Generator) -> AcquisitionFunction:
    """Return a function of points (n, dimensions) that is highest where the next trial should be.

    It is the log expected improvement, a confidence bound or a posterior draw, each weighed by the chance of success.
    """

    def expected_improvement(points: Tensor) -> Tensor:
        mean, std = model.predict(points)
        return log_improvement((model.lowest - mean) / std) + std.log() + model.log_usable(points)

    def lower_bound(points: Tensor) -> Tensor:
        mean, std = model.predict(points)
        return mean - _UCB_WIDTH * std

    if model.lowest == math.inf:  # first find any point that meets the constraints
        return model.log_usable
    if kind == "ei":
        return expected_improvement
    optimistic = lower_bound if kind == "ucb" else model.process.sample_path(generator)
    # Against the worst value, a far lower one beyond a constraint would outweigh its small chance.
    worst = float(model.process.y.max()) if model.is_feasible.all() else model.lowest
    return lambda points: (worst - optimistic(points)).clamp(min=1e-9).log() + model.log_usable(points)


def next_points(space: Space, kind: Acquisition, model: Surrogate, generator: torch.Generator, turn: int) -> Tensor:
    """Return points in the order in which to try them.

    A model that has fitted one basin is too sure that there is no other. So once a basin is spent, most turns go to
    a model of the trials outside it, and when that one's basin is spent too, to one of those outside both.
    """
    first = candidates(space, acquisition_function(kind, model, generator), model, generator)
    if space.size <= ENUMERATED or not _is_spent(model, first[:1], generator):
        return first
    is_far = model.likeness_to_best(first) < _NEAR
    for left in range(_MOST_BASINS if turn % _REFINING_TURN else 0):
        if (left and turn % 2) or (other := model.beyond_best_basin()) is None:
            break
        model, points = other, candidates(space, acquisition_function(kind, other, generator), other, generator)
        if not _is_spent(model, points[:1], generator):
            return points
    return first[is_far.byte().argsort(stable=True)]


def _is_spent(model: Surrogate, proposal: Tensor, generator: torch.Generator) -> bool:
    """Say whether the last trials gained little, and the next is expected to gain little, beside the values' range."""
    little = _SPENT * float(model.process.y.max() - model.process.y.min())
    if len(model.levels) <= _LAST_TRIALS or not model.levels[:-_LAST_TRIALS].min() - model.levels.min() < 3 * little:
        return False
    return bool(acquisition_function("ei", model, generator)(proposal).exp() < little)


def candidates(space: Space, function: AcquisitionFunction, model: Surrogate, generator: torch.Generator) -> Tensor:
    """Return points of the space in falling order of their acquisition value."""
    if space.size <= ENUMERATED:
        points = space.grid()
        return points[function(points).argsort(descending=True, stable=True)]
    spread = space.of_uniform(torch.rand(_SPREAD, len(space), generator=generator, dtype=torch.float64))
    nearby = model.process.x[model.levels.argsort()[:4]].repeat(_NEARBY // 4, 1)
    steps = torch.randn(len(nearby), len(space.numeric), generator=generator, dtype=torch.float64)
    nearby[:, space.numeric] += steps * torch.logspace(-3, -0.5, len(nearby), dtype=torch.float64)[:, None]
    nearby = space.snapped(nearby)
    # The best trial's neighbourhood would supply every start, and hide the other peaks.
    starts = [points[function(points).topk(k).indices] for points, k in ((spread, _STARTS - 2), (nearby, 2))]
    peaks = _maximized(space, function, torch.cat(starts))
    best = peaks[function(peaks).argmax()]
    for j, dimension in enumerate(space.dimensions.values()):  # gradients cannot change a category or round well
        if dimension._size < math.inf:
            line = torch.cat([best[None], space.along(best, j, 256)])
            best, peaks = line[function(line).argmax()], torch.cat([peaks, line])
    points = torch.cat([_maximized(space, function, best[None]), peaks, nearby, spread])
    return points[function(points).argsort(descending=True, stable=True)]


def _maximized(space: Space, function: AcquisitionFunction, starts: Tensor) -> Tensor:
    """Maximize the acquisition function from all starts at once, as their sum separates by start.

    Its gradient is by central differences. A call costs little more for many points than for one, and autograd twice.
    """
    if not space.numeric:
        return starts
    columns, nudges = torch.tensor(space.numeric), _NUDGE * torch.eye(len(space), dtype=torch.float64)[space.numeric]
    nudges = torch.cat([nudges, -nudges, 0 * nudges[:1]])[:, None]

    def at(positions: Tensor) -> Tensor:
        return starts.index_copy(1, columns, positions.view(len(starts), -1))

    @torch.inference_mode()
    def evaluate(positions: Tensor) -> tuple[Tensor, Tensor]:
        values = function((at(positions) + nudges).flatten(0, 1)).view(len(nudges), -1)
        above, below, here = values.split(len(columns))
        return here.sum(), (above - below).T.flatten() / (2 * _NUDGE)

    start = starts[:, columns].flatten()
    box = torch.stack([torch.zeros_like(start), torch.ones_like(start)])
    return space.snapped(at(maximize_with_gradient(evaluate, start, box, max_iter=25, tol=1e-4).point))
