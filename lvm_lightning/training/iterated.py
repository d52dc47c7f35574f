"""The base of models fitted by EM or coordinate ascent. A model gives `e_step` and `m_step`."""

import math
from collections.abc import Mapping
from functools import reduce
from operator import add
from typing import Any, ClassVar

import torch
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn

from lvm_lightning.errors import DivergedError, InputError
from lvm_lightning.functional.statistics import Statistics
from lvm_lightning.training import checkpoints, internals
from lvm_lightning.training.base import LatentModule

_WINDOW = 4  # iterations over which progress is judged: a single one may be a rejected step


class EMModule(LatentModule):
    """An epoch sums `e_step` over the batches and processes, and ends with one `m_step`.

    `m_step` reports each iteration to `_iterated`. It may take many, where its statistics do not depend on the
    parameters. What a fit needs to go on, beyond the module's buffers, it keeps in `_state`.
    """

    _default_max_epochs = 10**6  # `max_iter` is the limit
    _history_unit = "iteration"
    _free_on_resume: ClassVar[tuple[str, ...]] = ("max_iter",)
    _bound: ClassVar[str] = "log_likelihood"

    def __init__(self, max_iter: int, tol: float) -> None:
        super().__init__()
        self.max_iter, self.tol = max_iter, tol
        self.automatic_optimization = False
        self._state: dict[str, Any] = {}
        self._sum: list[Statistics] | None = None  # during a pass; empty until a row has come
        self._in_first_pass = False  # there are no parameters until it ends
        self._stop_asked = False

    def e_step(self, batch: Tensor) -> Statistics:
        raise NotImplementedError

    def m_step(self, statistics: Any) -> None:
        raise NotImplementedError

    def _default_batch_size(self, n_rows: int, width: int) -> int:
        return max(256, 2**23 // width)

    def _iterated(self, bound: float, others: dict[str, float] | None = None, settled: bool = True) -> bool:
        """Record the bound a row after an iteration, and say whether the fit is over.

        A step that changed the model's size has not `settled`, however little it gained.
        """
        bounds = self._log_iteration(bound, others)
        self.converged = settled and len(bounds) > _WINDOW and bounds[-1] - bounds[-1 - _WINDOW] < self.tol
        return self._is_over()

    def _log_iteration(self, bound: float, others: dict[str, float] | None = None) -> list[float]:
        """Returns the bounds so far."""
        bounds = self.history.setdefault(f"train/{self._bound}", [])
        if not math.isfinite(bound):
            raise DivergedError(
                f"The likelihood became NaN or infinite in iteration {len(bounds) + 1}; look for extreme values in "
                "the data, or fit a smaller model."
            )
        values = {f"train/{self._bound}": bound, **(others or {})}
        for key, value in values.items():
            self.history.setdefault(key, []).append(value)
        for logger in self.loggers:
            logger.log_metrics(values, len(bounds))
        return bounds

    def _is_over(self) -> bool:
        return self.converged or len(self.history.get(f"train/{self._bound}", ())) >= self.max_iter

    # Lightning's hooks

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit":
            self._state, self._in_first_pass = {}, True
        if stage == "fit" and isinstance(self.trainer.strategy, DDPStrategy):
            self._anchor = _Anchor()
            # Every process takes the same M-step, and buffers change their size, which DDP cannot follow.
            internals.exempt_buffers_from_ddp(self)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Lightning counts its steps, and so keeps checkpoints, only through an optimizer."""
        return _NoOptimizer([nn.Parameter(torch.zeros(0))], {})

    def on_train_start(self) -> None:
        self._state, self._sum = move_data_to_device(self._state, self.device), None
        self.trainer.should_stop, self._stop_asked = self._is_over(), False
        self.notes = self.notes if self._is_over() else []

    @torch.no_grad()
    def training_step(self, batch: Tensor, batch_idx: int) -> None:
        """Only a pass from the first batch to the last counts: a checkpoint or a limit may fall in between.

        The M-step comes here, so that validation and checkpoints have the new parameters.
        """
        if batch_idx == 0:
            self._sum = None if self._is_over() else []
        if self._sum is not None and len(batch):
            self._sum = [reduce(add, [*self._sum, self.e_step(batch)])]
        if self._sum is not None and (self.trainer.is_last_batch or batch_idx + 1 == self.trainer.num_training_batches):
            own, self._sum = self._sum, None
            self.m_step(self._total(own))
            self._in_first_pass = False
        self.optimizers().step()  # type: ignore[union-attr]

    def on_train_batch_end(self, *args: Any) -> None:  # type: ignore[override]
        """A stop waits for the end of the first pass."""
        self._stop_asked |= self.trainer.should_stop
        self.trainer.should_stop = not self._in_first_pass and (self._stop_asked or self._is_over())

    def _total(self, own: list[Statistics]) -> Statistics:
        """Added in order of rank, so that all processes agree to the last bit."""
        return reduce(add, (statistics for share in self._gathered(own) for statistics in share))

    def validation_step(self, batch: Tensor) -> None:
        if not (self._in_first_pass or self.trainer.sanity_checking):
            self.test_step(batch)

    def on_validation_epoch_end(self) -> None:
        self._log_tally("val")

    @torch.no_grad()
    def on_fit_end(self) -> None:
        if self._in_first_pass:
            raise InputError(
                "The trainer's limits ended the fit before one whole pass over the rows; raise max_steps, max_time "
                "or limit_train_batches."
            )
        self._finish()
        self._sum, self.notes = None, list(dict.fromkeys(self.notes))  # a checkpoint may be from after the end

    def _end_early(self, resume: dict[str, Any]) -> None:
        self.on_fit_end()

    def _detach(self) -> None:
        super()._detach()
        self._state = {}  # until now the Trainer could save it

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[checkpoints.KEY]["resume"] = self._state
        checkpoint[checkpoints.UNSTARTED] = self._in_first_pass

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._in_first_pass = checkpoint.get(checkpoints.UNSTARTED, False)

    def _restore(self, stored: dict[str, Any], weights: Mapping[str, Tensor]) -> None:
        super()._restore(stored, weights)
        self._state = stored.get("resume", {})


class _NoOptimizer(torch.optim.Optimizer):
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        if closure is not None:
            closure()


class _Anchor(internals.Unsaved):
    """DDP refuses a model without a trainable parameter. This one is never used, saved or loaded."""

    def __init__(self) -> None:
        super().__init__()
        self.unused = nn.Parameter(torch.zeros(1))
