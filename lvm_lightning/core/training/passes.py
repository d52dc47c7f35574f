"""The base of models that are fitted by whole passes over the rows, without a gradient optimizer."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from functools import reduce
from typing import Any, ClassVar, NamedTuple

import torch
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn

from lvm_lightning.core.numerics.statistics import Statistics, added
from lvm_lightning.core.training import checkpoints, own_parts, private_api
from lvm_lightning.core.training.base import LatentModule
from lvm_lightning.core.training.inference import Inference
from lvm_lightning.core.training.means import add_to_history, announce
from lvm_lightning.core.training.preparation import ON_WEIGHTS
from lvm_lightning.data.schema import Schema
from lvm_lightning.errors import DivergedError, InputError

_WINDOW = 4  # iterations over which progress is judged: a single one may be a rejected step


class Iteration(NamedTuple):
    """The report of an M-step that has more to say than its bound."""

    bound: float
    logged: Mapping[str, float] | None = None  # more figures for the history
    converged: bool | None = None  # None leaves the verdict to `tol`


class PassModule(LatentModule):
    """An epoch is a pass of its `inference` over the rows. The module keeps the curve of the objective.

    Parameters
    ----------
    max_iter : int
        The largest number of iterations.
    tol : float
        The fit has converged when four iterations together gain less than this, in nats per row.
    """

    _free_on_resume: ClassVar[tuple[str, ...]] = ("max_iter",)
    _objective_name: ClassVar[str] = "log_likelihood"  # its curve in the history is train/<name>

    inference: Inference

    def __init__(self, max_iter: float = math.inf, tol: float = 0.0) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.max_iter: Any = max_iter
        self.tol = tol
        self._sum: list[Statistics] | None = None  # during a pass; empty until a row has come
        self._in_first_pass = False  # there are no parameters until it ends
        self._stop_asked = False

    def _new_inference(self) -> Inference:
        """Return the way to fit the model that has just been built."""
        raise NotImplementedError

    def _build_for(self, schema: Schema) -> None:
        super()._build_for(schema)
        self.inference = self._new_inference()

    def _build_and_initialize(self, schema: Schema, rows: Tensor) -> None:
        super()._build_and_initialize(schema, rows)
        with torch.no_grad():
            self.inference.start(rows)

    def _default_batch_size(self, n_rows: int, width: int) -> int:
        return max(256, 2**23 // width)

    # Its progress

    def _is_finished(self) -> bool:
        return self.converged or self.inference.state.done or len(self._curve()) >= self.max_iter

    def _curve(self) -> list[float]:
        """Return the objective per row after each iteration so far."""
        return self.history.get(f"train/{self._objective_name}", [])

    def _log_iteration(self, objective: float, others: Mapping[str, float] | None = None) -> None:
        """Add the objective per row, and other figures of an iteration, to the history and the loggers."""
        number = len(self._curve()) + 1
        if not math.isfinite(objective):
            raise DivergedError(
                f"The likelihood became NaN or infinite in iteration {number}; look for extreme values in "
                "the data, or fit a smaller model."
            )
        values = {f"train/{self._objective_name}": objective, **(others or {})}
        add_to_history(self, values)
        announce(self, values, number)

    def _end_iteration(self, report: float | Iteration) -> None:
        bound, logged, converged = report if isinstance(report, Iteration) else Iteration(float(report))
        self._log_iteration(bound, logged)
        self.converged = has_levelled_off(self._curve(), self.tol) if converged is None else converged

    # Lightning's hooks

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit":
            for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
                if isinstance(callback, ON_WEIGHTS):
                    raise InputError(
                        f"{self.name} takes no steps of gradient descent; leave out {type(callback).__name__}."
                    )
            self._in_first_pass = True
        if stage == "fit" and isinstance(self.trainer.strategy, DDPStrategy):
            self._anchor = _Anchor()
            # Every process takes the same update, and buffers change their size, which DDP cannot follow.
            private_api.exempt_buffers_from_ddp(self)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Lightning counts its steps, and so keeps checkpoints, only through an optimizer."""
        return _NoOptimizer([nn.Parameter(torch.zeros(0))], {})

    def on_train_start(self) -> None:
        if not self._in_first_pass:  # a checkpoint's state arrives on the CPU
            self.inference.restore(move_data_to_device(asdict(self.inference.state), self.device))
        self._sum = None
        self.trainer.should_stop, self._stop_asked = self._is_finished(), False
        self.notes = self.notes if self._is_finished() else []

    @torch.no_grad()
    def training_step(self, batch: Any, batch_idx: int) -> None:
        """Only a pass from the first batch to the last counts: a checkpoint or a limit may fall in between.

        The update comes here, so that validation and checkpoints have the new parameters.
        """
        if batch_idx == 0:
            self._sum = None if self._is_finished() else []
            if self._sum is not None:
                self.inference.begin_pass()
        if self._sum is not None and len(rows := self._rows_of(batch)):
            with own_parts.noting_first_calls(self, batch_idx):
                statistics = self.inference.statistics(batch if self.whole_batches else rows)
            self._sum = [reduce(added, [*self._sum, statistics])]
        if self._sum is not None and (self.trainer.is_last_batch or batch_idx + 1 == self.trainer.num_training_batches):
            own, self._sum = self._sum, None
            self.inference.update(self.inference.total(own))
            self._in_first_pass = False
        self.optimizers().step()  # type: ignore[union-attr]

    def on_train_batch_end(self, *args: Any) -> None:  # type: ignore[override]
        """A stop waits for the end of the first pass."""
        self._stop_asked |= self.trainer.should_stop
        self.trainer.should_stop = not self._in_first_pass and (self._stop_asked or self._is_finished())

    def validation_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        if not (self._in_first_pass or self.trainer.sanity_checking):
            LatentModule.test_step(self, batch, batch_idx, dataloader_idx)

    def on_validation_epoch_end(self) -> None:
        self._loader_means.log(self, "val")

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

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[checkpoints.KEY]["resume"] = asdict(self.inference.state)
        checkpoint[checkpoints.UNSTARTED] = self._in_first_pass

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._in_first_pass = checkpoint.get(checkpoints.UNSTARTED, False)

    def _restore(self, stored: dict[str, Any], weights: Mapping[str, Tensor]) -> None:
        super()._restore(stored, weights)
        self.inference.restore(stored.get("resume", {}))


class _NoOptimizer(torch.optim.Optimizer):
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        if closure is not None:
            closure()


class _Anchor(private_api.Unsaved):
    """DDP refuses a model without a trainable parameter. This one is never used, saved or loaded."""

    def __init__(self) -> None:
        super().__init__()
        self.unused = nn.Parameter(torch.zeros(1))


def has_levelled_off(bounds: list[float], tol: float) -> bool:
    return len(bounds) > _WINDOW and bounds[-1] - bounds[-1 - _WINDOW] < tol
