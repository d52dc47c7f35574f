"""Calendars that skip the same days or hours in every week, as offices, shops and markets do."""

import numpy as np

DAY, WEEK = 86400, 7 * 86400
_FROM_MONDAY = 3 * DAY  # 1970 began on a Thursday
DAY_NAMES = "Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"


def week_and_slot(seconds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split seconds since 1970 into whole weeks and the seconds after Monday 00:00."""
    return np.divmod(seconds + _FROM_MONDAY, WEEK)


def count_steps(seconds: np.ndarray, slots: tuple[float, ...]) -> np.ndarray:
    """Return each time's number of steps on the calendar, or NaN for a time that the calendar skips."""
    week, slot = week_and_slot(seconds)
    place = np.searchsorted(slots, slot).clip(max=len(slots) - 1)
    return np.where(np.take(slots, place) == slot, week * len(slots) + place, np.nan)


def seconds_of(steps: np.ndarray, slots: tuple[float, ...]) -> np.ndarray:
    week, place = np.divmod(steps.round().astype(np.int64), len(slots))
    return week * WEEK + np.take(slots, place) - _FROM_MONDAY


def weekly_slots(seconds: np.ndarray) -> tuple[float, ...]:
    """Return the calendar that these wall-clock times keep, or nothing where an even step describes them as well."""
    seconds = np.unique(seconds)
    if len(seconds) < 6 or (seconds % 1).any():
        return ()
    slot = week_and_slot(seconds)[1]
    (days, on_day), (hours, at_hour) = (np.unique(part, return_counts=True) for part in np.divmod(slot, DAY))
    if min(on_day.min() / on_day.max(), at_hour.min() / at_hour.max()) < 0.2:  # a stray or mistyped time
        return ()
    if seconds[-1] - seconds[0] >= 6 * WEEK:  # enough to tell a short Saturday from a few absent rows
        slots = np.unique(slot)
    elif seconds[-1] - seconds[0] < WEEK and len(hours) > 1:  # too short to say which days are closed
        slots = (DAY * np.arange(7)[:, None] + hours).ravel()
    else:
        slots = (DAY * days[:, None] + hours).ravel()
    steps = count_steps(seconds, tuple(slots))
    on_calendar = steps[-1] - steps[0] + 1
    skipped = (seconds[-1] - seconds[0]) / np.gcd.reduce(np.diff(seconds).astype(np.int64)) + 1 - on_calendar
    # Could the skipped times all be absent by chance, as often as the calendar's own are?
    absent = (on_calendar - len(seconds) + 1) / (on_calendar + 2)
    doubt = 1e-2 if days.tolist() == [0, 1, 2, 3, 4] else 1e-3  # weekdays are the likeliest calendar
    return tuple(slots.tolist()) if absent < 0.4 and skipped > 0 and absent**skipped < doubt else ()
