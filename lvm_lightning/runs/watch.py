"""What a network's run shows while it trains."""

import time
from typing import Any

import lightning
from lightning.pytorch.loggers import TensorBoardLogger

from lvm_lightning.core.reports import common, images
from lvm_lightning.core.reports.section import Section, style
from lvm_lightning.core.training.global_state import evaluating
from lvm_lightning.data.splits.parts import Part, Splits
from lvm_lightning.runs.tensorboard import log_sections

_SHARE = 0.03  # of the time
_ROWS = 256
_FIRST_FIGURE = 20  # seconds; drawing a table's figure takes up to one


class Watch(lightning.Callback):
    """After an epoch, logs pictures and the use of the latent dimensions, as often as its share of the time allows."""

    def __init__(self, splits: Splits) -> None:
        few = splits.shown.thinned(_ROWS)
        self.splits = Splits(splits.source, splits.schema, {"train": Part(few.rows.clone(), conditions=few.conditions)})
        self.started = self.spent = self.last_cost = 0.0

    def on_train_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        self.started = time.perf_counter()

    def on_train_epoch_end(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        now = time.perf_counter()
        if not trainer.is_global_zero or self.spent + self.last_cost > _SHARE * (now - self.started):
            return
        if not all(weight.isfinite().all() for weight in pl_module.parameters()):  # the module is about to say so
            return
        boards = [logger for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)]
        with evaluating(pl_module):
            few = self.splits.train
            figures = pl_module._figures(few.rows, **few.given) if hasattr(pl_module, "kl_by_dimension") else {}
            shown = self._pictures(pl_module, now - self.started) if boards else []
        for logger in trainer.loggers if figures else ():
            logger.log_metrics(figures, trainer.global_step)
        for board in boards:
            log_sections(board.experiment, shown, trainer.global_step)
        self.last_cost = time.perf_counter() - now
        self.spent += self.last_cost

    def _pictures(self, module: Any, elapsed: float) -> list[Section]:
        if self.splits.schema.timing is not None:  # single steps would say nothing
            return []
        if self.splits.schema.can_be_drawn:
            return list(images.reconstructions_and_samples(module, self.splits.train))
        if elapsed < _FIRST_FIGURE or not hasattr(module, "sample") or self.splits.schema.is_image:
            return []
        with style():
            return [common.marginals(module, self.splits)]
