"""What `StateSpaceModel` takes as `inputs`, and which row of them belongs to each step of X."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from lvm_lightning.core.estimators.base import as_data
from lvm_lightning.data.files.table import Table
from lvm_lightning.data.schema import Timing
from lvm_lightning.data.series.regressors import is_timed, rows_at_steps
from lvm_lightning.data.series.timeline import Timeline, groups_in, steps_after_end
from lvm_lightning.errors import InputError


def with_index(table: Table, time: str | None, group: str | None) -> Table:
    """Return the table with its time and group as columns, where they are levels of its index."""
    index, levels = table.frame.index, {}
    for name in (name for name in (time, group) if name is not None and table.named_like(name) is None):
        if name in index.names:
            levels[name] = index.get_level_values(name)
        elif name == time:
            all_levels = map(index.get_level_values, range(index.nlevels))
            dates = [level for level in all_levels if isinstance(level, pd.DatetimeIndex | pd.PeriodIndex)]
            levels |= {name: dates[0]} if len(dates) == 1 else {}
    return replace(table, frame=table.frame.assign(**levels))


def timed(table: Table, time: str | None, group: str | None, time_step: float | None) -> tuple[Table, Timing]:
    """Return the table with its time and group as columns, and their names. The time may be an index of dates."""
    if time is None and isinstance(index := table.frame.index, pd.DatetimeIndex | pd.PeriodIndex):
        time = str(index.name or "date")
    keyed = with_index(table, time, group)
    timing = Timing(time and keyed.find(time, "time"), group and keyed.find(group, "group"))
    if time_step is not None and time is None:
        raise InputError("time_step applies only beside a time; name that, or leave time_step out.")
    return keyed, timing


def columns_named(table: Table, inputs: Any) -> list[str]:
    """Return the columns of X that `inputs` names, or none if it holds values."""
    names = [inputs] if isinstance(inputs, str) else inputs
    if not (isinstance(names, list | tuple | pd.Index) and len(names) and all(isinstance(n, str) for n in names)):
        return []
    if len(names) >= len(table.frame) and not all(table.named_like(name) for name in names):
        return []  # a category for each row
    return list(dict.fromkeys(table.find(name, "inputs") for name in names))


def inputs_table(inputs: Any, timing: Timing, is_fitted: bool = True) -> Table:
    """Columns without names are u0, u1, ..., or for a fitted model its inputs in their order."""
    if is_fitted and not timing.inputs:
        raise InputError("This model was fitted without inputs; leave them out.")
    if isinstance(inputs, dict):
        inputs = pd.DataFrame(inputs)
    if isinstance(inputs, pd.Series):
        inputs = inputs.to_frame()
    elif isinstance(inputs, list | tuple | np.ndarray | pd.Index) and np.asarray(inputs).dtype.kind in "OU":
        inputs = pd.DataFrame(inputs).infer_objects()
    elif np.ndim(inputs) == 1:
        inputs = np.asarray(inputs)[:, None]
    if np.isscalar(inputs) or not isinstance(table := as_data(inputs), Table):
        raise InputError("inputs must hold a row of values for each step, as a data frame or an array (steps, inputs).")
    names = list(table.frame) if table.named else [f"u{j}" for j in range(table.frame.shape[1])]
    if not table.named and len(names) == len(timing.inputs):
        names = [column.name for column in timing.inputs]
    return with_index(Table(table.frame.set_axis(names, axis=1), "inputs"), timing.time, timing.group)


def for_each_row(table: Table, line: Timeline, inputs: Table) -> Table:
    """Return the row of `inputs` for each of the table's: that of its time and group, or else that of its position."""
    if is_timed(inputs, line.timing):
        return replace(inputs, frame=inputs.frame.iloc[rows_at_steps(inputs, line)])
    if len(table.frame) != len(inputs.frame):
        raise InputError(
            f"X has {len(table.frame):,} rows and inputs has {len(inputs.frame):,}; give one row for each of X's."
        )
    _require_same_keys(line, inputs)
    index, other = table.frame.index, inputs.frame.index
    is_fresh = any(own.equals(pd.RangeIndex(len(own))) for own in (index, other))  # so it only counts the rows
    is_reordered = index.nlevels == other.nlevels and index.isin(other).all()
    if not index.equals(other) and (is_reordered or not is_fresh):
        raise InputError(
            "X and inputs have different indexes; give inputs.loc[X.index] to match by index, or "
            "inputs.to_numpy() to match by position."
        )
    return inputs


def _require_same_keys(line: Timeline, inputs: Table) -> None:
    """Inputs that have only one of the time and the group must agree with X in that one, row by row."""
    timing = line.timing
    if timing.group is not None and inputs.named_like(timing.group) is not None:
        key, lacking = timing.group, timing.time
        differs = groups_in(inputs, timing) != line.series
    elif timing.time is not None and inputs.named_like(timing.time) is not None:
        key, lacking = timing.time, timing.group
        differs = steps_after_end(inputs, timing, line.series) != line.steps_after_end()
    else:
        return
    for row in np.flatnonzero(differs)[:1]:
        other = "" if lacking is None else f", or give inputs the column {lacking!r} too"
        raise InputError(
            f"{inputs.where(inputs.frame.index[row], key)} differs from X's row in that place; put the rows of inputs "
            f"in the order of X's{other}."
        )


def beside(table: Table, inputs: Table, names: list[str]) -> Table:
    """Join these columns of `inputs`, which has a row for each of the table's. One that both have must agree."""
    added = inputs.frame[names].set_axis(table.frame.index)
    for name in names:
        if (own := table.named_like(name)) is None:
            continue
        if table.frame[own].tolist() != added.pop(name).tolist():
            raise InputError(f"X and inputs have different values of {name!r}; keep that column in one of them.")
    return replace(table, frame=pd.concat([table.frame, added], axis=1), source="X with its inputs")
