"""Named records that add."""

from dataclasses import dataclass, fields
from typing import Any, Self


@dataclass
class Statistics:
    """Sums over rows. Those of two batches add up, field by field, to those of their union."""

    def __add__(self, other: Self) -> Self:
        return type(self)(*(getattr(self, field.name) + getattr(other, field.name) for field in fields(self)))


def added(first: Any, second: Any) -> Any:
    """Add two batches' statistics. Those of a user's own model may be a dictionary or tuple of sums."""
    if isinstance(first, dict):
        return {key: added(value, second[key]) for key, value in first.items()}
    if isinstance(first, tuple | list):
        sums = map(added, first, second)
        return first._make(sums) if hasattr(first, "_make") else type(first)(sums)
    return first + second
