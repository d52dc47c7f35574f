"""A table that stays on disk. One pass finds its schema, and another counts and samples its parts."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lvm_lightning.data.columns.choice import MAX_CATEGORIES
from lvm_lightning.data.columns.new_rows import rows_for
from lvm_lightning.data.columns.roles import Roles
from lvm_lightning.data.files.blocks import BlockFile, open_blocks
from lvm_lightning.data.files.options import ReadOptions
from lvm_lightning.data.files.table import Table, as_objects
from lvm_lightning.data.files.tenx import is_tenx
from lvm_lightning.data.schema import Needs, Schema
from lvm_lightning.data.splits.division import Division
from lvm_lightning.data.splits.parts import SAMPLE_ROWS, Extremes, Part, empty_rows
from lvm_lightning.data.splits.prepare import part_of, set_aside_note
from lvm_lightning.data.statistics.sampling import one_in
from lvm_lightning.errors import InputError

Streaming = bool | Literal["auto"]

STREAMED = "The rows are streamed from disk. The fit uses all of them; figures and column statistics show a sample."
_MANY_CELLS = 2**26
_MIXED_PIECES, _MIXED_CELLS = 16, 2**18  # a shuffled block takes that many cells from each of that many places


def file_to_stream(path: Path, stream: Streaming, needs: Needs, options: ReadOptions) -> BlockFile | None:
    """Open the file for streaming, or return None where the table is to be read whole."""
    file = open_blocks(path, options.infers) if stream and not is_tenx(path) else None
    obstacles = {
        f"needs a .npy, a .parquet or a folder of those, and {path} is none": file is None,
        "cannot serve this model, which needs all rows in memory": needs.all_rows or needs.time,
        "cannot skip data.footer_rows": options.footer_rows,
    }
    obstacle = next((why for why, holds in obstacles.items() if holds), None)
    if stream is True and obstacle and path.exists():
        raise InputError(f"data.stream=true {obstacle}; leave it out.")
    return file if file and not obstacle and (stream is True or file.size * len(file.names) > _MANY_CELLS) else None


def telling_rows(file: BlockFile, asked: Roles, options: ReadOptions) -> Table:
    """Return rows that give the schema of all: an even sample, and those in which a column shows a new category."""
    step, kept = max(1, file.size // SAMPLE_ROWS), []
    watched: dict[str, set[Any]] = {name: set() for name in file.names}
    limits: dict[str, float] = {}
    for block in file.blocks():
        frame, limits = block.frame, limits or _limits(block, asked)
        telling = (frame.index % step == 0) | (frame.index <= 1000)
        for name, seen in list(watched.items()):
            cells = as_objects(frame[name])
            cells = cells.astype("str") if cells.dtype == object else cells  # lists have no hash
            for row, value in cells.dropna().drop_duplicates().items():
                if len(seen) > limits[name] + len(options.missing or ()):
                    del watched[name]
                    break
                telling[row - frame.index[0]] |= value not in seen
                seen.add(value)
        kept.append(frame[telling].copy())
    return replace(block, frame=pd.concat(kept))


def _limits(block: Table, asked: Roles) -> dict[str, float]:
    """Return how many of each column's distinct values must be known: all, where they may be categories."""
    limits: dict[str, float] = {}
    by_name = {block.named_like(name) for name in asked.columns or ()}
    categorical = {block.named_like(name) for name in asked.types["categorical"] or ()}
    ordinal = set(block.frame) if asked.all_ordinal else set(map(block.named_like, asked.types["ordinal"] or ()))
    for name, dtype in block.frame.dtypes.items():
        is_text = dtype.kind == "O"
        is_category = name in categorical or (is_text and name in by_name)
        limits[name] = 1e5 if is_category else 10 * MAX_CATEGORIES if is_text or name in ordinal else 2
    return limits


