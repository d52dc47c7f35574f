"""What a column's cells show about the values that it can hold, and about the scale on which it belongs."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from lvm_lightning.data.schema import Support

_FEWEST_CELLS = 10
_MOST_LEVELS = 20
_PILE = 5  # equal cells at an end of a column
_UNSEEN = 3.0  # where this many cells were expected beyond a bound, none is seen once in twenty tables
_SPAN = 20  # the least ratio of a size's 99% point to its 1% point
_MOST_ZEROS = 0.1
_DECISIVE = 10  # nats in all


class Sorted(NamedTuple):
    """A sample of each column, in rising order with its gaps last: (columns, rows)."""

    cells: np.ndarray
    seen: np.ndarray  # the number of each column's observed cells

    @classmethod
    def of(cls, rows: np.ndarray) -> "Sorted":
        cells = np.sort(np.ascontiguousarray(rows.T, float))
        return cls(cells, (cells == cells).sum(1))

    def column(self, j: int) -> np.ndarray:
        return self.cells[j, : self.seen[j]]


def supports(
    sample: Sorted, extremes: np.ndarray, size: int, expected: np.ndarray, spread: np.ndarray
) -> list[Support | None]:
    """Return the values that each column can hold, or None where that is any number.

    `extremes` (2, columns) are those of all `size` rows. Without a bound, the cells would be Gaussian about `expected`,
    which is (rows or 1, columns), with the standard deviations `spread`. A bound is taken where that would have put
    cells beyond it, and there are none. So a temperature that stays well above 0 gets none.
    """
    (cells, count), (least, greatest) = sample, extremes
    is_judged = count >= _FEWEST_CELLS
    whole = is_judged & ~(np.floor(cells) < cells).any(1) & (extremes == np.floor(extremes)).all(0)
    piled = (cells == least[:, None]).sum(1) >= _PILE, (cells == greatest[:, None]).sum(1) >= _PILE
    has_sign = np.where(least >= 0, 0, -np.inf), np.where(greatest <= 0, 0, np.inf)
    of_shares = np.where(least < 0, has_sign[1], np.where(greatest <= 1, 1, np.where(greatest <= 100, 100, np.inf)))
    low, high = np.where(piled[0], least, has_sign[0]), np.where(piled[1], greatest, of_shares)
    beyond = np.stack([low - whole / 2 - expected, expected - high - whole / 2]) / np.where(spread > 0, spread, 1e-300)
    unseen = np.nan_to_num(ndtr(beyond).mean(1)) * is_judged * count * (size / cells.shape[1])
    # Many columns may each be weak evidence and together strong. Then the likeliest bounds are taken.
    order = np.argsort(unseen, axis=None)
    is_bound = np.empty(unseen.size, bool)
    is_bound[order] = np.cumsum(unseen.ravel()[order]) > _UNSEEN
    low, high = np.where(is_bound.reshape(2, -1), [low, high], [[-np.inf], [np.inf]])
    has_few = is_judged & ((cells[:, 1:] > cells[:, :-1]).sum(1) < _MOST_LEVELS)
    found: list[Support | None] = [None] * len(cells)
    for j in np.flatnonzero(whole | has_few | (low > -np.inf) | (high < np.inf)).tolist():
        levels = _levels(sample.column(j), least[j], greatest[j]) if has_few[j] else ()
        if levels:
            found[j] = Support(levels[0], levels[-1], bool(whole[j]), levels)
        elif whole[j] or low[j] > -np.inf or high[j] < np.inf:
            floor = _above_zero(least[j], whole[j]) if low[j] == 0 else float(low[j])
            found[j] = Support(floor, float(high[j]), bool(whole[j]))
    return found


def _levels(cells: np.ndarray, least: float, greatest: float) -> tuple[float, ...]:
    """Return the few values of a column that has no others. A value that is seen only once suggests further ones."""
    values, counts = np.unique(cells, return_counts=True)
    is_closed = len(values) <= 2 or (counts.min() > 1 and len(cells) >= 5 * len(values))
    return tuple(values.tolist()) if is_closed and (values[0], values[-1]) == (least, greatest) else ()


def _above_zero(least: float, is_whole: bool) -> float:
    """Return the bound of a column that is never negative. One that is never 0 either stays above that."""
    if least == 0:
        return 0.0
    return max(float(is_whole), _one_digit(least / 2, math.floor))


def _one_digit(value: float, rounding: Callable[[float], int]) -> float:
    """Round to one significant digit, so that a checkpoint gives no cell away."""
    power = math.floor(math.log10(value))
    return float(f"{rounding(value / 10.0**power)}e{power}")


def spanning(sample: Sorted, least: np.ndarray) -> np.ndarray:
    """Return the positions of the columns that are never negative, seldom 0, and span orders of magnitude."""
    (cells, count), lines = sample, np.arange(len(least))
    zeros = (cells == 0).sum(1)
    edge = (count - zeros) // 100
    small, large = (cells[lines, at.clip(0, cells.shape[1] - 1)] for at in (zeros + edge, count - 1 - edge))
    is_size = (least >= 0) & (count >= 2 * _FEWEST_CELLS) & (zeros <= _MOST_ZEROS * count)
    return np.flatnonzero(is_size & (large >= _SPAN * small))


def log_range(cells: np.ndarray, greatest: float) -> tuple[float, float] | None:
    """Return a range that holds the positive cells, if a Gaussian is decisively likelier for their logarithms."""
    low, high = _one_digit(cells[cells > 0].min(), math.floor), _one_digit(greatest, math.ceil)
    logs = np.log(inside := cells.clip(low))
    gain = np.log(cells.std() / (logs + cells / inside).std()) - logs.mean()
    return (low, high) if len(cells) * gain > _DECISIVE else None


def of_size(support: Support | None, least: float) -> Support:
    """Return the support of a column that belongs on a logarithm, which is itself the evidence for its sign."""
    support = support or Support()
    return Support(max(support.low, _above_zero(least, support.whole)), support.high, support.whole, support.levels)
