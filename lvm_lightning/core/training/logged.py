"""The metrics that a module and its callbacks log during a fit."""

import math
from typing import Any

import lightning
from torch import Tensor

_BOOKKEEPING = {"epoch", "step", "lr", "kl_weight", "train/loss", "val/loss"}


class LoggedMetrics:
    """Holds each one's value at the epoch whose weights the fit keeps, or else the value that came after all epochs."""

    def __init__(self) -> None:
        self.kept: dict[str, float] = {}
        self._latest: dict[str, float] = {}

    def end_epoch(self, trainer: lightning.Trainer, is_kept: bool) -> None:
        self._latest = _numbers(trainer.callback_metrics)
        self.kept = self.kept | self._latest if is_kept else self._latest | self.kept

    def end_fit(self, trainer: lightning.Trainer) -> None:
        self.kept |= {key: v for key, v in _numbers(trainer.callback_metrics).items() if self._latest.get(key) != v}


def _numbers(metrics: dict[str, Any]) -> dict[str, float]:
    numbers = {key: float(value) for key, value in metrics.items() if isinstance(value, Tensor) and value.numel() == 1}
    return {key: value for key, value in numbers.items() if key not in _BOOKKEEPING and math.isfinite(value)}
