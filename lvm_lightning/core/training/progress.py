"""The progress bars of a fit, and of long work after it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import lightning
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

from lvm_lightning.core.training.base import LatentModule

_IS_SHOWN = ContextVar("is_shown", default=False)
_PATIENCE = 2.0  # seconds of work before its bar appears


@contextmanager
def showing_progress(is_shown: bool) -> Iterator[None]:
    token = _IS_SHOWN.set(is_shown)
    try:
        yield
    finally:
        _IS_SHOWN.reset(token)


def bar_of_rows(title: str, rows: int) -> tqdm:
    """Return a bar that appears only within `showing_progress`."""
    look = "{desc} |{bar:20}| {n_fmt}/{total_fmt} rows [{elapsed}<{remaining}]"
    return tqdm(
        total=rows, desc=title, bar_format=look, delay=_PATIENCE, mininterval=_interval(), disable=not _IS_SHOWN.get()
    )


def _interval() -> float:
    return 0.2 if sys.stderr.isatty() else 10


class Progress(ProgressBar):
    """One line for the whole fit: the epoch, its batches and the latest scores."""

    def __init__(self) -> None:
        super().__init__()
        self.bar: tqdm | None = None
        self.is_enabled = True

    def disable(self) -> None:
        """Lightning asks this of every process but the first."""
        self.is_enabled = False

    def on_train_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        if not self.is_enabled:
            return
        self.bar = tqdm(
            total=self.total_train_batches,
            desc="epoch 1",
            bar_format="{desc} |{bar:20}| {n_fmt}/{total_fmt} [{elapsed}{postfix}]",
            mininterval=_interval(),
            miniters=0,
        )

    def on_train_epoch_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        if self.bar is not None:
            self.bar.n = self.bar.last_print_n = 0
            self.bar.set_description_str(f"epoch {trainer.current_epoch + 1}", refresh=False)
            self._show_scores(pl_module)

    def on_train_batch_end(self, *args: Any) -> None:  # type: ignore[override]
        if self.bar is not None:
            self.bar.update()

    def on_train_end(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        self._show_scores(pl_module)
        self._close()

    def on_exception(self, *args: Any) -> None:  # type: ignore[override]
        self._close()

    def _show_scores(self, module: LatentModule) -> None:
        if self.bar is not None:
            shown = [key for key in module.history if key.endswith(("/elbo", "/log_likelihood"))]
            shown = shown or [key for key in module.history if key.endswith("/objective")]
            self.bar.set_postfix_str(", ".join(f"{key} {module.history[key][-1]:.3f}" for key in shown), refresh=False)

    def _close(self) -> None:
        if self.bar is not None:
            self.bar.close()
            self.bar = None
