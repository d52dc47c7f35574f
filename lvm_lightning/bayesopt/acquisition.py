"""Acquisition functions, which rate a point as the next trial, and the search for their maxima."""

import math
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from lvm_lightning.bayesopt.space import Space
from lvm_lightning.bayesopt.surrogate import Surrogate
from lvm_lightning.functional.lbfgs import maximize

Acquisition = Literal["ei", "ucb", "thompson"]
AcquisitionFunction = Callable[[Tensor], Tensor]

ENUMERATED = 4096  # a space of no more points is searched whole
_SPREAD, _NEARBY, _STARTS = 1024, 256, 8
_UCB_WIDTH = 2.0  # standard deviations


def log_improvement(z: Tensor) -> Tensor:
    """Return log E max(0, z + e) = log(phi(z) + z Phi(z)) for e ~ N(0, 1). Its gradient survives at very low z."""
    high, low = z.clamp(min=-1), z.clamp(-1e4, -1)
    direct = torch.exp(-0.5 * high.square()) / math.sqrt(2 * math.pi) + high * torch.special.ndtr(high)
    share = torch.log1p(low * math.sqrt(math.pi / 2) * torch.special.erfcx(-low / math.sqrt(2)))
    return torch.where(z > -1, direct.log(), share - 0.5 * z.square() - 0.5 * math.log(2 * math.pi))


def acquisition_function(kind: Acquisition, model: Surrogate, generator: torch.Generator) -> AcquisitionFunction:
    """Return a function of points (n, dimensions) that is highest where the next trial should be.

    It is the log expected improvement, a confidence bound or a posterior draw, each weighed by the chance of success.
    """

    def expected_improvement(points: Tensor) -> Tensor:
        mean, std = model.predict(points)
        return log_improvement((model.lowest - mean) / std) + std.log() + model.log_success(points)

    def lower_bound(points: Tensor) -> Tensor:
        mean, std = model.predict(points)
        return mean - _UCB_WIDTH * std

    if kind == "ei":
        return expected_improvement
    optimistic, worst = lower_bound if kind == "ucb" else model.sample_path(generator), model.y.max()
    return lambda points: (worst - optimistic(points)) * model.log_success(points).exp()


def candidates(space: Space, function: AcquisitionFunction, model: Surrogate, generator: torch.Generator) -> Tensor:
    """Return points of the space in falling order of their acquisition value."""
    if space.size <= ENUMERATED:
        points = space.grid()
        return points[function(points).argsort(descending=True, stable=True)]
    spread = space.of_uniform(torch.rand(_SPREAD, len(space), generator=generator, dtype=torch.float64))
    nearby = model.x[model.levels.argsort()[:4]].repeat(_NEARBY // 4, 1)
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
    """Maximize the acquisition function from all starts at once, as their sum separates by start."""
    if not space.numeric:
        return starts
    columns = torch.tensor(space.numeric)

    def at(positions: Tensor) -> Tensor:
        return starts.index_copy(1, columns, positions.view(len(starts), -1))

    start = starts[:, columns].flatten()
    box = torch.stack([torch.zeros_like(start), torch.ones_like(start)])
    found = maximize(lambda positions: function(at(positions)).sum(), start, box, max_iter=25, tol=1e-4)
    return space.snapped(at(found.point))
