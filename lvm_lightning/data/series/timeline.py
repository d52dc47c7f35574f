"""A long table's rows laid out as series in time."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lvm_lightning.data.columns.encoding import encode
from lvm_lightning.data.files.table import Table
from lvm_lightning.data.parsing.dates import in_own_zone
from lvm_lightning.data.schema import Column, Timing
from lvm_lightning.data.series.clock import Clock
from lvm_lightning.data.series.sequences import Sequences
from lvm_lightning.data.text import spell_time, tidy
from lvm_lightning.errors import InputError

_MOST_ABSENT_STEPS = 1_000_000  # or ten for each row
_SPARSEST = 10  # steps for each row, beyond which a model that can takes the times as uneven
_LONGEST_GAP = 5000  # steps, before a lone row


@dataclass
class Timeline:
    timing: Timing  # its `groups` and `ends` are of these series
    series: np.ndarray  # of each row
    step: np.ndarray  # of each row, within its series
    lengths: np.ndarray
    inputs: Tensor | None = None  # of each row
    times: np.ndarray | None = None  # of each row, in steps of the clock, where the series' own steps are uneven

    def cut(self, lengths: np.ndarray) -> "Timeline":
        """Return the same series, ending earlier."""
        dropped = self.lengths - lengths
        if self.times is not None:
            in_order, stops = self.times[np.lexsort((self.step, self.series))], np.cumsum(self.lengths) - 1
            dropped = in_order[stops] - in_order[stops - dropped]
        ends = np.array(self.timing.ends) - dropped * self.timing.clock.step
        return replace(self, timing=replace(self.timing, ends=tuple(ends.tolist())), lengths=lengths)

    def steps_after_end(self) -> np.ndarray:
        """Return each row's step, counted from the last of its series, which is 0."""
        return self.step - self.lengths[self.series] + 1

    def sequences(self, rows: Tensor, asked: np.ndarray | slice = slice(None)) -> Sequences:
        first = np.cumsum(self.lengths) - self.lengths
        positions, inside = first[self.series] + self.step, self.step < self.lengths[self.series]
        starts = torch.zeros(self.lengths.sum(), dtype=torch.bool)
        starts[first] = True

        def by_step(values: Tensor) -> Tensor:
            values = values if values.ndim > 2 else values.double()  # pictures stay as small as they are
            if len(starts) == len(values) and inside.all() and (np.diff(positions) == 1).all():
                return values
            steps = values.new_full((len(starts), *values.shape[1:]), np.nan)
            steps[positions[inside]] = values[inside]
            return steps

        inputs = None if self.inputs is None else by_step(self.inputs)
        times = None if self.times is None else by_step(torch.tensor(self.times))
        return Sequences(by_step(rows), starts, torch.from_numpy(positions[asked]), inputs, times)


def future(timing: Timing, steps: int) -> pd.DataFrame:
    """Return the group and the time of the steps after each series' end."""
    count = len(timing.ends)
    return keys_of(timing, np.repeat(np.arange(count), steps), np.tile(np.arange(1, steps + 1), count))


def keys_of(timing: Timing, series: np.ndarray, offsets: np.ndarray) -> pd.DataFrame:
    """Return the group and the time of steps that are counted from their series' end."""
    times = timing.clock.times(np.array(timing.ends)[series] + offsets * timing.clock.step)
    groups = {timing.group: np.array(timing.groups, dtype=object)[series]} if timing.group else {}
    return pd.DataFrame(groups | {timing.time or "step": times})


