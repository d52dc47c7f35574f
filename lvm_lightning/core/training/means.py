"""Means over rows, summed over batches and processes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Tally:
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

    def pop(self, gather: Callable[[Any], list[Any]] = lambda share: [share]) -> dict[str, float]:
        """Return the means, and start again. `gather` gives every process's share."""
        sums = {}
        if self.sums is not None:
            sums = dict(zip(self.names, self.sums.tolist(), strict=True))
            self.sums.zero_()  # in place: a CUDA graph holds this address
        shares, self.rows = [share for share in gather((self.rows, sums)) if share[0]], 0
        rows = sum(count for count, _ in shares)
        return {name: sum(own[name] for _, own in shares) / rows for name in (shares[0][1] if shares else ())}


def prefixed(part: str, scores: dict[str, float], suffix: str = "") -> dict[str, float]:
    return {f"{part}/{name}{suffix}": value for name, value in scores.items()}


def means_of(by_row: dict[str, Tensor]) -> dict[str, float]:
    return {name: values.double().mean().item() for name, values in by_row.items()}
