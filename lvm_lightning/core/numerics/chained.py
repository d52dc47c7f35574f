"""Chained equations (van Buuren, 2018), which redraw a completed table's gaps so that it keeps every linear relation.

Each column with gaps is regressed in turn on all others and on a model's own prediction of it. The regression is on
a resample of the rows where it is observed, which carries its uncertainty. A gap is then matched with one of the rows
whose fitted values are nearest, and takes that donor's residual, or its value where not every number is possible.
"""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

_DONORS = 5
_RIDGE = 0.01  # rows


class Variable(NamedTuple):
    levels: int  # of a category, and else 0
    takes_donors_value: bool
    log_range: tuple[float, float] | None = None

    def coordinates(self, cells: np.ndarray) -> np.ndarray:
        """Return (rows, coordinates). A size is there as its logarithm and as itself, as an analysis may use either."""
        if self.levels:
            return (cells[:, None] == np.arange(1, self.levels)).astype(float)
        return np.column_stack([np.log(cells.clip(self.log_range[0] / 2)), cells]) if self.log_range else cells[:, None]

    @property
    def width(self) -> int:
        return self.levels - 1 if self.levels else 2 if self.log_range else 1


def redrawn(
    start: np.ndarray,
    gaps: np.ndarray,
    variables: list[Variable],
    predictions: dict[int, np.ndarray],
    generator: np.random.Generator,
) -> np.ndarray:
    """Return the completed table `start` with new draws in the gaps of the columns that have `predictions`."""
    table, ends = start.copy(), np.cumsum([variable.width for variable in variables])
    design = np.column_stack([variable.coordinates(cells) for variable, cells in zip(variables, table.T, strict=True)])
    # A sweep forgets the last one about as fast as the observed share of the gappiest column allows.
    sweeps = int(np.clip(3 / (1 - gaps[:, list(predictions)].mean(0).max()), 5, 30)) if len(predictions) > 1 else 1
    for _ in range(sweeps):
        for j, predicted in predictions.items():
            variable, own = variables[j], np.arange(ends[j] - variables[j].width, ends[j])
            x = np.column_stack([np.delete(design, own, 1), variable.coordinates(predicted)])
            seen = generator.choice(np.flatnonzero(~gaps[:, j]), int((~gaps[:, j]).sum()))
            y = design[np.ix_(seen, own if variable.levels else own[-1:])]
            fitted, expected = _regression(x[seen], y, x[gaps[:, j]])
            donors = _donors(fitted, expected, generator)
            # The residuals of a resample are too small, by twice the degrees of freedom of the fit.
            residuals = (y - fitted)[donors, 0] / np.sqrt(1 - 2 * (x.shape[1] + 1) / len(seen))
            table[gaps[:, j], j] = table[seen[donors], j] if variable.takes_donors_value else expected[:, 0] + residuals
            design[:, own] = variable.coordinates(table[:, j])
    return table


def _regression(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the fitted values of y, and those at the `new` inputs."""
    center, scale, mean = x.mean(0), x.std(0), y.mean(0)
    x, new = ((part - center) / np.where(scale > 1e-12 * np.abs(center), scale, np.inf) for part in (x, new))
    weights = np.linalg.solve(x.T @ x + _RIDGE * np.eye(x.shape[1]), x.T @ (y - mean))
    return mean + x @ weights, mean + new @ weights


def _donors(fitted: np.ndarray, wanted: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Match each gap with a row whose fitted value is near to its own. Jitter shares out the rows that tie."""
    jitter = 0.02 * fitted.std(0) + 1e-9 * np.abs(fitted).max() + 1e-100
    rows, gaps = (part + jitter * generator.normal(size=part.shape) for part in (fitted, wanted))
    return KDTree(rows).query(gaps, _DONORS)[1][np.arange(len(gaps)), generator.integers(_DONORS, size=len(gaps))]
