"""What a table shows before any fit: wild cells, and a matrix of correlations given in place of rows."""

from collections.abc import Collection, Hashable, Sequence

import numpy as np
from torch import Tensor

from lvm_lightning.data.schema import Column
from lvm_lightning.data.splits import Part
from lvm_lightning.data.table import listed


def cells_of(parts: Collection[Part]) -> list[np.ndarray]:
    """Those in memory, and of a stream also the extremes of each block."""
    extremes = [part.stream.extremes for part in parts if part.stream is not None]
    return [*(part.rows.numpy() for part in parts), *(np.concatenate([own.cells for own in each]) for each in extremes)]


def wild_cell_warnings(source: str, columns: Sequence[Column], parts: Collection[Part]) -> list[str]:
    lines = []
    for j, column in enumerate(columns):
        if column.bulk is None:
            continue
        wild: dict[Hashable, float] = {}
        for part in parts:
            found = [(part.rows[:, j].numpy(), np.arange(len(part)) + 1 if part.keys is None else part.keys.index)]
            found += [(own.cells[:, j], own.rows[:, j]) for own in part.stream.extremes] if part.stream else []
            for cells, rows in found:
                beyond = (cells < column.bulk.low) | (cells > column.bulk.high)
                wild |= dict(zip(rows[beyond], cells[beyond], strict=True))
        if wild:
            lines.append(
                f"{column.name!r} in {listed([f'row {row} ({column.spell(v)})' for row, v in wild.items()], 5)}"
            )
    if not lines:
        return []
    return [
        f"{source} has wild cells, outliers far beyond the rest of their column: {listed(lines, 5, '; ')}. One such "
        "cell can decide a fit or its score; if it is a mistake or a code for missing, correct it or make it missing."
    ]


def matrix_warnings(source: str, rows: Tensor) -> list[str]:
    """Papers print the matrix whole, or one triangle of it."""
    size, matrix = len(rows), rows.numpy()
    if size < 3 or matrix.shape != (size, size) or not (matrix.diagonal() > 0).all():
        return []
    both = np.where(np.isnan(matrix), matrix.T, matrix) / np.sqrt(np.outer(matrix.diagonal(), matrix.diagonal()))
    if not (np.allclose(both, both.T, rtol=0, atol=0.011) and (np.abs(both) < 1.011).all()):
        return []
    return [
        f"{source} looks like a correlation or covariance matrix, and its {size} lines are fitted as if they were "
        f"{size} observations, which does not analyse those correlations. Give the rows that it was computed from."
    ]
