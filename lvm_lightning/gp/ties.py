"""The least noise variance of a target whose values tie, as those of a rating, a count or a 0/1 answer do.

Rows that tie agree exactly, so a kernel that ignores what parts them gains without limit as the noise goes to 0. The
next row that differs is then all but impossible. A tie only shows that two values are within a step of the scale.
"""

from collections.abc import Callable

from torch import Tensor


def least_noise(y: Tensor, noise: float, left_out_error: Callable[[], float]) -> float:
    """Return the variance of rounding the repeated values to their steps, or less if left-out rows err by less.

    `noise` is the variance that was fitted without this floor, and `left_out_error` gives that fit's mean squared
    error. Where the values are a few levels, the next of n rows may be off by a step although none has been.
    """
    values, counts = y.unique(return_counts=True)
    if not 1 < len(values) < len(y):
        return 0.0
    steps = values.diff(prepend=values[:1] - float("inf"), append=values[-1:] + float("inf"))
    squared_step = float(((counts - 1) * steps[1:].minimum(steps[:-1]).square()).sum()) / len(y)
    rounding = min(squared_step / 12, float(y.var(correction=0)))
    if noise >= rounding:
        return rounding
    return min(rounding, max(left_out_error(), squared_step / len(y) if len(values) ** 2 <= len(y) else 0))
