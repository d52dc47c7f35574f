"""Cells so far from the rest of their column that they alone would set its scale, as 999 typed for 3.6 does."""

import re
import warnings
from collections.abc import Sequence

import numpy as np

from lvm_lightning.data.statistics.sampling import thin

_FEWEST_CELLS = 10
_BY_CHANCE = 0.002  # a gap that a heavy tail leaves more often than this sets nothing apart
_CLUSTER_SPREAD = 5  # at most, in standard deviations of the other cells

Fences = dict[int, tuple[float, float]]


def fences(blocks: Sequence[np.ndarray], ends: np.ndarray | None = None) -> Fences:
    """Return the limits beyond which wild cells lie, for each column that has any.

    Blocks are (rows, columns). `ends` are their `extremes`, if those are known already.
    """
    ends = extremes(blocks) if ends is None else ends
    suspects = _suspects(blocks, *ends)
    found = {int(j): _fences_of(np.concatenate([block[:, j] for block in blocks])) for j in suspects}
    for j in np.flatnonzero((ends[0] <= -1) & (ends[0] == np.floor(ends[0]))).tolist():
        if _has_negative_codes(cells := np.concatenate([block[:, j] for block in blocks])):
            low, high = _fences_of(cells[cells >= 0]) or _limits(cells[cells >= 0])
            found[j] = max(0.0, float(low)), float(high)
    return {j: limits for j, limits in found.items() if limits is not None}


