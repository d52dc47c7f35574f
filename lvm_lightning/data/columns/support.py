"""What a column's cells show about the values that it can hold, and about the scale on which it belongs."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import ndtr
from torch import Tensor

from lvm_lightning.data.schema import Schema, Support
from lvm_lightning.data.statistics import logarithms

_FEWEST_CELLS = 10
_MOST_LEVELS = 20
_PILE = 5  # equal cells at an end of a column
_UNSEEN = 3.0  # where this many cells were expected beyond a bound, none is seen once in twenty tables
_NEGATIVE_ROWS = 0.02  # a smaller share of a model's draws may be only its own heavy tails
_SPAN = 20  # the least ratio of a size's 99% point to its 1% point
_MOST_ZEROS = 0.1
_CLEAR, _DECISIVE = 3, 10  # nats in all
_WIDEST = 2  # times the cells' standard deviation, that a model of their logarithms may imply
_LOWER_ENDS, _UPPER_ENDS = (0, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5), (0.8, 0.9, 0.97)  # quantiles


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
    low, high = np.where(_beyond_chance(unseen, _UNSEEN), [low, high], [[-np.inf], [np.inf]])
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


def _beyond_chance(unseen: np.ndarray, most: float) -> np.ndarray:
    """Choose the bounds with the most cells expected beyond them, until the others together expect at most `most`."""
    order, is_chosen = np.argsort(unseen, axis=None), np.empty(unseen.size, bool)
    is_chosen[order] = np.cumsum(unseen.ravel()[order]) > most
    return is_chosen.reshape(unseen.shape)


def with_signs(schema: Schema, drawn: Tensor, train: Tensor) -> Schema:
    """Bound at 0 the columns in which a fitted model's `drawn` rows are often negative, and the training rows never."""
    shares, columns = (drawn < 0).double().mean(0).cpu().numpy(), list(schema.columns)
    least = {j: float(train[:, j].nan_to_num(math.inf).min()) for j in np.flatnonzero(shares).tolist()}
    for j in least:
        support = columns[j].support
        is_free = support is None or (support != Support() and support.low < 0)  # and not by the user's word
        shares[j] *= is_free and columns[j].kind == "real" and not columns[j].logged and least[j] >= 0
    for j in np.flatnonzero(_beyond_chance(shares, max(_NEGATIVE_ROWS, _UNSEEN / len(train)))).tolist():
        columns[j] = replace(columns[j], support=of_size(columns[j].support, least[j]))
    return replace(schema, columns=tuple(columns))


def _levels(cells: np.ndarray, least: float, greatest: float) -> tuple[float, ...]:
    """Return the few values of a column that has no others. A value that is seen only once suggests further ones."""
    values, counts = np.unique(cells, return_counts=True)
    is_closed = len(values) <= 2 or (counts.min() > 1 and len(cells) >= 5 * len(values))
    return tuple(values.tolist()) if is_closed and (values[0], values[-1]) == (least, greatest) else ()


def _above_zero(least: float, is_whole: bool) -> float:
    """Return the bound of a column that is never negative. One that is never 0 either stays above that."""
    if least == 0:
        return 0.0
    return max(float(is_whole), one_digit(least / 2, math.floor))


def one_digit(value: float, rounding: Callable[[float], int]) -> float:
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
    """Return the range over which a Gaussian is likeliest for the logarithms, if that decisively beats the cells' own.

    It holds all positive cells, unless the logarithm clearly draws out the small ones or squeezes the large ones.
    """
    positive = cells[cells > 0]
    # Equal zeros would reward a steep slope without end, so the tangent covers as many other cells.
    first = np.quantile(positive, 1 - len(positive) / len(cells))
    lows = {one_digit(max(first, end), math.floor) for end in np.quantile(positive, _LOWER_ENDS)}
    highs = {one_digit(end, math.ceil) for end in (*np.quantile(positive, _UPPER_ENDS), greatest)}
    ranges = np.array([(low, high) for low in sorted(lows) for high in sorted(highs, reverse=True) if low < high])
    x, ends = torch.from_numpy(cells)[:, None].expand(-1, len(ranges)), torch.from_numpy(ranges.T)
    logs = logarithms.of(x, ends)
    gains = len(cells) * ((x.std(0) / logs.std(0)).log() + logarithms.log_slopes(logs, ends).mean(0))
    gains[logarithms.moments(logs.mean(0), logs.std(0), ends)[1] > _WIDEST * x.std(0)] = -math.inf
    low, high = ranges[int(gains.argmax()) if gains.max() > gains[0] + _CLEAR else 0].tolist()
    return (low, high) if gains.max() > _DECISIVE else None


def of_size(support: Support | None, least: float) -> Support:
    """Return the support of a column that is known not to be negative."""
    support = support or Support()
    return Support(max(support.low, _above_zero(least, support.whole)), support.high, support.whole, support.levels)
