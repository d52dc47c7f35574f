"""The confidence limits of a mean score, which hold for few rows and few seeds too."""

import math
from collections.abc import Iterable

import numpy as np
from scipy.stats import t as student


def standard_error(values: np.ndarray, count: int | None = None) -> float:
    """Return the standard error of the mean of `count` values, of which these are all or a sample."""
    return float(values.std(ddof=1) / math.sqrt(count or len(values))) if len(values) > 1 else math.nan


def limits(
    mean: float, rows: np.ndarray, count: int | None = None, seeds: Iterable[np.ndarray] = (), level: float = 0.95
) -> tuple[float, float]:
    """Return the limits of a `mean` over `count` rows, which also varies as the mean of each array of `seeds` does.

    They are Student's, with Welch's degrees of freedom. A few rows often lack the rare bad score, and then both their
    mean and their spread flatter. So a limit moves out to where Hall's (1992) correction for skewness puts it.
    """
    parts = [(standard_error(rows, count) ** 2, len(rows) - 1)]
    parts += [(standard_error(own) ** 2, len(own) - 1) for own in seeds if len(own) > 1]
    if not (error := math.sqrt(sum(variance for variance, _ in parts))) > 0:
        return mean - error, mean + error
    dof = 1 / sum((variance / error**2) ** 2 / own for variance, own in parts)
    ends = student.ppf(0.5 + level / 2, dof) * np.array([1, -1])
    skewness = np.mean(((rows - rows.mean()) / error) ** 3) / (count or len(rows)) ** 2  # of the mean
    # This inverts t + s t^2 / 3 + s^2 t^3 / 27 + s / 6, without dividing by s.
    root = np.cbrt(1 + skewness * (ends - skewness / 6))
    corrected = 3 * (ends - skewness / 6) / (root**2 + root + 1)
    return float(mean - error * max(ends[0], corrected[0])), float(mean - error * min(ends[1], corrected[1]))
