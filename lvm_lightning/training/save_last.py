"""The checkpoint to resume from, and stopping on a signal without losing it."""

import copy
import time
from pathlib import Path
from typing import Any

import lightning
from lightning.pytorch.callbacks import Checkpoint

from lvm_lightning._signals import stop_on_signals
from lvm_lightning.training import checkpoints, internals


class SaveLast(Checkpoint):
    """Writes the state after each epoch that ended finite. A signal in the first leaves the state before it."""

    def __init__(self, path: Path) -> None:
        self.path, self.started = path, time.time()
        self._unstarted: dict[str, Any] | None = None
        self._resumed: Path | None = None
        self._found = self._stamp()

    def _stamp(self) -> int | None:
        return self.path.stat().st_mtime_ns if self.path.exists() else None

    def latest(self) -> Path | None:
        """Return the checkpoint that this fit would resume from. The file at `path` may be an earlier run's."""
        return self._resumed if self._stamp() == self._found else self.path

    def on_train_start(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        stop_on_signals(self._keep_the_start)  # `fit` puts the handlers back

    def on_train_epoch_start(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        if trainer.current_epoch == 0 and trainer.is_global_zero:
            state = copy.deepcopy(internals.checkpoint_of(trainer))
            self._unstarted = state | {checkpoints.UNSTARTED: True}

    def _keep_the_start(self) -> None:
        if self._unstarted is not None and not self.path.exists():
            checkpoints.write(self._unstarted, self.path)

    def on_train_epoch_end(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        trainer.save_checkpoint(self.path, weights_only=False)
        self._unstarted = None

    def on_save_checkpoint(self, trainer: lightning.Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["fit_seconds"] = time.time() - self.started

    def resume_from(self, earlier: Path) -> None:
        """Count the time that a resumed fit has had already."""
        self._resumed = earlier
        self.started -= checkpoints.read(earlier).get("fit_seconds", 0.0)
