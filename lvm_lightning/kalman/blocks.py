"""Long series are filtered and smoothed in blocks of steps, as the scan holds some fifteen matrices a step.

A pass forward keeps only the predicted states. A pass backward finishes each block, and hands r and N to the next.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from lvm_lightning.kalman.inference import Gaussian, Posterior, Surroundings
from lvm_lightning.kalman.likelihood import Coefficients, Steps
from lvm_lightning.kalman.system import System

_CELLS = {"cpu": 2**19, "cuda": 2**25}  # of one matrix for each step of a block
_FEWEST_STEPS = 256

Answer = Callable[[Posterior, Steps], tuple[Tensor, ...]]


class _Block(NamedTuple):
    steps: Steps
    at: slice  # its place among all steps
    series: slice  # the series that it has steps of
    continues: bool  # its first series began in an earlier block


def _blocks(steps: Steps, size: int) -> Iterator[_Block]:
    edges = np.cumsum([0, *steps.lengths])
    for start in range(0, len(steps.x), size):
        at = slice(start, min(start + size, len(steps.x)))
        series = slice(int(edges.searchsorted(start, "right")) - 1, int(edges.searchsorted(at.stop)))
        lengths = np.diff(edges[series.start : series.stop + 1].clip(start, at.stop)).tolist()
        yield _Block(steps.take(at, lengths), at, series, edges[series.start] < start)


def _size(steps: Steps, system: System, columns: int) -> int:
    cells = max(system.states**2, max(system.width, columns) * columns)
    return max(_FEWEST_STEPS, _CELLS[steps.x.device.type] // cells)


def ends_by_blocks(steps: Steps, system: System) -> Gaussian:
    """Return each series' last filtered state, for a system without a diffuse start or regressors."""
    shapes = ((len(steps.lengths), system.states, size) for size in (1, system.states))
    ends, following = Gaussian(*map(steps.x.new_empty, shapes)), None
    for block in _blocks(steps, _size(steps, system, 1)):
        posterior = block.steps.posterior(system, around=Surroundings(entering=following if block.continues else None))
        following = tuple(part[-1] for part in posterior.forward)
        ends.mean[block.series], ends.covariance[block.series] = posterior.ends()
    return ends


def by_blocks(
    answer: Answer, steps: Steps, system: System, coefficients: Coefficients | None, smooths: bool
) -> list[Tensor]:
    """Return `answer` for all steps, as if one posterior held them. Unless it `smooths`, it may only filter."""
    columns = 1 + (coefficients.cov_sqrt.shape[2] if coefficients else 0) + system.states * system.diffuse
    if len(steps.x) <= (size := _size(steps, system, columns)):
        return list(answer(steps.posterior(system, coefficients), steps))
    results: list[Tensor] = []
    predicted: list[Tensor] = []

    def record(wholes: list[Tensor], parts: tuple[Tensor, ...], block: _Block) -> None:
        """Copy into tensors for all steps. Kept block by block, they would fragment the heap to twice their size."""
        wholes.extend([] if wholes else [part.new_empty(len(steps.x), *part.shape[1:]) for part in parts])
        for whole, part in zip(wholes, parts, strict=True):
            whole[block.at] = part

    squares = steps.x.new_zeros(len(steps.lengths) * system.diffuse, columns, columns)  # which decide a diffuse start
    blocks, following = list(_blocks(steps, size)), None
    for block in blocks:
        around = Surroundings(entering=following if block.continues else None)
        if block.continues and system.diffuse:
            around = around._replace(squares_before=squares[block.series.start].clone())
        posterior = block.steps.posterior(system, coefficients, around=around)
        following = tuple(part[-1] for part in posterior.forward)
        if system.diffuse:
            squares[block.series] += posterior.series_squares
        if smooths:
            record(predicted, tuple(part[:-1] for part in posterior.forward), block)
        else:
            record(results, answer(posterior, block.steps), block)
    leaving = None
    for block in reversed(blocks) if smooths else ():
        own = tuple(whole[block.at] for whole in predicted)
        around = Surroundings(predicted=own, leaving=leaving, series_squares=squares[block.series])
        posterior = block.steps.posterior(system, coefficients, around=around)
        record(results, answer(posterior, block.steps), block)
        leaving = tuple(part[0] for part in posterior.backward) if block.continues else None
    return results
