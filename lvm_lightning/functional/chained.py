"""Chained equations (van Buuren, 2018), which redraw a completed table's gaps so that it keeps every linear relation.

Each column with gaps is regressed in turn on all others and on a model's own prediction of it, over the rows where it
is observed. The coefficients are drawn from their posterior. A gap is then matched with one of the observed rows whose
fitted values are nearest, and takes that donor's residual, or its value where not every number is possible.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg
from scipy.spatial import KDTree

_DONORS = 5
_MOST_ROWS = 20_000  # observed ones in a regression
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
            seen = generator.permutation(np.flatnonzero(~gaps[:, j]))[:_MOST_ROWS]
            y = design[np.ix_(seen, own if variable.levels else own[:1])]
            fitted, drawn = _regression(x[seen], y, x[gaps[:, j]], generator)
            donors = _donors(fitted, drawn, generator)
            shift = 0 if variable.takes_donors_value else (drawn - fitted[donors])[:, 0]
            table[gaps[:, j], j] = table[seen[donors], j] + shift
            design[:, own] = variable.coordinates(table[:, j])
    return table


def _regression(
    x: np.ndarray, y: np.ndarray, new: np.ndarray, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the fitted values of y, and those at the `new` inputs under coefficients drawn from their posterior."""
    center, scale = x.mean(0), x.std(0)
    unit = np.where(scale > 1e-12 * np.abs(center), scale, np.inf)
    x, new = (np.column_stack([np.ones(len(part)), (part - center) / unit]) for part in (x, new))
    root, mean = np.linalg.cholesky(x.T @ x + _RIDGE * np.eye(x.shape[1])), y.mean(0)
    weights = scipy.linalg.cho_solve((root, True), x.T @ (y - mean))
    residuals = y - mean - x @ weights
    values, vectors = np.linalg.eigh(residuals.T @ residuals / generator.chisquare(len(x) - x.shape[1]))
    noise = generator.normal(size=weights.shape) * np.sqrt(values.clip(0)) @ vectors.T
    return y - residuals, mean + new @ (weights + scipy.linalg.solve_triangular(root.T, noise))


def _donors(fitted: np.ndarray, drawn: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Match each gap with a near row. Jitter shares out the rows that tie, and resampling varies the pool."""
    pool = generator.integers(len(fitted), size=len(fitted))
    jitter = 0.02 * fitted.std(0) + 1e-9 * np.abs(fitted).max() + 1e-100
    rows, gaps = (part + jitter * generator.normal(size=part.shape) for part in (fitted[pool], drawn))
    tree = KDTree(rows)
    anchors = rows[tree.query(gaps)[1]]
    return pool[tree.query(anchors, _DONORS)[1][np.arange(len(gaps)), generator.integers(_DONORS, size=len(gaps))]]
