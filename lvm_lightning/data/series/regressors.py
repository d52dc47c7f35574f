"""The inputs of a series: finding their values for its steps, and for the steps of a forecast."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lvm_lightning.data.files.table import Table
from lvm_lightning.data.schema import Timing
from lvm_lightning.data.series.clock import Clock
from lvm_lightning.data.series.timeline import Timeline, future, groups_in, keys_of, lay_out, steps_after_end
from lvm_lightning.data.text import listed, spell_time
from lvm_lightning.errors import InputError


def is_timed(table: Table, timing: Timing) -> bool:
    """Say whether a table has the columns that place its rows: the time, and the group where there are several."""
    keys = [timing.time, timing.group] if len(timing.groups) > 1 else [timing.time]
    return all(key is not None and table.named_like(key) is not None for key in keys)


def rows_at_steps(table: Table, line: Timeline) -> np.ndarray:
    """Return the position in a timed table of each row of `line`. The table may have other times too."""
    timing, series = line.timing, groups_in(table, line.timing)
    offered = pd.DataFrame({"series": series, "step": steps_after_end(table, timing, series)}).reset_index(names="row")
    wanted = pd.DataFrame({"series": line.series, "step": line.steps_after_end().astype(float)})
    found = wanted.merge(offered, how="left")
    for row in found["row"][found.duplicated(["series", "step"])][:1]:
        where = table.where(table.frame.index[int(row)], table.find(timing.time or "", "the time"))
        raise InputError(f"{where} is at the same step as an earlier row; keep one row for each step.")
    for absent in np.flatnonzero(found["row"].isna())[:1]:
        keys = keys_of(timing, line.series[[absent]], line.steps_after_end()[[absent]]).iloc[0]
        raise InputError(
            f"{table.source} has no row for {', '.join(map(spell_time, keys))}, which X has; add it, with its "
            f"{timing.time!r} written as in X, or leave that row out of X."
        )
    return found["row"].to_numpy(np.int64)


def rows_ahead(table: Table, timing: Timing) -> Table:
    """Return a timed table without its rows up to the series' ends, and without those of other series."""
    series = groups_in(table, timing)
    return replace(table, frame=table.frame[(series >= 0) & ~(steps_after_end(table, timing, series) <= 0)])


def future_inputs(table: Table | None, timing: Timing, steps: int) -> Tensor | None:
    """Return (series, steps, inputs) after `timing`'s ends. Rows are matched by their times, or else by order."""
    if not timing.inputs:
        if table is not None:
            raise InputError("This model was fitted without inputs; leave them out.")
        return None
    if table is None:
        names = listed([repr(column.name) for column in timing.inputs])
        raise InputError(
            f"This model has the inputs {names}, so a forecast needs their future values: give them as inputs=, or to "
            "predict.py as rows of the input file that have no target."
        )
    if table.frame.empty:
        keys = ", ".join(map(spell_time, future(timing, 1).iloc[0]))
        raise InputError(f"{table.source} has no inputs for {keys}; add a row for each step of the forecast.")
    timed = timing.time is not None and table.named_like(timing.time) is not None
    if len(timing.groups) == 1 and (timing.group is None or table.named_like(timing.group) is None):
        timing = replace(timing, group=None, groups=("",))
    line = lay_out(table, timing if timed else replace(timing, time=None, clock=Clock()), continues=True)
    if not timed and (line.lengths != steps).any():
        raise InputError(f"{table.source} has {line.lengths.max():,} future rows a series, and steps is {steps:,}.")
    assert line.inputs is not None
    series, wanted = np.array([timing.groups.index(g) for g in line.timing.groups])[line.series], line.step < steps
    if steps > 2 * len(line.step):  # before they are all allocated; a nearer miss is named by its time
        raise InputError(f"{table.source} has {len(line.step):,} future rows, and steps is {steps:,}; forecast fewer.")
    values = torch.full((len(timing.groups), steps, len(timing.inputs)), torch.nan, dtype=torch.float64)
    values[series[wanted], line.step[wanted]] = line.inputs[torch.from_numpy(wanted)]
    for absent in values.flatten(0, 1).isnan().any(1).nonzero()[:1, 0].tolist():
        keys = ", ".join(map(spell_time, future(timing, steps).iloc[absent]))
        raise InputError(f"{table.source} has no inputs for {keys}; add that row, or forecast fewer steps.")
    return values


def is_ahead(line: Timeline, rows: Tensor) -> np.ndarray:
    """Say whether each row comes after the last value of its series."""
    observed = pd.Series(np.where(rows.isnan().all(1), -1, line.step))
    return line.step > observed.groupby(line.series).transform("max").to_numpy()