def lay_out(table: Table, timing: Timing, step: float | None = None, continues: bool = False) -> Timeline:
    """Place rows in time. A `timing` without ends gets its clock here; with `continues`, rows follow its ends."""
    series, groups = _groups(table, timing.group)
    ends = dict(zip(timing.groups, timing.ends, strict=True))
    if continues and (unknown := [group for group in groups if group not in ends]):
        raise InputError(f"{table.source} has the group {unknown[0]!r}, and the model has no earlier steps of it.")
    clock, before = timing.clock, np.array([ends[group] if continues else 0.0 for group in groups])
    if timing.time is None:
        readings = before[series] + 1 + pd.Series(series).groupby(series).cumcount().to_numpy()
    else:
        name = table.find(timing.time, "the time")
        times = _times_in(table, name)
        if not timing.ends:
            clock = Clock.of(times) if step else Clock.of(times).on_calendar(times)
        readings = clock.readings(times)
        for row in np.flatnonzero(~np.isfinite(readings))[:1]:
            kind = "a time like those in training" if timing.ends else "a number, a date or a quarter such as 2024Q1"
            remedy = "; correct it"
            if clock.slots and times.dtype.kind in ("iuf" if clock.unit == "number" else "M"):
                remedy = ", which skip that day or hour in every week; remove the row, or fit again with a time_step"
            raise InputError(f"{table.where(times.index[row], name)}: {str(times.iloc[row])!r} is not {kind}{remedy}.")
        known = bool(timing.ends or clock.slots)
        clock, is_even = _stepped(table, name, series, readings, clock, step, known, timing.any_times)
        if not is_even:
            return _uneven(replace(timing, clock=clock, groups=groups), series, readings)
    own = pd.Series(readings).groupby(series)
    exact = (readings - (before + clock.step if continues else own.min().to_numpy())[series]) / clock.step
    steps = exact.round().astype(np.int64)
    for row in np.flatnonzero((steps < 0) | (np.abs(exact - steps) > 0.02))[:1] if continues else ():
        where = table.where(table.frame.index[row], timing.time or "")
        raise InputError(f"{where} is not a whole number of steps after the last time that the model has seen.")
    lengths = pd.Series(steps).groupby(series).max().to_numpy() + 1
    _require_no_stray_time(table, timing.time or "", series, steps, clock)
    laid_out = replace(timing, clock=clock, groups=groups, ends=tuple(own.max().tolist()))
    return Timeline(laid_out, series, steps, lengths, _inputs(table, timing.inputs))


def _uneven(timing: Timing, series: np.ndarray, readings: np.ndarray) -> Timeline:
    """Each row is a step, at a time of its own."""
    own = pd.Series(readings).groupby(series)
    steps, times = own.rank().to_numpy(np.int64) - 1, (readings - own.min().to_numpy()[series]) / timing.clock.step
    return Timeline(replace(timing, ends=tuple(own.max().tolist())), series, steps, own.size().to_numpy(), None, times)


def groups_in(table: Table, timing: Timing) -> np.ndarray:
    """Return the position of each row's group among those of `timing`, or -1. A lone series needs no such column."""
    if timing.group is None or (len(timing.groups) == 1 and table.named_like(timing.group) is None):
        return np.zeros(len(table.frame), np.int64)
    series, groups = _groups(table, timing.group)
    return pd.Index(timing.groups).get_indexer(pd.Index(groups))[series]


def steps_after_end(table: Table, timing: Timing, series: np.ndarray) -> np.ndarray:
    """Count the steps from the end of each row's series to its time. A time that is at no step gives NaN."""
    times = _times_in(table, table.find(timing.time or "", "the time"))
    exact = (timing.clock.readings(times) - np.array(timing.ends)[series]) / timing.clock.step
    return np.where((np.abs(exact - exact.round()) <= 0.02) & (series >= 0), exact.round(), np.nan)


