"""Small tables that ship inside scikit-learn, and a simulated one, so that every model runs without a download."""

from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd
import scipy.signal

from lvm_lightning._options import Fraction, Seed, checked
from lvm_lightning.data.columns.choice import choose_columns
from lvm_lightning.data.columns.encoding import rows_of
from lvm_lightning.data.columns.targets import with_targets
from lvm_lightning.data.files.table import Table
from lvm_lightning.data.images import ByLabel, conditioned_on_labels
from lvm_lightning.data.schema import Needs, Timing
from lvm_lightning.data.series.timeline import lay_out
from lvm_lightning.data.splits.division import Holdout
from lvm_lightning.data.splits.parts import Part, Splits
from lvm_lightning.data.splits.prepare import split_rows
from lvm_lightning.errors import InputError


@checked
def seasons(needs: Needs, *, val_fraction: Fraction | None = None, test_fraction: Fraction | None = 0.2) -> Splits:
    """Simulate twenty years of four noisy sensors that follow a yearly cycle and a slow drift, with gaps."""
    generator, months = np.random.default_rng(0), np.arange(240)
    drift = scipy.signal.lfilter([1], [1, -0.95], generator.normal(0, 0.3, len(months)))
    causes = np.column_stack([np.sin(np.pi * months / 6), np.cos(np.pi * months / 6), drift])
    values = causes @ [[8, 5, -10, 0], [0, 4, 3, -2], [1, -2, 6, 3]] + generator.normal(0, [1, 1, 3, 0.8], (240, 4))
    frame = pd.DataFrame(values + np.array([12, 30, 70, 20]), months + 1, ["north", "south", "east", "west"])
    frame = frame.mask(generator.random(frame.shape) < 0.05)
    table = Table(frame.assign(month=pd.date_range("2001-01-01", periods=240, freq="MS")), "seasons")
    rows = rows_of(table, schema := choose_columns(table, list(frame), {}, (), needs))
    if needs.target:
        raise InputError("data=seasons has no target; choose other data.")
    whole, line = Part(rows, keys=table.frame[["month"]]), lay_out(table, Timing("month", any_times=needs.any_times))
    holdout = Holdout(val_fraction, test_fraction)
    return split_rows("seasons", replace(schema, keys=("month",)), whole, needs, holdout, line)


@checked
def bundled(
    needs: Needs,
    *,
    name: Literal["iris", "wine", "diabetes"],
    val_fraction: Fraction | None = None,
    test_fraction: Fraction | None = 0.2,
    split_seed: Seed = 0,
    condition: ByLabel = None,
) -> Splits:
    from sklearn import datasets

    data = getattr(datasets, f"load_{name}")(as_frame=True)
    labels = data.target_names[data.target] if "target_names" in data else data.target.to_numpy()
    frame = data.data.set_axis(range(1, len(labels) + 1))
    table = Table(frame, name)
    rows = rows_of(table, schema := choose_columns(table, list(frame), {}, (), needs))
    if needs.target:
        if (needs.target == "categorical") != ("target_names" in data):
            raise InputError(
                f"The target of data={name} is not of the kind that this model predicts; choose other data."
            )
        target = "class" if "target_names" in data else "progression"
        schema, rows = with_targets(schema, rows, Table(pd.DataFrame({target: labels}), name), needs)
    whole = Part(rows, None if needs.target else labels, pd.DataFrame(index=frame.index))
    splits = split_rows(name, schema, whole, needs, Holdout(val_fraction, test_fraction, split_seed))
    return conditioned_on_labels(splits, condition, needs)
