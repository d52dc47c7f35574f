"""Rows are assigned to the parts at random, and the steps of a series by their time."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from torch import Tensor

from lvm_lightning.data.schema import Needs, Timing
from lvm_lightning.data.series.timeline import Timeline
from lvm_lightning.data.splits.parts import Part
from lvm_lightning.errors import InputError

_RUN = 2**20  # rows


class Holdout(NamedTuple):
    """The shares of the rows that are held out, and the seed that picks them. None leaves a share to the model."""

    val_fraction: float | None = None
    test_fraction: float | None = None
    seed: int = 0

    def takes_rows(self, needs: Needs) -> bool:
        return bool(self.test_fraction or (needs.val_fraction if self.val_fraction is None else self.val_fraction))


class Division:
    """Which part each of n rows belongs to. Test rows are drawn first, so that they are the same whatever is held
    out for validation. Rows with the same number in `units` go to the same part. Validation does not take all rows
    of a level of the `conditions`."""

    def __init__(
        self, n: int, needs: Needs, holdout: Holdout, units: np.ndarray | None = None, conditions: Tensor | None = None
    ) -> None:
        val_fraction, test_fraction, seed = holdout
        fraction = needs.val_fraction if val_fraction is None else val_fraction
        n_test, n_val = (max(1, round(n * share)) if share else 0 for share in (test_fraction, fraction))
        self.notes, self._by_unit = [], None
        if val_fraction is None and n_val:
            n_val = min(n_val, 5000) if n - n_test > n_val else 0
        if units is not None and (n_val or n_test):
            self._by_unit = _codes_by_unit(units, n_val, n_test, seed, may_lack_val=val_fraction is None)
            _, n_val, n_test = np.bincount(self._by_unit, minlength=3).tolist()
            self.notes.append(f"The rows form {units.max() + 1:,} units, by id, group or copies, and no unit is split.")
        if conditions is not None and n_val and needs.infers:
            codes = self._by_unit
            if codes is None:
                codes = np.concatenate([_codes(first, n, n_val, n_test, seed) for first in range(0, n, _RUN)])
            self._by_unit = _with_all_levels(codes, np.arange(n) if units is None else units, conditions.numpy())
            n_val = int((self._by_unit == 1).sum())
        if val_fraction is None and n_val:
            self.notes.append(f"{n_val:,} rows are held out to decide when to stop; val_fraction=0 fits them too.")
        if n - n_test - n_val < 1:
            raise InputError(f"None of the {n:,} rows is left to train on; lower val_fraction or test_fraction.")
        self.n, self.seed, self.sizes = n, seed, {"train": n - n_test - n_val, "val": n_val, "test": n_test}

    def holds(self, part: str, start: int, stop: int) -> np.ndarray:
        """Say whether each of these rows is in the part."""
        if self.sizes["train"] == self.n:
            return np.full(stop - start, part == "train")
        if self._by_unit is not None:
            return self._by_unit[start:stop] == list(self.sizes).index(part)
        runs = range(start - start % _RUN, stop, _RUN)
        held_out = self.n, self.sizes["val"], self.sizes["test"], self.seed
        codes = [_codes(first, *held_out)[max(0, start - first) : stop - first] for first in runs]
        return np.concatenate(codes) == list(self.sizes).index(part)

    def parts_of(self, whole: Part) -> dict[str, Part]:
        """Divide rows that are in memory. Each part keeps their order."""
        names = [name for name, size in self.sizes.items() if size]
        return {name: whole.take(np.flatnonzero(self.holds(name, 0, self.n))) for name in names}


@lru_cache(maxsize=64)
def _codes(first: int, n: int, n_val: int, n_test: int, seed: int) -> np.ndarray:
    """Each run of rows gives its share, so that a stream is divided without a permutation of all its rows."""
    last = min(n, first + _RUN)
    val, test = (count * last // n - count * first // n for count in (n_val, n_test))
    order = np.random.default_rng([seed, first] if first else seed).permutation(last - first)
    codes = np.zeros(last - first, dtype=np.int8)
    codes[order[:test]], codes[order[test : test + val]] = 2, 1
    return codes


def _codes_by_unit(units: np.ndarray, n_val: int, n_test: int, seed: int, may_lack_val: bool) -> np.ndarray:
    """Give each held-out part whole units, in a random order, until it has about its number of rows."""
    sizes = np.bincount(units)
    left, codes = np.random.default_rng(seed).permutation(len(sizes)), np.zeros(len(sizes), np.int8)
    for code, wanted in ((2, n_test), (1, n_val)):
        if not wanted or (code == 1 and may_lack_val and len(left) < 2):
            continue
        if len(left) < 2:
            raise InputError(
                f"The rows form only {len(sizes)} unit(s), by data.id, data.group or copies, and each part needs a "
                "whole one; name a column with more values, or hold no rows out."
            )
        left = left[np.argsort(np.where(sizes[left] > 1.5 * wanted, sizes[left], 0), kind="stable")]  # large ones last
        # The test rows leave a unit for each of the other parts.
        count = np.clip((sizes[left].cumsum() - sizes[left] / 2 < wanted).sum(), 1, max(1, len(left) - code))
        codes[left[:count]], left = code, left[count:]
    return codes[units]


def _with_all_levels(codes: np.ndarray, units: np.ndarray, conditions: np.ndarray) -> np.ndarray:
    """For each level that only validation has, move one of its units to training, if any validation row is left."""
    for cells in conditions.T:
        levels = np.unique(cells)
        if not np.array_equal(levels, np.arange(len(levels))):  # a category's cells are its levels' positions
            continue
        moved = codes.copy()
        for level in np.setdiff1d(cells[codes == 1], cells[codes == 0]):
            if not (moved[cells == level] == 0).any():
                moved[units == units[(cells == level) & (moved == 1)][0]] = 0
        codes = moved if (moved == 1).any() else codes
    return codes


def series_stops(line: Timeline, holdout: Holdout) -> dict[str, np.ndarray]:
    """Return the step of each series at which each part ends."""
    held = [np.round(line.lengths * (share or 0)).astype(np.int64) for share in holdout[:2]]
    stops = {"train": line.lengths - held[0] - held[1], "val": line.lengths - held[1], "test": line.lengths}
    return {name: stop.clip(1) for name, stop in stops.items()}


def split_series(line: Timeline, whole: Part, holdout: Holdout) -> tuple[Timing, dict[str, Part], list[str]]:
    """Held-out parts are the end of each series, and come with the steps before them."""
    (val_fraction, test_fraction, _), notes = holdout, []
    if absent := int(line.lengths.sum()) - len(whole):
        notes.append(f"Absent times count as missing steps: {absent:,}.")
    is_empty = whole.rows.isnan().flatten(1).all(1).numpy()
    if is_empty.any():
        notes.append(f"Rows without any value count as missing steps: {is_empty.sum():,}.")
    if line.timing.time or line.timing.group:
        kind = "a step" if line.times is None else "uneven times, and a usual step"
        notes.append(f"{len(line.lengths):,} series, with {kind} of {line.timing.clock.step_in_words()}.")
    stops = series_stops(line, holdout)
    parts, start = {}, np.zeros_like(line.lengths)
    for name, stop in stops.items():
        inside = (line.step >= start[line.series]) & (line.step < stop[line.series])
        rows = np.flatnonzero(inside & ~is_empty)
        if len(rows):
            parts[name] = replace(whole.take(rows), sequences=line.cut(stop).sequences(whole.rows, rows))
        elif name == "train" or (stop > start).any() or {"val": val_fraction, "test": test_fraction}[name]:
            raise InputError(f"The {name} part of the series has no value; change val_fraction or test_fraction.")
        start = stop
    return line.cut(stops["train"]).timing, parts, notes
