"""Cells that a float64 would round, such as large integers and long decimals, keep their own type in results."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa

LARGEST_WHOLE = 2**53  # a float64 holds every integer up to this one


def is_decimal(dtype: object) -> bool:
    return isinstance(dtype, pd.ArrowDtype) and pa.types.is_decimal(dtype.pyarrow_dtype)


def floats_would_round(cells: pd.Series) -> bool:
    """Say whether some cell of a column of integers or decimals, or of numbers as text, has no equal float64."""
    if is_decimal(cells.dtype):
        return any(Decimal(repr(float(cell))) != cell for cell in cells.dropna())
    if cells.dtype.kind in "iu":
        return bool(cells.count()) and max(int(cells.max()), -int(cells.min())) > LARGEST_WHOLE
    if cells.dtype == "str":
        long = cells[cells.str.fullmatch(r"\s*[-+]?(\d{16,}|[\d.,]{19,})\s*") & (cells.str.count("[.,]") < 2)]
        return any(_has_more_digits(cell.replace(",", ".")) for cell in long)
    return False


def _has_more_digits(number: str) -> bool:
    """Say whether the nearest float differs from a number within the digits that it is written with."""
    return Decimal(f"{float(number):.{len(number.strip().partition('.')[2])}f}") != Decimal(number)


def rounded_like(guesses: np.ndarray, cells: pd.Series) -> pd.Series:
    """Return numbers at the nearest values that the type of these integers or decimals can hold."""
    if isinstance(dtype := cells.dtype, pd.ArrowDtype) and is_decimal(dtype):
        scale = dtype.pyarrow_dtype.scale
        largest = 10.0 ** (dtype.pyarrow_dtype.precision - scale) * (1 - 1e-15) - 10.0**-scale
        return pd.Series([Decimal(f"{guess:.{scale}f}") for guess in guesses.clip(-largest, largest)], dtype=dtype)
    limits = np.iinfo(getattr(dtype, "numpy_dtype", dtype))
    return pd.Series([min(max(round(guess), limits.min), limits.max) for guess in guesses.tolist()], dtype=dtype)
