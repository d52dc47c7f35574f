"""A sample of rows that is the same however they are batched."""

import math
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

Rows = TypeVar("Rows", Tensor, np.ndarray)

_GOLDEN = (5**0.5 - 1) / 2


def one_in(step: int, count: int, start: int = 0) -> Tensor:
    """Choose one position from each run of `step` rows, among `count` rows that follow `start` others.

    Its place in the run varies, because every second row would show only one of two groups that take turns.
    """
    runs = torch.arange(start // step, (start + count) // step + 1)
    positions = runs * step + ((runs.double() * _GOLDEN).frac() * step).long() - start
    return positions[(positions >= 0) & (positions < count)]


def thin(rows: Rows, limit: int | None) -> Rows:
    """Return at most `limit` rows, spread evenly over all of them."""
    if limit is None or len(rows) <= limit:
        return rows
    return rows[one_in(math.ceil(len(rows) / limit), len(rows)).numpy()]
