"""What a model knows about its data. It travels in the checkpoint."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from math import exp, inf, prod
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from lvm_lightning.data.series.clock import Clock
from lvm_lightning.data.statistics import logarithms
from lvm_lightning.data.statistics.sampling import thin
from lvm_lightning.data.statistics.scaling import center_and_scale
from lvm_lightning.data.statistics.wild_cells import Fences, fences_of_rows
from lvm_lightning.data.text import listed
from lvm_lightning.errors import InputError

Kind = Literal["real", "positive", "date", "count", "binary", "categorical", "ordinal"]
Value = str | float | bool


@dataclass(frozen=True)
class Needs:
    """What a model asks of its data."""

    val_fraction: float = 0.0  # held out to stop on, where the user set no fraction
    categories: bool = False  # it has a likelihood for categories and counts
    ordinal: bool = False  # it has one for ordered answers
    declared: bool = False  # it has those for categories and counts, and takes the columns that are declared such
    classes: bool = False  # it takes categories where there is nothing else, and then any two values as classes
    keeps_constant_columns: bool | Literal["if_alike"] = False  # the last: only beside columns of like scale
    logarithms: bool = False  # it can take the logarithms of the columns that belong on them
    wild_cells: Literal["missing", "keep", "warn"] = "missing"  # a user's own code may not take gaps, and is warned
    target: Literal["real", "categorical"] | None = None  # it predicts one column from the others
    target_kind: Literal["real", "positive", "count"] = "real"  # what a numeric target's cells must be
    target_logarithm: bool = False  # it can model a real target's logarithm instead
    several_targets: bool = False
    pictures: bool = False  # its inputs may be images
    known_noise: bool = False  # it can use a standard deviation for each row's target
    time: bool = False  # its rows are the steps of series
    any_times: bool = False  # those steps may be uneven
    window: int = 0  # it is trained on pieces of series with that many steps, and its steps may be pictures
    all_rows: bool = False  # it holds them all at once, so streaming would save nothing
    conditions: bool = False  # it can model rows given other columns
    columns: tuple[str, ...] = ()  # it models only these, if it names any; they may have * and ?
    counts: bool = False  # all its cells are counts, which may come as a sparse matrix
    infers: bool = True  # False only to resume a fit whose stored schema is not `inferred`


@dataclass(frozen=True)
class Bulk:
    """A column without its wild cells, which lie beyond `low` and `high`."""

    low: float
    high: float
    center: float
    scale: float


@dataclass(frozen=True)
class Support:
    """The values that a column of numbers can hold."""

    low: float = -inf
    high: float = inf
    whole: bool = False
    levels: tuple[float, ...] = ()  # all of them, where they are few

    def nearest(self, values: np.ndarray) -> np.ndarray:
        if self.levels:
            return np.take(self.levels, nearest_level(values, self.levels))
        return np.clip(values.round() + 0.0 if self.whole else values, self.low, self.high)  # adding 0 mends a -0


COUNTS = Support(0.0, whole=True)


def nearest_level(values: np.ndarray, levels: Sequence[Any]) -> np.ndarray:
    """Return the position of the nearest of some rising numbers."""
    return np.searchsorted((np.array(levels[1:], float) + np.array(levels[:-1], float)) / 2, values)


@dataclass(frozen=True)
class Column:
    """In a tensor, a date is days since 1970, a category is its position, and a `logged` number its logarithm.

    A number with a `log_range` is itself in a tensor, and the model takes its logarithm (statistics/logarithms.py).
    Its centre and scale are those of that logarithm.
    """

    name: str
    kind: Kind = "real"
    center: float = 0.0
    scale: float = 1.0
    categories: tuple[Value, ...] = ()
    bulk: Bulk | None = None  # only where there are wild cells
    logged: bool = False
    log_range: tuple[float, float] | None = None
    support: Support | None = None  # the rows decide it, unless the user gave the column a type
    is_declared_count: bool = False  # its cells must be counts, although the model takes them as any numbers
    is_binned: bool = False  # its categories are numbers, and any other number counts as the nearest of them
    is_respelled: bool = False  # some cells spell a category in another case or spacing
    unchosen: tuple[int, ...] = ()  # the positions of levels that no row has, or of a condition no training row
    later: tuple[int, ...] = ()  # the positions of a condition's levels that were learned after the fit
    date_format: str | None = None  # of dates that came as text

    @property
    def first_levels(self) -> int:
        """The number of a condition's levels that the fit itself knew, or 1 for a number."""
        return max(1, len(self.categories) - len(self.later))

    @property
    def is_on_log_scale(self) -> bool:
        """Whether the model's parameters are those of its logarithm."""
        return self.logged or self.log_range is not None

    @property
    def robust(self) -> Bulk:
        """Its centre and scale where wild cells do not count."""
        return self.bulk or Bulk(-inf, inf, self.center, self.scale)

    def spell(self, cell: float) -> str:
        cell = exp(cell) if self.logged else cell
        return str(np.datetime64(int(cell // 1), "D")) if self.kind == "date" else f"{cell:.7g}"

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        bulk, support = stored["bulk"], stored["support"]
        return replace(cls(**stored), bulk=bulk and Bulk(**bulk), support=support and Support(**support))


@dataclass(frozen=True)
class Timing:
    """How a table's rows make series, and where each training series ends."""

    time: str | None = None
    group: str | None = None
    clock: Clock = field(default_factory=Clock)
    groups: tuple[str, ...] = ()
    ends: tuple[float, ...] = ()  # readings of the clock
    inputs: tuple[Column, ...] = ()  # regressors, which are known at every step
    any_times: bool = False  # the rows need not lie on the clock's steps


@dataclass(frozen=True)
class Schema:
    """A row is an image (channels, height, width), or one cell for each of `columns`."""

    shape: tuple[int, ...]
    columns: tuple[Column, ...] = ()
    names: tuple[str, ...] = ()  # of every column on offer, in order: modelled, constant or skipped
    named: bool = False  # False where they came with positions alone
    constants: dict[str, Value] = field(default_factory=dict)  # not modelled, and put back into results
    skipped: dict[str, str] = field(default_factory=dict)  # each with its reason
    keys: tuple[str, ...] = ()  # they identify a row, and are copied into results
    reading: dict[str, Any] = field(default_factory=dict)  # how the training file was read, for new files
    target: str | None = None  # the last of `columns`
    noise_std: str | None = None  # the one before it
    timing: Timing | None = None  # for a model of time
    pixel_range: tuple[float, float] = (0.0, 1.0)  # black and white
    conditions: tuple[Column, ...] = ()  # what the rows are modelled given; they are not among `columns`

    target_count: int = 1  # with more than one, the others come just before `target`
    picture: tuple[int, ...] = ()  # the images' shape, where the inputs are their pixels
    inferred: bool = False  # the cells decided the ids, supports and logarithms, as they do from format 6 on
    masks_wild_cells: bool = False  # they are taken for missing, in new rows too
    # A model that predicts measures these two on its training rows.
    gappy: tuple[int, ...] = ()  # the inputs that have gaps
    log_scales: tuple[tuple[float, float], ...] = ()  # the centre and scale of each target's logarithm

    @property
    def targets(self) -> tuple[Column, ...]:
        return () if self.target is None else self.columns[-self.target_count :]

    @property
    def input_columns(self) -> tuple[Column, ...]:
        return self.columns[: len(self.columns) - len(self.targets) - bool(self.noise_std)]

    @property
    def inputs(self) -> Self:
        """The schema of rows that come without their target."""
        if self.target is None:
            return self
        columns = () if self.picture else self.input_columns
        return replace(self, shape=self.picture or (len(columns),), columns=columns, target=None, noise_std=None)

    @property
    def is_image(self) -> bool:
        return not self.columns

    @property
    def can_be_drawn(self) -> bool:
        """Whether rows are pictures. Those of a user's own model may be arrays of any shape."""
        return len(self.shape) == 3

    @property
    def width(self) -> int:
        return prod(self.shape)

    @property
    def value_names(self) -> list[str]:
        return [column.name for column in self.columns] or [f"pixel {j}" for j in range(self.width)]

    @property
    def modelled_names(self) -> list[str]:
        """The names of what the model's parameters are about."""
        return [("log " if column.is_on_log_scale else "") + column.name for column in self.columns] or self.value_names

    def log_ranges(self, positions: Sequence[int] | None = None) -> Tensor:
        """Return the `ranges` that statistics/logarithms.py takes, of all columns or of some."""
        columns = self.columns if positions is None else [self.columns[j] for j in positions]
        if not any(column.log_range for column in columns):
            return torch.zeros(2, 0, dtype=torch.float64)
        return torch.tensor([column.log_range or (1, 1) for column in columns], dtype=torch.float64).T

    def modelled(self, rows: Tensor) -> Tensor:
        """Return rows as (n, width) in float64, with the logarithms that the model takes."""
        return logarithms.of(self.flatten(rows, torch.float64), self.log_ranges())

    def units(self, variance: Tensor, by_column: bool) -> Tensor:
        """Return the unit of each column: its own standard deviation, or one that all columns share."""
        if not (common := variance.mean().sqrt()) > 0:
            raise InputError("No column varies, so there is nothing to model; one row (1 sample) is too few.")
        if by_column:
            return variance.sqrt().where(variance > 0, common)
        # The other columns' spread would be enormous for a logarithm.
        if 0 < len(logged := [j for j, column in enumerate(self.columns) if column.logged]) < self.width:
            raise InputError(
                f"The logarithms of {self.quoted(logged)} cannot share a unit with the other columns; set "
                "standardize=true."
            )
        return common.repeat(len(variance))

    def log_jacobian(self, rows: Tensor) -> Tensor | float:
        """Return what turns each row's log density, with its logged columns, into that in their own units."""
        logged = [j for j, column in enumerate(self.columns) if column.logged]
        return -rows[:, logged].double().nansum(1) if logged else 0.0

    def quoted(self, columns: Tensor | list[int]) -> str:
        """List the names of some columns for a message. They are given by a mask or by their positions."""
        names = self.value_names
        return listed([repr(names[j]) for j in torch.arange(len(names))[torch.as_tensor(columns).cpu()]])

    def require_values(self, is_empty: Tensor) -> None:
        """Refuse the first of the columns that have no value to be fitted to."""
        for j in is_empty.nonzero()[:1, 0].tolist():
            raise InputError(f"The column {self.quoted([j])} has no value in the training rows; leave it out.")

    @classmethod
    def of_tensor(cls, rows: Tensor) -> Self:
        """Return the schema of rows that came without one."""
        if rows.ndim in (3, 4):
            return cls.of_images(rows if rows.ndim == 4 else rows[:, None])
        if rows.ndim != 2:
            raise InputError(
                f"A batch has shape {tuple(rows.shape)}; give (rows, columns) or (rows, channels, height, width)."
            )
        center, scale = (values.tolist() for values in center_and_scale(rows))
        columns = tuple(Column(f"x{j}", "real", center[j], scale[j] or 1.0) for j in range(rows.shape[1]))
        columns = with_bulk(columns, fences_of_rows([rows.detach().double().cpu().numpy()]), rows.cpu())
        return cls((len(columns),), columns, tuple(column.name for column in columns))

    @classmethod
    def of_images(cls, images: Tensor) -> Self:
        """Pixels run from 0 to 1, as 8-bit ones do after `flatten`, unless their spread or level says otherwise."""
        sample = thin(images, max(10, 2**21 // max(1, images.shape[1:].numel()))).double()
        sample = sample[sample.isfinite()]
        if images.dtype == torch.uint8 or len(sample) < 2 or not (spread := sample.std()) > 0:
            return cls(tuple(images.shape[1:]))
        is_usual = spread < 2 and sample.mean().abs() < 2 and sample.max() - sample.min() > 0.1
        limits = (0.0, 1.0) if is_usual else (sample.min().item(), sample.max().item())
        return cls(tuple(images.shape[1:]), pixel_range=limits)

    def flatten(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        """Return rows as (n, width) in the data's own units. 8-bit pixels are scaled to 0 to 1, if the model's are."""
        if prod(rows.shape[1:]) != self.width:
            raise InputError(f"The model takes rows of shape {self.shape}, not {tuple(rows.shape[1:])}.")
        flat = rows.reshape(rows.shape[0], self.width).to(dtype)  # `len` would fix an exported program's batch size
        return flat.div_(255) if rows.dtype == torch.uint8 and self.is_image and self.pixel_range == (0, 1) else flat

    def as_shown(self, images: Tensor) -> Tensor:
        """Return images on the CPU, with black at 0 and white at 1."""
        (black, white), pixels = self.pixel_range, self.flatten(images, torch.float32).cpu()
        return ((pixels - black) / (white - black)).view(-1, *self.shape)

    def is_wild(self, rows: Tensor) -> Tensor:
        """Say for each cell of (n, width) rows whether it is a wild cell, an outlier far beyond all others."""
        limits = [(-inf, inf) if c.categories else (c.robust.low, c.robust.high) for c in self.columns]
        low, high = rows.new_tensor(limits or [(-inf, inf)]).T
        return (rows < low) | (rows > high)

    def without_wild_cells(self, rows: Tensor) -> Tensor:
        """Return rows with gaps in place of their wild cells, if the fit took them so. Series have their own rule."""
        if not (self.masks_wild_cells and any(column.bulk for column in self.columns)):
            return rows
        return rows.masked_fill(self.is_wild(rows), torch.nan)

    def is_of_same_data(self, other: Self) -> bool:
        """Say whether both came from the same rows, as far as their columns' names, kinds and scales can tell."""

        def marks(schema: Self) -> tuple[Any, ...]:
            timing = schema.timing or Timing()
            columns = (*schema.columns, *schema.conditions, *timing.inputs)
            return (
                [(c.name, c.kind, c.categories, c.center, c.scale, c.is_on_log_scale) for c in columns],
                (schema.shape, schema.constants, schema.target, schema.noise_std, schema.reading.get("resize")),
                (timing.time, timing.group, timing.groups, timing.clock.slots),
            )

        return marks(self) == marks(other)

    def measured_on(self, sample: Tensor) -> tuple[Tensor, Tensor]:
        """Return the sample's `center_and_scale`. A column with under two values there keeps that of all rows."""
        rows = self.modelled(sample)
        center, scale = center_and_scale(rows)
        too_few = ((~rows.isnan()).sum(0) < min(2, len(rows))).tolist()
        for j, column in enumerate(self.columns):
            if too_few[j]:
                center[j], scale[j] = column.center, column.scale
        return center, scale

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        if (timing := stored["timing"]) is not None:
            inputs = tuple(map(Column.from_dict, timing["inputs"]))
            timing = Timing(**timing | {"clock": Clock(**timing["clock"]), "inputs": inputs})
        columns, conditions = (tuple(map(Column.from_dict, stored[key])) for key in ("columns", "conditions"))
        return replace(cls(**stored), columns=columns, conditions=conditions, timing=timing)


def bounds_of(columns: Sequence[Column]) -> Tensor:
    """Return the least and the greatest value that each column can hold: (2, columns)."""
    supports = (column.support or Support() for column in columns)
    return torch.tensor([(support.low, support.high) for support in supports], dtype=torch.float64).T


def with_bulk(columns: tuple[Column, ...], fences: Fences, train: Tensor) -> tuple[Column, ...]:
    """Give each column that has wild cells the `Bulk` of its other training cells."""
    marked = list(columns)
    for j, (low, high) in fences.items():
        center, scale = center_and_scale(train[:, j][(train[:, j] >= low) & (train[:, j] <= high)])
        marked[j] = replace(columns[j], bulk=Bulk(low, high, center.item(), scale.item() or columns[j].scale))
    return tuple(marked)
