"""Times as counted steps, and back."""

from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from lvm_lightning.data.table import Table
from lvm_lightning.errors import InputError

_EPOCH, _SECOND = pd.Timestamp("1970-01-01"), pd.Timedelta(seconds=1)
_QUARTER = r"^\s*(\d{4})[ :-]?[Qq]([1-4])\s*$"


@dataclass(frozen=True)
class Clock:
    """A reading is a number in the clock's `unit`, counted from 1970 for dates."""

    unit: Literal["number", "second", "month", "month end", "quarter"] = "number"
    step: float = 1.0
    into_month: float = 0.0  # seconds
    zone: str | None = None
    wall: bool = True  # it follows the zone's summer time, as daily data does
    slots: tuple[float, ...] = ()  # of a calendar: the seconds after Monday 00:00 at which a week has its steps

    @classmethod
    def of(cls, times: pd.Series) -> Self:
        """The clock that fits these times, yet without its step."""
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

    def readings(self, times: pd.Series) -> np.ndarray:
        """NaN for what this clock cannot read."""
        if self.unit == "quarter":
            year, quarter = times.astype("str").str.extract(_QUARTER).to_numpy(float, na_value=np.nan).T
            return 4 * year + quarter - 1
        if (times.dtype.kind == "M") == (self.unit == "number") or times.dtype.kind not in "Miuf":
            return np.full(len(times), np.nan)
        if self.unit == "number":
            return times.to_numpy(float, na_value=np.nan)
        local = (times.dt.tz_convert(self.zone if self.wall else "UTC") if times.dt.tz else times).dt.tz_localize(None)
        if self.unit == "second":
            return ((local - _EPOCH) / _SECOND).to_numpy(float)
        return (12 * (local.dt.year - 1970) + local.dt.month - 1).to_numpy(float)

    def times(self, readings: np.ndarray) -> Any:
        if self.unit == "quarter":
            return pd.Index([f"{int(reading) // 4}Q{int(reading) % 4 + 1}" for reading in readings])
        if self.unit == "number":
            whole = (readings == readings.round()).all() and self.step == round(self.step)
            return pd.Index(readings.astype(np.int64) if whole else readings.round(9 - int(np.log10(self.step))))
        if self.unit == "second":
            dates = pd.DatetimeIndex((1e6 * readings).round().astype("datetime64[us]"))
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

    def step_in_words(self) -> str:
        if self.unit == "second":
            return f"{self.step / 86400:g} days" if self.step >= 86400 else f"{self.step:g} seconds"
        return f"{self.step:g}" + ("" if self.unit == "number" else f" {self.unit.removesuffix(' end')}(s)")


def times_in(table: Table, name: str) -> pd.Series:
    times = table.frame[name]
    if isinstance(times.dtype, pd.PeriodDtype):
        return times.astype("str") if times.dt.freq.name.startswith("Q") else times.dt.to_timestamp()
    if times.isna().any():
        raise InputError(
            f"{table.where(times.isna().idxmax(), name)}: the time is missing; fill it in, or remove the row."
        )
    if times.dtype.kind == "O" and (dates := pd.to_datetime(times, errors="coerce", format="ISO8601")).notna().all():
        return dates
    return times
