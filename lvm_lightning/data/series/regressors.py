"""The inputs of a series: choosing their columns, and finding their values for the steps of a forecast."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lvm_lightning.data.files.table import Table
from lvm_lightning.data.schema import Timing
from lvm_lightning.data.series.clock import Clock
from lvm_lightning.data.series.timeline import Timeline, future, lay_out
from lvm_lightning.data.text import listed, spell_time
from lvm_lightning.errors import InputError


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