def _has_negative_codes(cells: np.ndarray) -> bool:
    """Say whether a column's only negative cells are codes such as -1 or -999, which its other cells do not lead to."""
    negative, rest = cells[cells < 0], cells[cells >= 0]
    if len(rest) < max(2 * _FEWEST_CELLS, 9 * len(negative)) or len(codes := np.unique(negative)) > 3:
        return False
    rest = np.sort(rest)
    if not all(re.fullmatch(r"-(\d|[6-9]+\d)", f"{code:.15g}") for code in codes) or rest[len(rest) // 10] == rest[-1]:
        return False
    # An exponential tail leaves a gap of twice the span of its last twenty cells once in a thousand columns.
    edge = max(rest[2 * _FEWEST_CELLS - 1] - rest[0], np.diff(np.unique(rest)).min())
    small, large = np.quantile(rest, [0.01, 0.99])
    return bool(rest[0] - codes[-1] >= 2 * edge or (rest[0] > 0 and large >= 20 * small))


def fences_of_rows(blocks: Sequence[np.ndarray], ends: np.ndarray | None = None) -> Fences:
    """Return the `fences`, widened for rows that stand apart together in several columns, and so are a rare cluster."""
    if len(found := fences(blocks, ends)) < 2:
        return found
    cells, (low, high) = np.concatenate([block[:, list(found)] for block in blocks]), np.array([*found.values()]).T
    sides = (cells > high).astype(int) - (cells < low)
    cells, sides = (part[np.count_nonzero(sides, axis=1) > 1] for part in (cells, sides))
    for pattern in np.unique(sides, axis=0):
        group = np.where(pattern != 0, cells[(sides == pattern).all(1)], np.nan)
        spread = np.ptp(group, axis=0)
        if np.count_nonzero((spread > 0) & (spread < (high - low) / 2)) > 1:  # a code would be the same in each row
            low, high = np.fmin(low, group.min(0) - (high - low) / 2), np.fmax(high, group.max(0) + (high - low) / 2)
    least, greatest = extremes([block[:, list(found)] for block in blocks])
    limits = zip(found, low.tolist(), high.tolist(), (least < low) | (greatest > high), strict=True)
    return {j: (lower, upper) for j, lower, upper, has_any in limits if has_any}


def in_series(x: np.ndarray, opens: np.ndarray, inputs: np.ndarray | None = None) -> np.ndarray:
    """Say for each cell of series (steps, columns) whether it is wild. `opens` marks the first step of each series.

    Within a trend, a cell may be wild beside its neighbours and still lie within the column's range. A level that
    shifts and stays is not wild, and neither is a step at which one of the `inputs` does something rare.
    """
    is_wild = np.zeros(x.shape, bool)
    for j, (low, high) in fences_of_rows([x]).items():
        is_far = (x[:, j] < low) | (x[:, j] > high)
        goes_on = is_far[1:] & is_far[:-1] & (x[1:, j] != x[:-1, j]) & ~opens[1:]
        is_wild[:, j] = is_far & ~np.r_[goes_on, False] & ~np.r_[False, goes_on]
    if inputs is not None:
        at_ends = inputs[:, None] == extremes([inputs])
        return is_wild & ~(at_ends & (at_ends.sum(0) <= len(x) / 10)).any((1, 2))[:, None]
    if len(x) < 3:
        return is_wild
    tame = np.where(is_wild, np.nan, x)
    bend = np.where((opens[1:-1] | opens[2:])[:, None], np.nan, tame[1:-1] - (tame[:-2] + tame[2:]) / 2)
    for j in _suspects([bend], *extremes([bend])):
        # A spike bends its neighbours half as much, and a lasting jump bends two steps alike.
        size = np.pad(np.nan_to_num(np.abs(bend[:, j])), 1)
        is_peak = np.maximum(size[:-2], size[2:]) < 0.75 * size[1:-1]
        own = np.where(np.r_[is_peak[1:], False] | np.r_[False, is_peak[:-1]], np.nan, bend[:, j])
        if (limits := _fences_of(own)) is not None:
            is_wild[1:-1, j] |= is_peak & ((own < limits[0]) | (own > limits[1]))
    return is_wild


def _limits(bulk: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the range of plausible values, given a column's cells, or a line for each column with NaN for no cell.

    It is 15 standard deviations beyond the outermost, or for a long tail three times that one's distance from the mean.
    """
    of = (np.nanmean, np.nanstd, np.nanmin, np.nanmax) if bulk.ndim > 1 else (np.mean, np.std, np.min, np.max)
    mean, std, low, high = (summary(bulk, -1) for summary in of)
    return low - np.maximum(15 * std, 3 * (mean - low)), high + np.maximum(15 * std, 3 * (high - mean))


def _fences_of(cells: np.ndarray) -> tuple[float, float] | None:
    """The bulk starts as all but the outermost cells, and grows by those that it can reach."""
    cells = np.sort(cells[~np.isnan(cells)].astype(float))
    if (n := len(cells)) < _FEWEST_CELLS:
        return None
    # A code for "missing", such as -999, may fill a tenth of a column.
    repeats = [count if (count := int((cells == end).sum())) <= n // 10 else 0 for end in cells[[0, -1]]]
    outer = [min(n // 10, max(3, n // 100) + count) for count in repeats]
    start, stop, size = outer[0], n - outer[1], 0
    while stop - start > size:
        size, (low, high) = stop - start, _limits(cells[start:stop])
        start, stop = int(cells.searchsorted(low)), int(cells.searchsorted(high, "right"))
        if stop - start == size:
            bulk = cells[start:stop]
            start, stop = start - _belonging(-cells[:start][::-1], -bulk), stop + _belonging(cells[stop:], bulk)
    bulk = cells[start:stop]
    is_sparse = bulk[size // 20] == bulk[-1 - size // 20]  # beside nearly one value, any other would look wild
    return None if size == n or is_sparse else (float(low), float(high))


def _belonging(above: np.ndarray, bulk: np.ndarray) -> int:
    """Return how many of the rising cells above the bulk are not wild: those of a cluster, or the next of a heavy tail.

    In a Pareto tail, i times the log ratio of the i-th largest distance from the median to the next is exponential.
    The bulk's outer cells estimate its mean, as Hill's estimator does.
    """
    if not len(above):
        return 0
    near = above[above <= above[0] + 2 * _CLUSTER_SPREAD * bulk.std()]
    if len(np.unique(near)) >= 3:
        return len(near)
    middle, count = np.median(bulk), int(np.clip(len(bulk) // 5, 7, 100))
    outermost = np.sort(np.abs(bulk - middle))[-count - 1 :]
    if not outermost[0] > 0:
        return 0
    tail = np.log(outermost[1:] / outermost[0]).sum()
    gap = len(above) * np.log((above[0] - middle) / outermost[-1])
    return int(gap <= 0 or (tail / (tail + gap)) ** (len(outermost) - 1) > _BY_CHANCE)


def _suspects(blocks: Sequence[np.ndarray], low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return the columns whose extremes lie beyond the limits of a sample. Sorting all would take too long."""
    sample = np.sort(np.ascontiguousarray(thin(max(blocks, key=len), 1000).T, float))
    seen, place = (~np.isnan(sample)).sum(1, keepdims=True), np.arange(sample.shape[1])
    at_ends = [(sample == end[:, None]).sum(1, keepdims=True) for end in (low, high)]
    below, above = (4 + seen // 30 + np.where(count <= 0.15 * seen, count, 0) for count in at_ends)
    inner = np.take_along_axis(sample, np.hstack([seen // 30, seen - 1 - seen // 30]), 1)
    suspects = np.flatnonzero((high > low) & ((inner[:, 0] != inner[:, 1]) | (seen[:, 0] <= 500)))  # and not sparse
    bulk = np.where((place >= below) & (place < seen - above), sample, np.nan)[suspects]
    for _ in range(3):
        with warnings.catch_warnings(action="ignore"):  # a column with no bulk stays a suspect
            lower, upper = _limits(bulk)
        is_open = ~((lower <= low[suspects]) & (high[suspects] <= upper))
        suspects, lower, upper = suspects[is_open], lower[is_open, None], upper[is_open, None]
        bulk = np.where((sample[suspects] >= lower) & (sample[suspects] <= upper), sample[suspects], np.nan)
    return suspects


def extremes(blocks: Sequence[np.ndarray]) -> np.ndarray:
    """Find each column's minimum and maximum a part at a time, so that the second reduction finds it in the cache."""
    low, high = np.full((2, blocks[0].shape[1]), np.nan)
    for block in blocks:
        size = max(64, 2**17 // block.shape[1]) if block.flags.c_contiguous else len(block)
        for part in (block[start : start + size] for start in range(0, len(block), size)):
            low, high = np.fmin(low, np.fmin.reduce(part)), np.fmax(high, np.fmax.reduce(part))
    return np.stack([low, high])
