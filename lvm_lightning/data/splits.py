"""Rows divided into training, validation and test parts."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lvm_lightning.data.schema import Schema
from lvm_lightning.data.sequences import Sequences
from lvm_lightning.errors import InputError
from lvm_lightning.functional.sampling import one_in

SAMPLE_ROWS = 10_000  # at least, of the rows that a model starts from
BLOCK_CELLS = 2**21  # of a stream, at a time
_RUN = 2**20  # rows


@dataclass(frozen=True)
class Needs:
    """What a model asks of its data."""

    val_fraction: float = 0.0  # held out to stop on, where the user set no fraction
    categories: bool = False  # it has a likelihood for categories and counts
    keeps_constant_columns: bool = False
    target: Literal["real", "categorical"] | None = None  # it predicts one column from the others
    known_noise: bool = False  # it can use a standard deviation for each row's target
    time: bool = False  # its rows are the steps of series
    all_rows: bool = False  # it holds them all at once, so streaming would save nothing
    labels: bool = True  # its results can show a label for each row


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
        """All rows: in order, or shuffled by `generator`."""


@dataclass(frozen=True)
class Part:
    rows: Tensor
    labels: np.ndarray | None = None  # they colour plots and are never fitted
    keys: pd.DataFrame | None = None  # a table's ids, indexed by row number
    sequences: Sequences | None = None  # for a model of time: these rows, with all steps that lead up to them
    stream: Stream | None = None  # if there is one, the fields above are only a sample of it

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def size(self) -> int:
        return len(self) if self.stream is None else self.stream.size

    def blocks(self) -> Iterator[Tensor]:
        return iter([self.rows]) if self.stream is None else self.stream.blocks()

    def sample(self, least: int) -> Tensor:
        """Between that many rows and twice as many, or all. A stream is read again, unless its sample serves."""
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
        return Part(self.rows[index], labels, None if self.keys is None else self.keys.iloc[index])


@dataclass(frozen=True)
class Splits:
    source: str
    schema: Schema
    parts: dict[str, Part]  # "train", and "val" and "test" where there are any
    notes: list[str] = field(default_factory=list)  # how the data was understood
    warnings: list[str] = field(default_factory=list)  # what may make the fit mislead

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
        """Of the rows in memory, and the number of those on disk."""
        digest = hashlib.sha256()
        for part in self.parts.values():
            digest.update(str(part.size).encode())
            for block in part.rows.split(4096):
                digest.update(block.contiguous().numpy())
            if part.sequences is not None and part.sequences.inputs is not None:
                digest.update(part.sequences.inputs.numpy().tobytes())
        return digest.hexdigest()[:16]


class Division:
    """Which part each of n rows belongs to. Test rows are drawn first, so that they are the same whatever is held
    out for validation."""

    def __init__(
        self, n: int, needs: Needs, val_fraction: float | None, test_fraction: float | None, seed: int
    ) -> None:
        fraction = needs.val_fraction if val_fraction is None else val_fraction
        n_test, n_val = (max(1, round(n * share)) if share else 0 for share in (test_fraction, fraction))
        self.notes = []
        if val_fraction is None and n_val:
            n_val = min(n_val, 5000) if n - n_test > n_val else 0
            if n_val:
                self.notes.append(f"{n_val:,} rows are held out to decide when to stop; val_fraction=0 fits them too.")
        if n - n_test - n_val < 1:
            raise InputError(f"None of the {n:,} rows is left to train on; lower val_fraction or test_fraction.")
        self.n, self.seed, self.sizes = n, seed, {"train": n - n_test - n_val, "val": n_val, "test": n_test}

    def holds(self, part: str, start: int, stop: int) -> np.ndarray:
        """Whether each of these rows is in the part."""
        if self.sizes["train"] == self.n:
            return np.full(stop - start, part == "train")
        runs = range(start - start % _RUN, stop, _RUN)
        held_out = self.n, self.sizes["val"], self.sizes["test"], self.seed
        codes = [_codes(first, *held_out)[max(0, start - first) : stop - first] for first in runs]
        return np.concatenate(codes) == list(self.sizes).index(part)


@lru_cache(maxsize=64)
def _codes(first: int, n: int, n_val: int, n_test: int, seed: int) -> np.ndarray:
    """Each run of rows gives its share, so that a stream is divided without a permutation of all its rows."""
    last = min(n, first + _RUN)
    val, test = (count * last // n - count * first // n for count in (n_val, n_test))
    order = np.random.default_rng([seed, first] if first else seed).permutation(last - first)
    codes = np.zeros(last - first, dtype=np.int8)
    codes[order[:test]], codes[order[test : test + val]] = 2, 1
    return codes


def divide(
    n: int, needs: Needs, val_fraction: float | None, test_fraction: float | None, seed: int
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Row numbers of each part, in their original order, and what the user should know about them."""
    division = Division(n, needs, val_fraction, test_fraction, seed)
    index = {name: np.flatnonzero(division.holds(name, 0, n)) for name, size in division.sizes.items() if size}
    return index, division.notes
