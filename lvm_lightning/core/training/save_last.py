"""The checkpoint to resume from, and stopping on a signal without losing it."""

import copy
import math
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import lightning
from lightning.pytorch.callbacks import Checkpoint
from torch import Tensor

from lvm_lightning._signals import stop_on_signals
from lvm_lightning.core.training import checkpoints, private_api
from lvm_lightning.errors import InputError

_BETWEEN_WRITES = 1.0  # seconds; a write takes as long as several steps on a small table


class SaveLast(Checkpoint):
    """Keeps the state after each epoch that ended finite. A signal in the first leaves the state before it.

    Of epochs that follow each other quickly, the latest waits in memory until the fit ends, fails or is stopped.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.started = path, time.time()
        self._unstarted: dict[str, Any] | None = None
        self._unwritten: dict[str, Any] | None = None
        self._written_at = -math.inf
        self._resumed: Path | None = None
        self._found = self._stamp()

    def _stamp(self) -> int | None:
        return self.path.stat().st_mtime_ns if self.path.exists() else None

    def latest(self) -> Path | None:
        """Return the checkpoint that this fit would resume from. The file at `path` may be an earlier run's."""
        return self._resumed if self._stamp() == self._found else self.path

    def on_train_start(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        stop_on_signals(self._keep_the_latest)  # `fit` puts the handlers back

    def on_train_epoch_start(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        if trainer.current_epoch == 0 and trainer.is_global_zero:
            self._unstarted = _snapshot(private_api.checkpoint_of(trainer)) | {checkpoints.UNSTARTED: True}

    def _keep_the_latest(self) -> None:
        self._write_unwritten()
        if self._unstarted is not None and not self.path.exists():
            checkpoints.write(self._unstarted, self.path)

    def _write_unwritten(self) -> None:
        if self._unwritten is not None:
            checkpoints.write(self._unwritten, self.path)
        self._unwritten = None

    def on_train_epoch_end(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        # Several processes would not agree on the time.
        if trainer.world_size == 1 and time.monotonic() - self._written_at < _BETWEEN_WRITES:
            self._unwritten = _snapshot(private_api.checkpoint_of(trainer))
            return
        trainer.save_checkpoint(self.path, weights_only=False)
        self._unstarted, self._unwritten, self._written_at = None, None, time.monotonic()

    def on_train_end(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        self._write_unwritten()

    def on_exception(self, *args: Any) -> None:  # type: ignore[override]
        with suppress(InputError):  # the first error is the one to report, and `latest` tells what was kept
            self._write_unwritten()

    def on_save_checkpoint(self, trainer: lightning.Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["fit_seconds"] = time.time() - self.started

    def resume_from(self, earlier: Path) -> None:
        """Count the time that a resumed fit has had already."""
        self._resumed = earlier
        self.started -= checkpoints.read(earlier).get("fit_seconds", 0.0)


def _snapshot(state: Any) -> Any:
    """Copy a checkpoint that the fit goes on to change. `deepcopy` would take as long as writing it."""
    if isinstance(state, Tensor):
        return state.detach().to("cpu", copy=True)
    if type(state) in (list, tuple):
        return type(state)(item if type(item) is float else _snapshot(item) for item in state)
    if isinstance(state, dict):
        copied = copy.copy(state)
        for key, value in state.items():  # a Counter's `update` would add
            copied[key] = _snapshot(value)
        return copied
    return state if state is None or type(state) in (str, int, float, bool) else copy.deepcopy(state)
