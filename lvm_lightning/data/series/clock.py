"""Times as counted steps, and back."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from lvm_lightning.data.series import calendars
from lvm_lightning.data.series.calendars import DAY, WEEK
from lvm_lightning.data.text import counted

_EPOCH, _SECOND = pd.Timestamp("1970-01-01"), pd.Timedelta(seconds=1)
_YEAR = 365.25 * DAY
_QUARTER = r"^\s*(\d{4})[ :-]?[Qq]([1-4])\s*$"


@dataclass(frozen=True)
class Clock:
    """A reading is a number in the clock's `unit`, counted from 1970 for dates. With `slots`, it counts those."""

    unit: Literal["number", "second", "month", "month end", "quarter"] = "number"
    step: float = 1.0
    into_month: float = 0.0  # seconds
    zone: str | None = None
    wall: bool = True  # it follows the zone's summer time, as daily data does
    slots: tuple[float, ...] = ()  # of a calendar: the seconds after Monday 00:00 at which a week has its steps

    @classmethod
    def of(cls, times: pd.Series) -> Self:
        """Return the clock that fits these times, yet without its step."""
        if times.dtype.kind in "iuf":
            return cls()
        if times.dtype.kind != "M":
            return cls("quarter")
        local = times.dt.tz_localize(None)
        zone, daily = times.dt.tz and str(times.dt.tz), (local - local.dt.normalize()).nunique() == 1
        into_month = (local.iloc[0] - local.iloc[0].normalize().replace(day=1)) / _SECOND
        if daily and local.dt.is_month_end.all():
            return cls("month end", into_month=into_month % 86400, zone=zone)
        if daily and local.dt.day.nunique() == 1:
            return cls("month", into_month=into_month, zone=zone)
        return cls("second", zone=zone, wall=daily)

    def on_calendar(self, times: pd.Series) -> Self:
        """Return this clock, or one that skips the days and hours that these times skip in every week."""
        wall = replace(self, wall=True)
        readings = wall.readings(times)
        counts_days = self.unit == "number" and (readings % 1 == 0).all()  # it may, as a sheet's serial dates do
        slots = calendars.weekly_slots(readings * DAY**counts_days) if counts_days or self.unit == "second" else ()
        return replace(wall, slots=slots) if slots else self

    def seasons(self) -> list[float]:
        """Return the lengths in steps of a day, a week and a year, as far as this clock knows them."""
        if self.slots:
            return [steps for steps in self._calendar_seasons().values() if steps >= 2]
        cycles = {"second": (DAY, WEEK, _YEAR), "quarter": (4,), "number": (1,)}.get(self.unit, (12,))
        return [round(cycle / self.step, 2) for cycle in cycles if cycle / self.step >= 2]

    def _calendar_seasons(self) -> dict[float, float]:
        in_a_day = np.unique(np.array(self.slots) // DAY, return_counts=True)[1].max()
        return {DAY: int(in_a_day), WEEK: len(self.slots), _YEAR: round(len(self.slots) * _YEAR / WEEK, 2)}

    def in_steps(self, season: float) -> float:
        """Convert a season that counts skipped times too, such as 7 for a week of business days, into steps."""
        if not self.slots or season in self.seasons():
            return season
        seconds = season * np.gcd.reduce(np.diff([*self.slots, self.slots[0] + WEEK]).astype(np.int64))
        cycles = self._calendar_seasons().items()
        return next((steps for cycle, steps in cycles if abs(seconds / cycle - 1) < 1e-3 and steps >= 2), season)

    def readings(self, times: pd.Series) -> np.ndarray:
        """Return the times as numbers on this clock, with NaN for those that it cannot read."""
        if self.unit == "quarter":
            year, quarter = times.astype("str").str.extract(_QUARTER).to_numpy(float, na_value=np.nan).T
            return 4 * year + quarter - 1
        if (times.dtype.kind == "M") == (self.unit == "number") or times.dtype.kind not in "Miuf":
            return np.full(len(times), np.nan)
        if self.unit == "number":
            numbers = times.to_numpy(float, na_value=np.nan)
            return calendars.count_steps(numbers * DAY, self.slots) if self.slots else numbers
        # A zone that is only an offset, as from one winter's times, knows no summer time; the new times' own does.
        keeps_own = self.wall and str(self.zone).startswith(("UTC+", "UTC-")) and str(times.dt.tz) != "UTC"
        converted = times.dt.tz_convert(self.zone if self.wall else "UTC") if times.dt.tz and not keeps_own else times
        local = converted.dt.tz_localize(None)
        if self.unit == "second":
            seconds = ((local - _EPOCH) / _SECOND).to_numpy(float)
            return calendars.count_steps(seconds, self.slots) if self.slots else seconds
        return (12 * (local.dt.year - 1970) + local.dt.month - 1).to_numpy(float)

    def times(self, readings: np.ndarray) -> Any:
        if self.unit == "quarter":
            return pd.Index([f"{int(reading) // 4}Q{int(reading) % 4 + 1}" for reading in readings])
        if self.unit == "number":
            readings = calendars.seconds_of(readings, self.slots) / DAY if self.slots else readings
            whole = (readings == readings.round()).all() and self.step == round(self.step)
            return pd.Index(readings.astype(np.int64) if whole else self._without_rounding_error(readings))
        if self.unit == "second":
            seconds = calendars.seconds_of(readings, self.slots) if self.slots else readings
            dates = pd.DatetimeIndex((1e6 * seconds).round().astype("datetime64[us]"))
        else:
            months = readings.astype(np.int64).astype("datetime64[M]")
            last = (months + 1).astype("datetime64[s]") - 86400
            day = (
                last
                if self.unit == "month end"
                else np.minimum(last, months + np.timedelta64(int(self.into_month // 86400), "D"))
            )
            dates = pd.DatetimeIndex(day + int(self.into_month % 86400)).as_unit("us")
        if self.zone is None:
            return dates
        return dates.tz_localize(self.zone if self.wall else "UTC", True, "shift_forward").tz_convert(self.zone)

    def _without_rounding_error(self, readings: np.ndarray) -> np.ndarray:
        """Put times that were rounded to a few decimals, such as twelfths of a year, back on whole or half steps."""
        parts, halves = round(1 / self.step), 2 * readings / self.step
        if abs(parts * self.step - 1) < 1e-9 and 10**9 % parts and (np.abs(halves - halves.round()) < 0.04).all():
            readings = halves.round() / (2 * parts)
        return readings.round(min(9 - int(np.log10(self.step)), 13 - int(np.log10(1 + np.abs(readings).max()))))

    def step_in_words(self) -> str:
        if self.slots and self.unit == "number":
            return f"one of the {len(self.slots)} numbers that they keep in every seven"
        if self.slots:
            days = ", ".join(calendars.DAY_NAMES[int(day)] for day in np.unique(np.array(self.slots) // DAY))
            return f"one of the {len(self.slots):,} times that they keep in a week (on {days})"
        if self.unit == "second" and self.step >= 86400:
            return counted(self.step / 86400, "day")
        return f"{self.step:g}" if self.unit == "number" else counted(self.step, self.unit.removesuffix(" end"))
