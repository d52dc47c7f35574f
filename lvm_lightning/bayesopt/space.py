"""The parameters to be chosen. To the model a number is a position from 0 to 1, and a category its index."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from numbers import Real as Number
from typing import Any

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from lvm_lightning._options import checked
from lvm_lightning.data.schema import Column, Schema
from lvm_lightning.data.text import fold, listed
from lvm_lightning.errors import InputError, brief

Params = dict[str, Any]

_DIGITS = 7  # of the range, that a proposal keeps: few enough to survive a spreadsheet


@dataclass(frozen=True)
class Trial:
    """`value` is NaN for a trial that failed, and None for one that is pending. `outcomes` are constrained."""

    params: Params
    value: float | None = None
    outcomes: dict[str, float] = field(default_factory=dict)

    @property
    def succeeded(self) -> bool:
        return self.value is not None and math.isfinite(self.value)


class Real:
    """From `low` to `high`, both included; with `step`, only low, low + step, and so on."""

    @checked
    def __init__(self, low: float, high: float, *, log: bool = False, step: PositiveFloat | None = None) -> None:
        if not low < high or (step is not None and _steps(low, high, step) < 1):
            raise InputError(f"The range from {low:g} to {high:g} holds fewer than two values; raise high.")
        if log and low <= 0:
            raise InputError(f"A log scale cannot start at {low:g}; make low positive.")
        self.low, self.high, self.log, self.step = low, high, log, step
        self._size = math.inf if step is None else _steps(low, high, step) + 1
        # Half a step beyond each end gives the ends their full share of the starting points.
        margin = (step or 0) / 2
        last = high if step is None else low + (self._size - 1) * step
        ends = max(low - margin, low / 2 if log else -math.inf), last + margin
        self._start, self._end = map(math.log, ends) if log else ends

    def __repr__(self) -> str:
        options = ", log=True" if self.log else ""
        options += f", step={self.step:.12g}" if self.step not in (None, 1) else ""
        return f"{type(self).__name__}({self.low:.12g}, {self.high:.12g}{options})"

    def _checked(self, value: Any) -> float:
        """Accept any number, as a result from outside the range still informs the model."""
        if not isinstance(value, Number) or not math.isfinite(value) or (self.log and value <= 0):
            raise InputError(f"{brief(value)} is not a {'positive' if self.log else 'finite'} number")
        return float(value)

    def _positions(self, values: Tensor) -> Tensor:
        return ((values.log() if self.log else values) - self._start) / (self._end - self._start)

    def _values(self, positions: Tensor) -> Tensor:
        values = self._start + positions * (self._end - self._start)
        values = values.exp() if self.log else values
        if self.step is None:
            return values.clamp(self.low, self.high)
        return self.low + self.step * ((values - self.low) / self.step).round().clamp(0, self._size - 1)

    def _tidy(self, value: float) -> float:
        if self.step is not None:
            return float(Decimal(str(self.low)) + round((value - self.low) / self.step) * Decimal(str(self.step)))
        unit = min(value, self.high - self.low) if self.log else self.high - self.low
        return min(self.high, max(self.low, round(value, _DIGITS - 1 - math.floor(math.log10(unit))))) + 0.0


class Integer(Real):
    """Whole numbers from `low` to `high`, both included."""

    @checked
    def __init__(self, low: int, high: int, *, log: bool = False, step: PositiveInt = 1) -> None:
        super().__init__(low, high, log=log, step=step)

    def _checked(self, value: Any) -> float:
        number = super()._checked(value)
        return int(number) if number.is_integer() else number

    def _tidy(self, value: float) -> int:
        return round(value)


class Categorical:
    """One of `choices`, which are texts, numbers, booleans or None, and have no order."""

    @checked
    def __init__(self, choices: Sequence[Any]) -> None:
        self.choices: tuple[Any, ...] = tuple(c.item() if hasattr(c, "item") else c for c in choices)
        self._size = len(self.choices)
        if not self.choices:
            raise InputError("There are no choices; give at least one.")
        first_with_value: dict[Any, int] = {}
        first_with_spelling: dict[str, int] = {}
        for j, choice in enumerate(self.choices):
            if not (isinstance(choice, str | int | float | None) and str(choice).strip()):
                raise InputError(
                    f"The choice {brief(choice)} must be a number, a boolean, None, or a text that is not empty."
                )
            first = min(first_with_value.setdefault(choice, j), first_with_spelling.setdefault(fold(str(choice)), j))
            if first < j:
                raise InputError(
                    f"The choices {self.choices[first]!r} and {choice!r} are the same but for spelling; "
                    "name them apart."
                )

    def __repr__(self) -> str:
        return f"Categorical({list(self.choices)})"

    def _checked(self, value: Any) -> Any:
        if value not in self.choices:
            raise InputError(f"{brief(value)} is not one of {listed(list(map(repr, self.choices)))}")
        return self.choices[self.choices.index(value)]


Dimension = Real | Categorical


def _steps(low: float, high: float, step: float) -> int:
    return math.floor((high - low) / step + 1e-9)


class Space:
    """Converts between parameters by name and points, which are rows of a tensor."""

    def __init__(self, description: Mapping[str, Any]) -> None:
        if not isinstance(description, Mapping) or not description or not all(isinstance(n, str) for n in description):
            raise InputError("The space must map names to ranges, as in {'x': (0.0, 1.0), 'kind': ['a', 'b']}.")
        self.dimensions = {name: _dimension(name, given) for name, given in description.items()}
        self.size = math.prod(dimension._size for dimension in self.dimensions.values())
        self.numeric = [j for j, dimension in enumerate(self.dimensions.values()) if isinstance(dimension, Real)]

    def __len__(self) -> int:
        return len(self.dimensions)

    def schema(self) -> Schema:
        """Return the schema of a table of points and their standardized values."""
        columns = [
            Column(name) if isinstance(dimension, Real) else Column(name, "categorical", categories=dimension.choices)
            for name, dimension in self.dimensions.items()
        ]
        return Schema((len(self) + 1,), (*columns, Column("value")), target="value")

    def checked(self, params: Mapping[str, Any]) -> Params:
        if not isinstance(params, Mapping):
            names = listed(list(map(repr, self.dimensions)))
            raise InputError(f"A trial's parameters must be a dict of {names}, not {brief(params)}.")
        if absent := [repr(name) for name in self.dimensions if name not in params]:
            raise InputError(f"A trial's parameters lack {listed(absent)}; give a value for each name in the space.")
        if unknown := [repr(name) for name in params if name not in self.dimensions]:
            raise InputError(f"The space has no parameter {listed(unknown)}; leave that out of the trial.")
        known = {}
        for name, dimension in self.dimensions.items():
            try:
                known[name] = dimension._checked(params[name])
            except InputError as error:
                raise InputError(f"{name}: {error}.") from None
        return known

    def points(self, trials: Sequence[Trial]) -> Tensor:
        columns = []
        for name, dimension in self.dimensions.items():
            values = [trial.params[name] for trial in trials]
            if isinstance(dimension, Real):
                columns.append(dimension._positions(torch.tensor(values, dtype=torch.float64)))
            else:
                columns.append(torch.tensor(list(map(dimension.choices.index, values)), dtype=torch.float64))
        return torch.column_stack(columns)

    def params(self, point: Tensor) -> Params:
        return {
            name: d._tidy(d._values(position).item()) if isinstance(d, Real) else d.choices[int(position)]
            for (name, d), position in zip(self.dimensions.items(), point, strict=True)
        }

    def snapped(self, points: Tensor) -> Tensor:
        """Return the nearest points that may be proposed."""
        pairs = zip(self.dimensions.values(), points.T, strict=True)
        return torch.column_stack([d._positions(d._values(x)) if isinstance(d, Real) else x for d, x in pairs])

    def of_uniform(self, draws: Tensor) -> Tensor:
        pairs = zip(self.dimensions.values(), draws.T, strict=True)
        return self.snapped(torch.column_stack([u if isinstance(d, Real) else (u * d._size).floor() for d, u in pairs]))

    def along(self, point: Tensor, j: int, most: int) -> Tensor:
        """Return copies of `point` in which parameter j takes all its values, or `most` evenly spread ones."""
        dimension = list(self.dimensions.values())[j]
        if isinstance(dimension, Categorical):
            positions = torch.arange(dimension._size, dtype=torch.float64)
        elif dimension.step is not None and dimension._size <= most:
            steps = torch.arange(dimension._size, dtype=torch.float64)
            positions = dimension._positions(dimension.low + dimension.step * steps)
        else:
            positions = torch.linspace(0, 1, most, dtype=torch.float64)
        line = point.repeat(len(positions), 1)
        line[:, j] = positions
        return self.snapped(line)

    def grid(self) -> Tensor:
        """Return every point of a finite space."""
        origin = torch.zeros(len(self), dtype=torch.float64)
        axes = [self.along(origin, j, int(self.size))[:, j] for j in range(len(self))]
        return torch.cartesian_prod(*axes).view(-1, len(self))


def _dimension(name: str, given: Any) -> Dimension:
    try:
        if isinstance(given, tuple) and len(given) == 2:
            return Real(*given)
        if isinstance(given, Real | Categorical | list):
            return Categorical(given) if isinstance(given, list) else given
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    raise InputError(
        f"{name} is {brief(given)}; give a Real, Integer or Categorical, a (low, high) or a list of choices."
    )
