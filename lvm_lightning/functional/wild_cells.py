"""Cells so far from the rest of their column that they alone would set its scale, as 999 typed for 3.6 does."""

from collections.abc import Sequence

import numpy as np

from lvm_lightning.functional.sampling import thin

_REACH = 3  # a wild cell lies further from the bulk of its column than this many times the bulk's range
_FEWEST_CELLS = 10


def fences(blocks: Sequence[np.ndarray]) -> dict[int, tuple[float, float]]:
    """For each column that has wild cells, the limits beyond which they lie. The blocks are (rows, columns)."""
    found = {int(j): _fences_of(np.concatenate([block[:, j] for block in blocks])) for j in _suspects(blocks)}
    return {j: limits for j, limits in found.items() if limits is not None}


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
        size, reach = len(bulk), _REACH * (bulk[-1] - bulk[0])
        low, high = bulk[0] - reach, bulk[-1] + reach
        bulk = cells[cells.searchsorted(low) : cells.searchsorted(high, "right")]
    is_sparse = bulk[size // 20] == bulk[-1 - size // 20]  # beside nearly one value, any other would look wild
    return None if size == n or is_sparse else (float(low), float(high))


def _suspects(blocks: Sequence[np.ndarray]) -> np.ndarray:
    """The columns whose extremes the bulk of a sample does not reach. Sorting all columns would take too long."""
    low, high = _extremes(blocks)
    sample = np.sort(np.ascontiguousarray(thin(max(blocks, key=len), 1000).T))
    seen = (~np.isnan(sample)).sum(1)

    def cells_at(*places: np.ndarray) -> np.ndarray:
        return np.take_along_axis(sample, np.column_stack(places).clip(0, sample.shape[1] - 1), 1).T

    at_ends = [(sample == end[:, None]).sum(1) for end in (low, high)]
    below, above = (4 + seen // 30 + np.where(count <= 0.15 * seen, count, 0) for count in at_ends)
    first, last = cells_at(below, seen - 1 - above)
    for _ in range(2):
        reach = _REACH * (last - first)
        first, last = cells_at(
            (sample < (first - reach)[:, None]).sum(1), (sample <= (last + reach)[:, None]).sum(1) - 1
        )
    is_reached = (below + above < seen) & (np.maximum(high - last, first - low) <= _REACH * (last - first))
    is_sparse = np.equal(*cells_at(seen // 30, seen - 1 - seen // 30)) & (seen > 500)
    return np.flatnonzero(~is_reached & ~is_sparse & (high > low))


def _extremes(blocks: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """A part at a time, so that the second reduction finds it in the cache."""
    low, high = np.full((2, blocks[0].shape[1]), np.nan)
    for block in blocks:
        size = max(64, 2**17 // block.shape[1]) if block.flags.c_contiguous else len(block)
        for part in (block[start : start + size] for start in range(0, len(block), size)):
            low, high = np.fmin(low, np.fmin.reduce(part)), np.fmax(high, np.fmax.reduce(part))
    return low, high
