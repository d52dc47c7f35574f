"""Text to dates."""

import datetime
import warnings
import zoneinfo
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

MONTH_WITH_POINT = r"(0[1-9]|1[0-2])\.(19|20)\d\d"
_LOOKS_LIKE_DATE = (
    r"(?i)\d{4}[-/M]\d\d?\b.*|\d{4}-\d\d.*|\d{1,4}[-/.]\d\d?[-/.]\d.*|.*\b[a-z]{3,9}\b.*\b\d{4}\b.*|\d\d?[-/.]\d{4}"
    r"|(\d\d?[-/ ])?[a-z]{3,9}[-/ ]\d\d( \d\d?:.*)?"
)
_OFFSET = r"(?i)\d:\d\d(?:[.,]\d+)? ?(z|utc|[-+]\d\d(?::?\d\d)?)$"
# pandas guesses no format with a two-digit year, and few without a day.
_SHORT_DAYS = [f"{a}{mark}{b}{mark}%y" for mark in "/.-" for a, b in (("%d", "%m"), ("%m", "%d"))]
_SHORT_DAYS += [f"%d{mark}{month}{mark}%y" for mark in "- /" for month in ("%b", "%B")]
_UNGUESSED = [day + time for day in _SHORT_DAYS for time in ("", " %H:%M", " %H:%M:%S", " %I:%M %p")]
_UNGUESSED += [f"{month}{mark}%y" for mark in "- /" for month in ("%b", "%B")]
_UNGUESSED += ["%m/%Y", "%m-%Y", "%m.%Y", "%Y/%m", "%YM%m", "%b-%Y"]


class Reading(NamedTuple):
    dates: pd.Series  # in UTC, where the text has offsets
    form: str

    @property
    def dayfirst(self) -> bool | None:
        """None for a format that says nothing about it."""
        day, month = self.form.find("%d"), self.form.find("%m")
        return None if min(day, month) < 0 or self.form.startswith("%Y") else day < month


def date_readings(text: pd.Series, dayfirst: bool | None) -> list[Reading]:
    """Return the distinct best readings of a column: none if it holds no dates, two if day and month could swap."""
    examples = text.dropna().iloc[:100]
    examples = examples[examples.str.fullmatch(_LOOKS_LIKE_DATE)]
    if examples.empty:
        return []
    # The standard form has no second reading. The examples spare a column of another form the pass over all cells.
    if _parse(examples, "ISO8601").notna().all() and (standard := _parse(text, "ISO8601")).count() == text.count():
        return [Reading(standard, "ISO8601")]
    with warnings.catch_warnings(action="ignore"):
        guesses = {guess_datetime_format(cell, dayfirst=first) for cell in examples[:10] for first in (True, False)}
    cells = examples.to_numpy(object)  # a Series would cost more than the parsing, for each of a hundred formats
    formats = [
        form
        for form in dict.fromkeys(["ISO8601", *sorted(guesses - {None}), *_UNGUESSED])
        if _is_sensible(form, dayfirst) and pd.to_datetime(cells, format=form, errors="coerce", utc=True).notna().any()
    ]
    readings = [Reading(_parse(text, form), form) for form in formats]
    most = max((reading.dates.count() for reading in readings), default=0)
    best = [reading for reading in readings if reading.dates.count() == most]
    return best[:1] + [reading for reading in best[1:] if not reading.dates.equals(best[0].dates)][:1]


def _is_sensible(form: str, dayfirst: bool | None) -> bool:
    day, month = form.find("%d"), form.find("%m")
    if day < 0 or month < 0:
        return True
    if form.startswith("%Y"):
        return month < day
    return dayfirst is None or dayfirst == (day < month)


def _parse(text: pd.Series, form: str) -> pd.Series:
    return pd.to_datetime(text, format=form, errors="coerce", utc=True).dt.tz_localize(None).dt.as_unit("us")


def plain_first_year(reading: Reading) -> int | None:
    """Return the first of the hundred years that two-digit years lie in, or None where that is open to doubt.

    They are taken as one run of years, which must end between 1969 and next year.
    """
    dates = reading.dates.dropna()
    years = np.unique(dates.dt.year % 100)
    could_be_days = "%d" not in reading.form and len(years) > 2 and years[0] > 0 and years[-1] <= 31
    if could_be_days and (100 * dates.dt.month + dates.dt.year % 100).is_monotonic_increasing:
        return None  # Jan-20, Jan-21, Jan-22 may be days in January
    gaps = np.diff(years, append=years[0] + 100)
    last = int(years[gaps.argmax()])
    last += 1900 if last >= 69 else 2000
    return last - 99 if gaps.max() >= 10 and last <= datetime.date.today().year + 1 else None


def from_first_year(dates: pd.Series, first_year: int) -> pd.Series:
    centuries = (dates.dt.year - first_year) // 100
    for count in centuries.dropna().unique():
        dates = dates.mask(centuries == count, dates - pd.DateOffset(years=100 * int(count)))
    return dates


def in_own_zone(utc: pd.Series, text: pd.Series) -> pd.Series:
    """Put times that were written with offsets in a zone that has those offsets, or else at the latest one."""
    written = text.str.extract(_OFFSET)[0] if text.dropna().iloc[:1].str.contains(":").any() else text[:0]
    if not written.count() or written.count() < utc.count():
        return utc
    times = utc.dt.tz_localize("UTC")
    by_spelling = {
        spelling: pd.Timestamp(f"2000-01-01T00:00{spelling.upper().replace('UTC', 'Z')}").utcoffset()
        for spelling in written.dropna().unique()
    }
    offsets = pd.Series(pd.to_timedelta(written.map(by_spelling)).array, times).dropna().sort_index()
    # Only the times on either side of a change can tell zones apart.
    telling = offsets[(offsets != offsets.shift()) | (offsets != offsets.shift(-1))]
    for zone in _zones() if offsets.nunique() > 1 else ():
        if all(time.astimezone(zone).utcoffset() == offset for time, offset in telling.items()):
            local = offsets.index.tz_convert(zone).tz_localize(None)
            if (local - offsets.index.tz_localize(None) == offsets.array).all():
                return times.dt.tz_convert(zone)
    return times.dt.tz_convert(datetime.timezone(offsets.iloc[-1]))


def _zones() -> list[zoneinfo.ZoneInfo]:
    """List the time zones. Those named for their offsets, such as CET, come first, as they claim no place."""
    available = zoneinfo.available_timezones() - {"localtime"}
    names = sorted(available, key=lambda name: (not name.isupper() or len(name) < 3, name))
    return list(map(zoneinfo.ZoneInfo, names))


def timestamps(cells: pd.Series, form: str | None) -> pd.Series:
    """Return times in UTC, with NaT for a cell that is none. Text is read in the `form`, or else as ISO 8601."""
    stamps = cells if cells.dtype.kind == "M" else cells.astype("str")  # a serial number has no known origin
    dates = pd.to_datetime(stamps, errors="coerce", utc=True, format="ISO8601").dt.tz_localize(None)
    if form is None or cells.dtype.kind == "M":
        return dates
    return pd.to_datetime(stamps.str.strip(), errors="coerce", utc=True, format=form).dt.tz_localize(None).fillna(dates)
