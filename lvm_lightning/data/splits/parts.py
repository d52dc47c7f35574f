"""Rows divided into training, validation and test parts."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lvm_lightning.data.schema import Schema
from lvm_lightning.data.series.sequences import Sequences
from lvm_lightning.data.statistics.sampling import one_in, thin

NO_LABEL = "(missing)"
SAMPLE_ROWS = 10_000  # at least, of the rows that a model starts from


class Extremes(NamedTuple):
    """The least and the greatest cell of each column in a block, and their rows: both (2, columns)."""

    cells: np.ndarray
    rows: np.ndarray


@runtime_checkable
class Stream(Protocol):
    """Rows that stay on disk."""

    size: int
    missing: np.ndarray  # cells of each column
    extremes: list[Extremes]

    def blocks(self, generator: torch.Generator | None = None) -> Iterator[Tensor]:
        """Yield all rows in blocks: in order, or shuffled by `generator`."""


@dataclass(frozen=True)
class Part:
    rows: Tensor
    labels: np.ndarray | None = None  # they colour plots and are never fitted
    keys: pd.DataFrame | None = None  # a table's ids, indexed by row number
    sequences: Sequences | None = None  # for a model of time: these rows, with all steps that lead up to them
    stream: Stream | None = None  # if there is one, the fields above are only a sample of it
    conditions: Tensor | None = None  # (rows, conditions), for a conditional model
    units: np.ndarray | None = None  # a number that is equal in the rows of one unit, where some unit has several
    factors: pd.DataFrame | None = None  # what is known to have made each row; it is never fitted

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def size(self) -> int:
        return len(self) if self.stream is None else self.stream.size

    @property
    def row_numbers(self) -> pd.Index:
        """What a message calls the rows."""
        return pd.RangeIndex(1, len(self) + 1) if self.keys is None else self.keys.index

    def blocks(self) -> Iterator[Tensor]:
        return iter([self.rows]) if self.stream is None else self.stream.blocks()

    @property
    def given(self) -> dict[str, Tensor]:
        """What a module's methods take beside these rows."""
        return {} if self.conditions is None else {"condition": self.conditions}

    def given_blocks(self) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
        """Yield all rows in blocks, each with what is `given` beside it."""
        conditions, start = getattr(self.stream, "conditions", self.conditions), 0
        for block in self.blocks():
            yield block, {} if conditions is None else {"condition": conditions[start : start + len(block)]}
            start += len(block)

    def thinned(self, limit: int | None) -> "Part":
        """Return at most that many of the rows in memory, spread evenly."""
        return replace(self.take(thin(np.arange(len(self)), limit)), stream=None)

    def sample(self, least: int) -> Tensor:
        """Return between that many rows and twice as many, or all. A stream is read again unless its sample serves."""
        step, picked, seen = max(1, self.size // least), [], 0
        if len(self) == len(one_in(step, self.size)):
            return self.rows
        if self.stream is not None and len(self) >= 2 * least:
            return Part(self.rows).sample(least)
        for block in self.blocks():
            picked.append(block[one_in(step, len(block), seen)])
            seen += len(block)
        return torch.cat(picked) if len(picked) > 1 else picked[0]

    def take(self, index: np.ndarray) -> "Part":
        if len(index) == len(self):
            return self
        labels = None if self.labels is None else self.labels[index]
        keys, conditions = None if self.keys is None else self.keys.iloc[index], self.conditions
        conditions, units = None if conditions is None else conditions[index], self.units
        units, factors = None if units is None else units[index], self.factors
        factors = None if factors is None else factors.iloc[index]
        return Part(self.rows[index], labels, keys, conditions=conditions, units=units, factors=factors)


def empty_rows(rows: Tensor, schema: Schema) -> np.ndarray:
    """Return the positions of rows without a value, or without a target. They say nothing, and would score 0."""
    suspects = rows[:, -1].isnan().nonzero()[:, 0]
    return suspects[rows[suspects][:, -len(schema.targets) :].isnan().all(1)].numpy()


@dataclass(frozen=True)
class Splits:
    source: str
    schema: Schema
    parts: dict[str, Part]  # "train", and "val" and "test" where there are any
    notes: list[str] = field(default_factory=list)  # how the data was understood
    warnings: list[str] = field(default_factory=list)  # what may make the fit mislead
    datamodule: Any = None  # the user's LightningDataModule, if the parts were read from one
    batches: dict[str, Callable[[], Iterator[Any]]] = field(default_factory=dict)  # each part's, as that gives them
    stopping_share: float = 0.0  # of the training series, to be held out in pieces that decide when to stop

    @property
    def train(self) -> Part:
        return self.parts["train"]

    @property
    def is_streamed(self) -> bool:
        return any(part.stream is not None for part in self.parts.values())

    @property
    def shown(self) -> Part:
        """The rows that figures show: unseen ones where there are any."""
        return self.parts.get("test") or self.parts.get("val") or self.train

    def fingerprint(self) -> str:
        """Return a hash of the rows in memory and of the number of those on disk."""
        digest = hashlib.sha256()
        for part in self.parts.values():
            digest.update(str(part.size).encode())
            for block in part.rows.split(4096):
                digest.update(block.contiguous().numpy())
            if part.conditions is not None:
                digest.update(part.conditions.numpy().tobytes())
            if part.sequences is not None and part.sequences.inputs is not None:
                digest.update(part.sequences.inputs.numpy().tobytes())
            if part.sequences is not None and part.sequences.times is not None:
                digest.update(part.sequences.times.numpy().tobytes())
        return digest.hexdigest()[:16]
