"""Long series are filtered and smoothed in blocks of steps, as the scan holds some fifteen matrices a step.

A pass forward keeps only the predicted states. A pass backward finishes each block, and hands r and N to the next.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from lvm_lightning.kalman.inference import GaussianStates, KalmanSmoother, Surroundings
from lvm_lightning.kalman.steps import Coefficients, Steps
from lvm_lightning.kalman.system import System

_CELLS = {"cpu": 2**19, "cuda": 2**25}  # of one matrix for each step of a block
FEWEST_STEPS = 256

Answer = Callable[[KalmanSmoother, Steps], tuple[Tensor, ...]]


class Block(NamedTuple):
    steps: Steps
    at: slice  # its place among all steps
    series: slice  # the series that it has steps of
    around: Surroundings


def _blocks(steps: Steps, size: int) -> Iterator[Block]:
    edges = np.cumsum([0, *steps.lengths])
    for start in range(0, len(steps.x), size):
        at = slice(start, min(start + size, len(steps.x)))
        series = slice(int(edges.searchsorted(start, "right")) - 1, int(edges.searchsorted(at.stop)))
        lengths = np.diff(edges[series.start : series.stop + 1].clip(start, at.stop)).tolist()
        around = Surroundings(continues=bool(edges[series.start] < start), goes_on=bool(edges[series.stop] > at.stop))
        yield Block(steps.take(at, lengths), at, series, around)


def _record(wholes: list[Tensor], parts: tuple[Tensor, ...], at: slice, size: int) -> None:
    """Copy into tensors for all steps. Kept block by block, they would fragment the heap to twice their size."""
    wholes.extend([] if wholes else [part.new_empty(size, *part.shape[1:]) for part in parts])
    for whole, part in zip(wholes, parts, strict=True):
        whole[at] = part


def posteriors(
    steps: Steps, system: System, coefficients: Coefficients | None, smooths: bool
) -> Iterator[tuple[KalmanSmoother, Block]]:
    """Yield each block with its posterior. If that `smooths`, the last comes first; otherwise it may only filter."""
    columns = 1 + (coefficients.cov_sqrt.shape[2] if coefficients else 0) + system.states * system.diffuse
    cells = max(system.states**2, max(system.width, system.states) * columns)
    blocks = list(_blocks(steps, max(FEWEST_STEPS, _CELLS[steps.x.device.type] // cells)))
    if len(blocks) <= 1:
        yield steps.posterior(system, coefficients), Block(steps, slice(None), slice(None), Surroundings())
        return
    squares = steps.x.new_zeros(len(steps.lengths) * system.diffuse, columns, columns)  # which decide a diffuse start
    predicted, following, leaving = list[Tensor](), None, None
    for block in blocks:
        around = block.around._replace(entering=following if block.around.continues else None)
        if around.continues and system.diffuse:
            around = around._replace(squares_before=squares[block.series.start].clone())
        posterior = block.steps.posterior(system, coefficients, around=around)
        following = tuple(part[-1] for part in posterior.forward)
        if system.diffuse:
            squares[block.series] = posterior.series_squares
        if smooths:
            _record(predicted, tuple(part[:-1] for part in posterior.forward), block.at, len(steps.x))
        else:
            yield posterior, block
    for block in reversed(blocks) if smooths else ():
        own = tuple(whole[block.at] for whole in predicted)
        around = block.around._replace(predicted=own, leaving=leaving, series_squares=squares[block.series])
        yield (posterior := block.steps.posterior(system, coefficients, around=around)), block
        leaving = tuple(part[0] for part in posterior.backward) if around.continues else None


def ends_by_blocks(steps: Steps, system: System, coefficients: Coefficients | None = None) -> GaussianStates:
    """Return each series' last filtered state, with its columns for e."""
    ends: list[Tensor] = []
    for posterior, block in posteriors(steps, system, coefficients, smooths=False):
        _record(ends, posterior.ends(), block.series, len(steps.lengths))
    return GaussianStates(*ends)


def by_blocks(
    answer: Answer, steps: Steps, system: System, coefficients: Coefficients | None, smooths: bool
) -> list[Tensor]:
    """Return `answer` for all steps, as if one posterior held them. Unless it `smooths`, it may only filter."""
    results: list[Tensor] = []
    for posterior, block in posteriors(steps, system, coefficients, smooths):
        if block.steps is steps:
            return list(answer(posterior, steps))
        _record(results, answer(posterior, block.steps), block.at, len(steps.x))
    return results