def _require_no_stray_time(table: Table, name: str, series: np.ndarray, steps: np.ndarray, clock: Clock) -> None:
    """A mistyped year makes one enormous gap, with a row or two on its far side."""
    order = np.lexsort((steps, series))
    gaps = np.where(np.diff(series[order], prepend=-1) == 0, np.diff(steps[order], prepend=0) - 1, steps[order])
    at, absent = int(gaps.argmax()), int(gaps.sum())
    own = np.flatnonzero(series[order] == series[order[at]])
    before, after = at - own[0], own[-1] + 1 - at
    is_long = gaps[at] > max(_LONGEST_GAP, 0.75 * steps[order[own[-1]]])
    is_stray = is_long and min(before, after) <= max(2, len(own) // 100)
    if is_stray or absent > max(_MOST_ABSENT_STEPS, 10 * len(steps)):
        row, name = order[at - 1 if 0 < before < after else at], table.find(name, "the time")
        time = spell_time(table.frame[name].iloc[row])
        raise InputError(
            f"{table.where(table.frame.index[row], name)}: {time} lies {gaps[at] + 1:,} steps of "
            f"{clock.step_in_words()} from the nearest other time, which leaves {absent:,} absent steps among "
            f"{len(steps):,} rows; look for a mistyped time, or remove the row."
        )


def _inputs(table: Table, columns: tuple[Column, ...]) -> Tensor | None:
    if not columns:
        return None
    names = [table.find(column.name, "the model, as an input,") for column in columns]
    inputs = encode(table, columns, names, takes_gaps=False).double()
    for row, j in inputs.isnan().nonzero()[:1].tolist():
        raise InputError(
            f"{table.where(table.frame.index[row], names[j])} is missing (NaN), and a series needs every input in "
            "every row. Fill the gap, or leave out the column."
        )
    return inputs


def _groups(table: Table, group: str | None) -> tuple[np.ndarray, tuple[str, ...]]:
    if group is None:
        return np.zeros(len(table.frame), np.int64), ("",)
    cells = table.frame[name := table.find(group, "the group")]
    labels = cells.map(lambda cell: f"{cell:.15g}" if isinstance(cell, float) else tidy(str(cell)), na_action="ignore")
    if (absent := labels.isna() | (labels == "")).any():
        raise InputError(f"{table.where(absent.idxmax(), name)}: the group is missing; fill it in, or remove the row.")
    series, names = pd.factorize(labels.astype("str"), sort=True)
    return series, tuple(names)


def _stepped(
    table: Table,
    name: str,
    series: np.ndarray,
    readings: np.ndarray,
    clock: Clock,
    step: float | None,
    known: bool,
    any_times: bool,
) -> tuple[Clock, bool]:
    """Return the clock with its step, and whether the rows lie on its steps, as they must without `any_times`."""
    order = np.lexsort((readings, series))
    within = np.flatnonzero(np.diff(series[order]) == 0)
    gaps, index, option = np.diff(readings[order])[within], table.frame.index, "data." if table.from_file else ""

    def refuse(wrong: np.ndarray, problem: str) -> None:
        for j in within[wrong][:1]:
            time = spell_time(table.frame[name].iloc[order[j + 1]])
            raise InputError(f"{table.where(index[order[j + 1]], name)}: {time} {problem.format(index[order[j]])}")

    refuse(
        gaps == 0, f"repeats the time of row {{}}. Remove one of them, or name what tells them apart in {option}group."
    )
    if step is not None:
        clock = replace(clock, step=step * (86400 if clock.unit == "second" else 1))
    elif not known and len(gaps):
        # The shortest gap that is common: a mistyped time must not turn weeks into days.
        shortest = np.quantile(gaps, 0.1 if len(gaps) < 40 else 0.05, method="higher")
        single = gaps[np.abs(gaps / shortest - 1) < 0.02]
        usual = float(f"{single.mean():.10g}")
        part = 1 / max(1, round(1 / usual))  # months as twelfths of a year, which no decimals can hold
        clock = replace(clock, step=part if abs(usual / part - 1) * len(single) < 0.02 else usual)
    counts = gaps / clock.step
    is_off = (np.abs(counts - counts.round()) > 0.02) | (counts < 0.5)
    if any_times and (is_off.any() or counts.sum() > _SPARSEST * len(counts)):
        return clock if known or step else replace(clock, step=_usual(gaps, clock)), False
    refuse(
        is_off,
        f"is not a whole number of steps of {clock.step_in_words()} after row {{}}. Correct it, or set "
        f"{option}time_step, or leave {option}time out to take the rows as equal steps. sequence_vae with dynamics=gp "
        "takes uneven times.",
    )
    return clock, True


def _usual(gaps: np.ndarray, clock: Clock) -> float:
    """Return the median of uneven gaps, as a round number, and in whole days or months where all gaps are."""
    unit = next((unit for unit in (86400, 3600, 60) if clock.unit == "second" and np.median(gaps) >= unit), 1)
    middle = np.quantile(gaps, 0.5, method="lower") / unit
    return unit * float(middle if middle % 1 == 0 else f"{middle:.2g}")


def _times_in(table: Table, name: str) -> pd.Series:
    times = table.frame[name]
    if isinstance(times.dtype, pd.PeriodDtype):
        return times.astype("str") if times.dt.freq.name.startswith("Q") else times.dt.to_timestamp()
    if times.isna().any():
        raise InputError(
            f"{table.where(times.isna().idxmax(), name)}: the time is missing; fill it in, or remove the row."
        )
    if times.dtype.kind == "O":
        dates = pd.to_datetime(times, errors="coerce", format="ISO8601", utc=True)
        return in_own_zone(dates.dt.tz_localize(None), times.astype("str")) if dates.notna().all() else times
    return times
