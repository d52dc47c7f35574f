"""Series that come as an array (series, steps, ...), with a vector or a picture at each step and NaN for missing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lvm_lightning._options import Fraction, checked
from lvm_lightning.data.files.header import column_names
from lvm_lightning.data.files.table import Table
from lvm_lightning.data.schema import Needs, Schema, Timing
from lvm_lightning.data.series.timeline import Timeline
from lvm_lightning.data.splits.division import Holdout, split_series
from lvm_lightning.data.splits.parts import Part, Splits
from lvm_lightning.data.splits.prepare import WildCells, with_stopping_share, with_wild_cells
from lvm_lightning.data.tables import table_in_memory
from lvm_lightning.errors import InputError

GROUP, TIME = "series", "step"


def holds_series(data: Any) -> bool:
    """Say whether it is such an array, or a list with an array (steps, ...) for each series."""
    if isinstance(data, list | tuple):
        return len(data) > 0 and all(isinstance(each, np.ndarray | Tensor) and each.ndim > 1 for each in data)
    return isinstance(data, np.ndarray | Tensor) and data.ndim > 2


@dataclass
class SeriesArray:
    source: str
    steps: np.ndarray  # of all series, end to end, as floats
    lengths: list[int]
    is_list: bool = False

    @classmethod
    def of(cls, data: Any, source: str = "X") -> Self:
        is_list = isinstance(data, list | tuple)
        each = [_as_floats(own, source) for own in data] if is_list else _as_floats(data, source)
        shapes = sorted({own.shape[1:] for own in each})
        if len(shapes) != 1 or len(shapes[0]) > 3 or not all(own.size for own in each):
            raise InputError(
                f"{source} must hold series whose steps are all vectors, or all pictures, of one shape, and it has "
                f"{len(each):,} series with steps of the shapes {shapes[:3]}."
            )
        if len(shape := shapes[0]) == 3 and shape[0] > 4 >= shape[2]:
            raise InputError(f"The pictures of {source} have shape {shape}; put their channels first.")
        steps = np.concatenate(each)
        if np.isinf(steps).any():
            raise InputError(f"{source} has an infinite value; correct it, or make it NaN to treat it as missing.")
        return cls(source, steps, list(map(len, each)), is_list)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            array = np.load(path)
        except (OSError, ValueError, EOFError) as error:
            raise InputError(f"Cannot read {path} as a .npy array of numbers: {error}") from None
        if not holds_series(array):
            raise InputError(f"{path} must hold one array (series, steps, ...); for a table, use data=table.")
        return cls.of(array, str(path))

    @property
    def has_pictures(self) -> bool:
        return self.steps.ndim > 2

    def timeline(self, timing: Timing) -> Timeline:
        lengths = np.array(self.lengths)
        series = np.repeat(np.arange(len(lengths)), lengths)
        groups, ends = tuple(map(str, range(len(lengths)))), tuple((lengths - 1.0).tolist())
        timing = Timing(TIME, GROUP, groups=groups, ends=ends, any_times=timing.any_times)
        return Timeline(timing, series, np.arange(len(series)) - (lengths.cumsum() - lengths)[series], lengths)

    def keys(self) -> pd.DataFrame:
        line = self.timeline(Timing())
        return pd.DataFrame({GROUP: line.series, TIME: line.step})

    def table(self) -> Table:
        """Return vectors as the rows of a table, whose columns have no names."""
        names = column_names(self.source, None, self.steps.shape[1])
        return Table(pd.DataFrame(self.steps, columns=names), self.source, named=False)

    def pictures(self, schema: Schema | None = None) -> Tensor:
        pictures = torch.from_numpy(self.steps[:, None] if self.steps.ndim == 3 else self.steps).float()
        if schema is not None and pictures.shape[1:] != schema.shape:
            raise InputError(
                f"The steps of {self.source} have shape {self.steps.shape[1:]}, and the model takes {schema.shape}."
            )
        return pictures

    def like(self, by_step: Any, shape: Sequence[int] | None = None) -> Any:
        """Return a value for each step in the form in which the series came. `shape` is that of one value."""
        values = np.asarray(by_step)
        values = values if shape is None else values.reshape(-1, *shape)
        if self.is_list:
            return np.split(values, np.cumsum(self.lengths)[:-1])
        return values.reshape(len(self.lengths), -1, *values.shape[1:])

    def splits(self, needs: Needs, holdout: Holdout, column_types: Mapping[str, Any] | Any = None) -> Splits:
        if not needs.time or (self.has_pictures and not needs.window):
            models = "sequence_vae" if self.has_pictures else "sequence_vae or kalman"
            raise InputError(f"{self.source} holds series that this model cannot take; use model={models}.")
        line = self.timeline(Timing(any_times=needs.any_times))
        if not self.has_pictures:
            splits = table_in_memory(self.table(), needs, column_types or {}, holdout, line=line)
            return replace(splits, schema=replace(splits.schema, reading={"array": True}))
        if column_types:
            raise InputError("column_types applies only to vectors, and the steps are pictures; leave it out.")
        timing, parts, notes = split_series(line, Part(self.pictures()), holdout)
        schema = replace(Schema.of_images(parts["train"].rows), timing=timing, keys=(GROUP, TIME), inferred=True)
        schema = replace(schema, reading={"array": True, "grey": self.steps.ndim == 3})  # without an axis of channels
        return with_stopping_share(Splits(self.source, schema, parts, notes), needs, holdout)


def _as_floats(data: Any, source: str) -> np.ndarray:
    """Any step may be missing, so 8-bit pictures too become floats, and keep their own range."""
    array = np.ma.asarray(data.detach().cpu() if isinstance(data, Tensor) else data)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{source} holds values of the type {array.dtype}; give numbers, or a long table.")
    return np.ma.filled(array.astype(np.result_type(array.dtype, np.float32)), np.nan)


@checked
def series(
    needs: Needs,
    *,
    path: str,
    val_fraction: Fraction | None = None,
    test_fraction: Fraction | None = None,
    wild_cells: WildCells | None = None,
) -> Splits:
    """Load `data=series` from a .npy file."""
    array = SeriesArray.read(Path(path).expanduser())
    return array.splits(with_wild_cells(needs, wild_cells), Holdout(val_fraction, test_fraction))