@dataclass
class _Stream:
    """The rows of one part."""

    file: BlockFile
    schema: Schema
    options: ReadOptions
    division: Division
    part: str
    size: int = 0
    missing: np.ndarray = field(default_factory=lambda: np.zeros((), int))
    extremes: list[Extremes] = field(default_factory=list)

    def blocks(self, generator: torch.Generator | None = None) -> Iterator[Tensor]:
        blocks = map(self._rows, self.file.blocks()) if generator is None else self._shuffled(generator)
        return (rows for rows in blocks if len(rows))

    def _shuffled(self, generator: torch.Generator) -> Iterator[Tensor]:
        length = self.file.rows_in(_MIXED_CELLS)
        pieces = self.file.pieces(length)
        order = torch.randperm(len(pieces), generator=generator).tolist()
        waiting = (self.file.read(pieces[number], length) for number in order)
        readers: list[Iterator[Table]] = []
        while readers := [*readers, *islice(waiting, _MIXED_PIECES - len(readers))]:
            read = {reader: block for reader in readers if (block := next(reader, None)) is not None}
            if readers := list(read):
                rows = torch.cat([self._rows(block) for block in read.values()])
                yield rows[torch.randperm(len(rows), generator=generator)]

    def _rows(self, block: Table) -> Tensor:
        rows = rows_for(self.schema, block, self.options)[1]
        own = self.select(block, rows)[0]
        return rows if own.all() else rows[own]

    def select(self, block: Table, rows: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Return which of a block's rows are this part's, and the positions of those that are set aside."""
        own = self.division.holds(self.part, block.frame.index[0] - 1, block.frame.index[-1])
        empty = empty_rows(rows, self.schema)
        empty = empty[own[empty]]
        own[empty] = False
        return own, empty


def streamed_parts(
    file: BlockFile,
    schema: Schema,
    options: ReadOptions,
    division: Division,
    label: str | None,
    notes: list[str],
    title: str | None = None,
) -> dict[str, Part]:
    """Every cell is checked here, so that no mistake waits until the fit."""
    options = replace(options, footer_rows=0)  # a block's last row is no row of totals
    streams = {name: _Stream(file, schema, options, division, name) for name, size in division.sizes.items() if size}
    samples: dict[str, list[Part]] = {name: [] for name in streams}
    set_aside: dict[str, tuple[int, int]] = {}  # their number, and the first
    for block in file.blocks():
        values, rows = rows_for(schema, block, options)
        gaps = rows.isnan() if rows.sum().isnan() else None
        for name, stream in streams.items():
            (own, empty), step = stream.select(block, rows), max(1, division.sizes[name] // SAMPLE_ROWS)
            drawn = np.flatnonzero(own)[one_in(step, int(own.sum()), stream.size).numpy()]
            samples[name].append(part_of(replace(values, frame=values.frame.take(drawn)), rows[drawn], schema, label))
            stream.size += int(own.sum())
            if own.any():
                stream.extremes.append(_extremes(rows if own.all() else rows[own], block.frame.index[own]))
            missing = np.zeros(schema.width, int) if gaps is None else gaps[own].sum(0).numpy()
            stream.missing = stream.missing + missing
            if len(empty):
                count, first = set_aside.get(name, (0, block.frame.index[empty[0]]))
                set_aside[name] = count + len(empty), first
    notes += [set_aside_note(schema, count, title or name, first) for name, (count, first) in set_aside.items()]
    return {name: _joined(samples[name], stream) for name, stream in streams.items()}


def _extremes(rows: Tensor, index: pd.Index) -> Extremes:
    cells = rows.numpy()
    at = np.stack([(cells == end.reduce(cells)).argmax(0) for end in (np.fmin, np.fmax)])
    return Extremes(np.take_along_axis(cells, at, 0), index.to_numpy()[at])


def _joined(samples: list[Part], stream: _Stream) -> Part:
    labels = [sample.labels for sample in samples if sample.labels is not None]
    rows, keys = torch.cat([sample.rows for sample in samples]), pd.concat([sample.keys for sample in samples])
    return Part(rows, np.concatenate(labels) if labels else None, keys, stream=stream)
