"""Batches cut from tensors by index, at a thirtieth of a DataLoader's cost."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lvm_lightning.data.schema import Schema
from lvm_lightning.data.series.sequences import Sequences
from lvm_lightning.data.sparse import SparseRows
from lvm_lightning.data.splits.parts import Part
from lvm_lightning.errors import InputError

_CPU = torch.device("cpu")


class Batches:
    """`size` rows at a time. Several processes share each batch, so all take the same steps and no row comes twice."""

    def __init__(
        self,
        part: Part,
        schema: Schema,
        size: int,
        *,
        shuffle: bool = False,
        device: torch.device = _CPU,
        processes: int = 1,
        transform: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.part, self.schema, self.shuffle = replace(part, labels=None, keys=None, units=None), schema, shuffle
        self.size, self.device, self.processes = max(size, processes), device, processes
        self.transform = transform
        self._resident: Tensor | None = None

    def __len__(self) -> int:
        """A last few rows, too few for each process to have one, join the batch before them."""
        return 1 if self.part.sequences else max(1, math.ceil((self.part.size - self.processes + 1) / self.size))

    def __iter__(self) -> Iterator[Any]:
        return self._batches() if self.transform is None else map(self._augmented, self._batches())

    def _augmented(self, batch: Any) -> Any:
        """Transform each image on its own, as a transform makes one random choice for all that it is given."""
        if isinstance(batch, dict):
            return batch | {"x": self._augmented(batch["x"])}
        images = list(map(self.transform, batch))  # type: ignore[arg-type]
        if (shape := getattr(images[0], "shape", type(images[0]).__name__)) != self.schema.shape:
            raise InputError(
                f"data.transform must keep an image a tensor of shape {self.schema.shape}; it gives {shape}."
            )
        return torch.stack(images)

    def _batches(self) -> Iterator[Tensor | Sequences | dict[str, Tensor]]:
        if self.part.sequences:
            yield self.part.sequences
            return
        rank = torch.distributed.get_rank() if self.processes > 1 else 0
        own, generator = slice(rank, None, self.processes), self._generator(rank) if self.shuffle else None
        sizes = [self.size] * (len(self) - 1)
        sizes.append(self.part.size - sum(sizes))
        if self.part.conditions is not None or isinstance(self.part.stream, SparseRows):
            order = (
                torch.arange(self.part.size)
                if generator is None
                else torch.randperm(self.part.size, generator=generator)
            )
            yield from (self._at(index[own]) for index in order.split(sizes))
            return
        if self.part.stream is not None:
            yield from (batch[own] for batch in _cut(self.part.stream.blocks(generator), sizes))
            return
        rows = self._rows()
        if generator is None:
            yield from (batch[own] for batch in rows.split(sizes))
            return
        for index in torch.randperm(len(rows), generator=generator).to(rows.device).split(sizes):
            yield rows.index_select(0, index[own])

    def _at(self, index: Tensor) -> Tensor | dict[str, Tensor]:
        sparse = self.part.stream if isinstance(self.part.stream, SparseRows) else None
        rows, conditions = (
            (sparse.at(index), sparse.conditions) if sparse else (self._rows()[index], self.part.conditions)
        )
        return rows if conditions is None else {"x": rows, "condition": conditions[index]}

    def _generator(self, rank: int) -> torch.Generator:
        """The processes share one order, and each has noise of its own. Both follow from the first's generator, which
        is the one that a checkpoint holds."""
        if self.processes == 1:
            return torch.default_generator
        seed = [int(torch.randint(2**31, ()))]
        torch.distributed.broadcast_object_list(seed)
        torch.manual_seed(seed[0] + 1 + rank)
        return torch.Generator().manual_seed(seed[0])

    def _rows(self) -> Tensor:
        """Return the rows, moved to this process's GPU if they take under half of its free memory."""
        if self._resident is None:
            self._resident = rows = self.part.rows
            if self.device.type == "cuda":
                device = self.device if self.processes == 1 else torch.device("cuda", torch.cuda.current_device())
                self._resident = rows.to(device) if rows.nbytes < torch.cuda.mem_get_info(device)[0] / 2 else rows
        return self._resident

    def __getstate__(self) -> dict[str, Any]:
        """torch would hand a tensor to a new process through shared memory, of which containers have little."""
        rows: Any = self.part.rows.numpy()
        return vars(self) | {"part": replace(self.part, rows=rows), "_resident": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, part=replace(state["part"], rows=torch.from_numpy(state["part"].rows)))


def _cut(blocks: Iterator[Tensor], sizes: list[int]) -> Iterator[Tensor]:
    rest = torch.empty(0)
    for size in sizes:
        pieces = []
        while size:
            rest = rest if len(rest) else next(blocks)
            pieces.append(rest[:size])
            rest, size = rest[size:], size - len(pieces[-1])
        yield torch.cat(pieces) if len(pieces) > 1 else pieces[0]
