"""Means over rows, summed over batches and processes, and their way to the history and the loggers."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import lightning
import torch
from torch import Tensor

from lvm_lightning.core.abilities import summary_of
from lvm_lightning.core.training import private_api, processes


class RowMeans:
    """Sums stay on their device, so that no step waits for the host. Lightning's own means would weigh every
    process alike, whatever its number of rows."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.sums: Tensor | None = None
        self.rows = 0

    def add(self, by_row: dict[str, Tensor]) -> None:
        rows = len(next(iter(by_row.values())))
        self.add_means({name: values.double().mean() for name, values in by_row.items()}, rows)
        self.rows += rows

    @torch.compiler.disable
    def add_means(self, means: dict[str, Any], rows: int) -> None:
        """The caller counts the rows: a CUDA graph replays this without Python."""
        listed = list(means.values())
        values = torch.stack(listed).detach() if isinstance(listed[0], Tensor) else torch.tensor(listed)
        if self.sums is None:
            with torch.inference_mode(False):
                self.names, self.sums = list(means), torch.zeros_like(values, dtype=torch.float64)
        self.sums.add_(values, alpha=rows)

    def pop(self, trainer: lightning.Trainer | None = None) -> dict[str, float]:
        """Return the means, and start again. With a `trainer`, they are over all its processes."""
        sums = {}
        if self.sums is not None:
            sums = dict(zip(self.names, self.sums.tolist(), strict=True))
            self.sums.zero_()  # in place: a CUDA graph holds this address
        everyone = [(self.rows, sums)] if trainer is None else processes.gathered((self.rows, sums), trainer)
        shares, self.rows = [share for share in everyone if share[0]], 0
        rows = sum(count for count, _ in shares)
        return {name: sum(own[name] for _, own in shares) / rows for name in (shares[0][1] if shares else ())}


class LoaderMeans(defaultdict[int, RowMeans]):
    """Those of each DataLoader of a validation or a test."""

    def __init__(self, factory: Any = RowMeans) -> None:
        super().__init__(factory)

    def pop_all(self, trainer: lightning.Trainer) -> Iterator[tuple[str, dict[str, float]]]:
        """Yield each one's suffix and means. The first one's keep their plain names, which callbacks monitor."""
        for index in range(private_api.active_loader_count(trainer)):
            if means := self.pop(index, RowMeans()).pop(trainer):
                yield f"/dataloader_idx_{index}" if index else "", means

    def log(self, module: Any, part: str) -> None:
        for suffix, means in self.pop_all(module.trainer):
            module.log_dict(prefixed(part, summary_of(module, means), suffix), add_dataloader_idx=False)


def announce(module: Any, values: dict[str, float], step: int) -> None:
    """Give figures to the loggers and callbacks. `log_dict` would take a fifth of a small table's epoch."""
    for logger in module.loggers:
        logger.log_metrics(values, step)
    module.trainer.callback_metrics.update(zip(values, torch.tensor([*values.values()]), strict=True))


def add_to_history(module: Any, values: dict[str, float]) -> None:
    for key, value in values.items():
        module.history.setdefault(key, []).append(value)


def prefixed(part: str, scores: dict[str, float], suffix: str = "") -> dict[str, float]:
    return {f"{part}/{name}{suffix}": value for name, value in scores.items()}


def means_of(by_row: dict[str, Tensor]) -> dict[str, float]:
    return {name: values.double().mean().item() for name, values in by_row.items()}
