"""Limits on outcomes that are measured beside the objective."""

import math
from collections.abc import Mapping
from numbers import Real as Number
from typing import Any, NamedTuple

from lvm_lightning.bayesopt.space import Trial
from lvm_lightning.errors import InputError, brief


class Limits(NamedTuple):
    low: float = -math.inf
    high: float = math.inf

    def __str__(self) -> str:
        ends = (
            f"{word} {end:g}" for word, end in zip(("at least", "at most"), self, strict=True) if math.isfinite(end)
        )
        return " and ".join(ends)


class Constraints(dict[str, Limits]):
    """Each outcome's name with its limits, both of which are included."""

    def __init__(self, given: Mapping[str, Any] | None) -> None:
        super().__init__({name: _limits(name, ends) for name, ends in (given or {}).items()})

    def are_met(self, trial: Trial) -> bool:
        """Say whether the trial succeeded, and was measured to be within all limits."""
        return trial.succeeded and all(
            low <= trial.outcomes.get(n, math.nan) <= high for n, (low, high) in self.items()
        )

    def checked(self, outcomes: Mapping[str, Any] | None, succeeded: bool) -> dict[str, float]:
        """Return the outcomes that were measured. None or NaN stands for one that was not."""
        outcomes = {} if outcomes is None else outcomes
        if not isinstance(outcomes, Mapping) or outcomes.keys() - self or (succeeded and self.keys() - outcomes):
            raise InputError(
                f"A trial's outcomes must be a dict of the constraints {list(self)}, not {brief(outcomes)}."
            )
        try:
            numbers = {name: float(value) for name, value in outcomes.items() if value is not None}
        except (TypeError, ValueError):
            raise InputError(f"Each outcome must be one number, or None if it is unknown: {brief(outcomes)}.") from None
        return {name: number for name, number in numbers.items() if not math.isnan(number)}


def _limits(name: str, given: Any) -> Limits:
    ends = (
        dict(zip(Limits._fields, given, strict=True)) if isinstance(given, tuple | list) and len(given) == 2 else given
    )
    ends = {key: end for key, end in ends.items() if end is not None} if isinstance(ends, Mapping) else {}
    if not ends or ends.keys() - Limits._fields or not all(isinstance(end, Number) for end in ends.values()):
        raise InputError(
            f"The constraint on {name} is {brief(given)}; give a low, a high or both, as in {{'high': 2.5}}."
        )
    if not (limits := Limits(**{key: float(end) for key, end in ends.items()})).low < limits.high:
        raise InputError(
            f"The constraint on {name} leaves no room between {limits.low:g} and {limits.high:g}; widen it."
        )
    return limits
