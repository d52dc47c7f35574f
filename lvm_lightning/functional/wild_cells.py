"""Cells so far from the rest of their column that they alone would set its scale, as 999 typed for 3.6 does."""

import warnings
from collections.abc import Sequence

import numpy as np

from lvm_lightning.functional.sampling import thin

_FEWEST_CELLS = 10


def fences(blocks: Sequence[np.ndarray]) -> dict[int, tuple[float, float]]:
    """Return the limits beyond which wild cells lie, for each column that has any. Blocks are (rows, columns)."""
    found = {int(j): _fences_of(np.concatenate([block[:, j] for block in blocks])) for j in _suspects(blocks)}
    return {j: limits for j, limits in found.items() if limits is not None}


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
    bulk, size = cells[outer[0] : n - outer[1]], 0
    while len(bulk) > size:
        size, (low, high) = len(bulk), _limits(bulk)
        bulk = cells[cells.searchsorted(low) : cells.searchsorted(high, "right")]
    is_sparse = bulk[size // 20] == bulk[-1 - size // 20]  # beside nearly one value, any other would look wild
    return None if size == n or is_sparse else (float(low), float(high))


def _suspects(blocks: Sequence[np.ndarray]) -> np.ndarray:
    """Return the columns whose extremes lie beyond the limits of a sample. Sorting all would take too long."""
    low, high = _extremes(blocks)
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


def _extremes(blocks: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Find each column's minimum and maximum a part at a time, so that the second reduction finds it in the cache."""
    low, high = np.full((2, blocks[0].shape[1]), np.nan)
    for block in blocks:
        size = max(64, 2**17 // block.shape[1]) if block.flags.c_contiguous else len(block)
        for part in (block[start : start + size] for start in range(0, len(block), size)):
            low, high = np.fmin(low, np.fmin.reduce(part)), np.fmax(high, np.fmax.reduce(part))
    return low, high
