"""Metrics that a user's code gives straight to the Trainer's logger, as it must in hooks where `log` is not allowed."""

from collections.abc import Mapping
from typing import Any

import lightning
import torch


class LoggerTap(lightning.Callback):
    """Copies them to the Trainer's `callback_metrics`, where the module finds them."""

    def setup(self, trainer: lightning.Trainer, pl_module: Any, stage: str) -> None:
        if (logger := trainer.logger) is None:
            return
        log_metrics = logger.log_metrics

        def tapped(metrics: dict[str, Any], step: int | None = None) -> None:
            numbers = {key: value for key, value in metrics.items() if not isinstance(value, Mapping | str)}
            trainer.callback_metrics.update({key: torch.as_tensor(value).detach() for key, value in numbers.items()})
            log_metrics(metrics, step)

        vars(logger)["log_metrics"] = tapped

    def teardown(self, trainer: lightning.Trainer, pl_module: Any, stage: str) -> None:
        if trainer.logger is not None:
            del vars(trainer.logger)["log_metrics"]
