"""Values that are given beside X are paired with its rows by position, unless their labels contradict that."""

import warnings
from collections.abc import Collection, Mapping
from typing import Any

import pandas as pd

from lvm_lightning.errors import InputError


def require_same_rows(X: Any, other: Any, name: str, own_columns: Collection[str] = ()) -> None:
    """Refuse `other` if its index, or a column that X has too, shows that its rows are not X's in their order.

    Its `own_columns` may differ from X's of the same name.
    """
    if isinstance(other, Mapping):
        for key, values in other.items():
            require_same_rows(X, values, f"{name}[{key!r}]")
    if not all(isinstance(each, pd.Series | pd.DataFrame) for each in (X, other)) or not len(X) == len(other) > 1:
        return
    if isinstance(X, pd.DataFrame) and isinstance(other, pd.DataFrame):
        _require_same_columns(X, other, name, own_columns)
    ours, theirs = X.index, other.index
    if ours.equals(theirs):
        return
    by_position = f"{name}.to_numpy() to match by position"
    is_shared = theirs.isin(ours) if ours.nlevels == theirs.nlevels else pd.Series([False])
    if is_shared.all() and ours.isin(theirs).all():
        by_index = f"{name}.loc[X.index] to match by index, or " if theirs.is_unique else ""
        raise InputError(f"{name} has the index of X in another order; give {by_index}{by_position}.")
    if _holds_labels(ours) and _holds_labels(theirs) and not ours.to_flat_index().equals(theirs.to_flat_index()):
        raise InputError(
            f"X and {name} have different indexes; keep the rows that both have, with "
            f"X.align({name}, join='inner', axis=0), or give {by_position}."
        )
    # Cross-validation makes such indexes out of a filtered X and a fresh y, whose rows do belong together.
    if is_shared.any() and not any(index.equals(pd.RangeIndex(len(index))) for index in (ours, theirs)):
        warnings.warn(
            f"X and {name} have different row numbers, and are matched by position. Give {name}.to_numpy() if you "
            f"mean that, or else keep the rows that both have, with X.align({name}, join='inner', axis=0).",
            stacklevel=3,
        )


def _holds_labels(index: pd.Index) -> bool:
    """Whole numbers without a name may only count the rows."""
    return index.dtype.kind not in "iu" or index.name is not None


def _require_same_columns(X: pd.DataFrame, other: pd.DataFrame, name: str, own_columns: Collection[str]) -> None:
    """A column that both have, such as an id, must not hold the same values in another order."""
    for column in X.columns.drop_duplicates(keep=False).intersection(other.columns.drop_duplicates(keep=False)):
        if not isinstance(column, str) or column in own_columns:
            continue
        ours, theirs = (frame[column].astype("str").reset_index(drop=True) for frame in (X, other))
        if not ours.equals(theirs) and ours.sort_values().array.equals(theirs.sort_values().array):
            raise InputError(
                f"{name} has the column {column!r} of X in another order; sort both by it, or leave it out of {name} "
                "to match by position."
            )
