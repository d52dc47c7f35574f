"""The base of models that are fitted by whole passes over the rows, without a gradient optimizer."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import reduce
from typing import Any, ClassVar

import torch
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import move_data_to_device
from pydantic import ConfigDict, TypeAdapter, with_config
from torch import Tensor, nn

from lvm_lightning.core.numerics.statistics import Statistics, added
from lvm_lightning.core.training import checkpoints, internals
from lvm_lightning.core.training.base import ON_WEIGHTS, LatentModule
from lvm_lightning.errors import DivergedError, InputError


@with_config(ConfigDict(arbitrary_types_allowed=True))
@dataclass
class FitState:
    """What a fit needs to be resumed, beyond the module's buffers. A model extends it with fields that have defaults.

    Checkpoints store the fields by name, so renaming one needs a step in upgrades.py.
    """

    done: bool = False  # the fit has ended, whether it converged or not


class PassModule(LatentModule):
    """An epoch adds up `_summarize(batch)` over all batches and processes, and gives the sum to one `_update`."""

    _default_max_epochs = 10**6  # the model decides when it is finished
    _history_unit = "iteration"
    _free_on_resume: ClassVar[tuple[str, ...]] = ("max_iter",)
    _objective_name: ClassVar[str] = "log_likelihood"  # its curve in the history is train/<name>
    _state_type: ClassVar[type[FitState]] = FitState

    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self._state = self._state_type()
        self._sum: list[Statistics] | None = None  # during a pass; empty until a row has come
        self._in_first_pass = False  # there are no parameters until it ends
        self._stop_asked = False

    def _summarize(self, batch: Tensor) -> Statistics:
        """Return the statistics of a batch, which add up to those of all rows."""
        raise NotImplementedError

    def _update(self, statistics: Any) -> None:
        """Change the parameters, given the statistics of all rows."""
        raise NotImplementedError

    def _is_finished(self) -> bool:
        return self.converged or self._state.done

    def _row_dtype(self) -> torch.dtype:
        return torch.float64

    def _default_batch_size(self, n_rows: int, width: int) -> int:
        return max(256, 2**23 // width)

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
        self._add_to_history(values)
        self._announce(values, number)

    def _set_state(self, fields: Mapping[str, Any]) -> None:
        self._state = TypeAdapter(self._state_type).validate_python(fields) if fields else self._state_type()

    # Lightning's hooks

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit":
            for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
                if isinstance(callback, ON_WEIGHTS):
                    raise InputError(
                        f"{self.name} takes no steps of gradient descent; leave out {type(callback).__name__}."
                    )
            self._state, self._in_first_pass = self._state_type(), True
        if stage == "fit" and isinstance(self.trainer.strategy, DDPStrategy):
            self._anchor = _Anchor()
            # Every process takes the same update, and buffers change their size, which DDP cannot follow.
            internals.exempt_buffers_from_ddp(self)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Lightning counts its steps, and so keeps checkpoints, only through an optimizer."""
        return _NoOptimizer([nn.Parameter(torch.zeros(0))], {})

    def on_train_start(self) -> None:
        if not self._in_first_pass:  # a checkpoint's state arrives on the CPU
            self._set_state(move_data_to_device(asdict(self._state), self.device))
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
        if self._sum is not None and len(rows := self._rows_of(batch)):
            with self._noting_calls(batch_idx):
                self._sum = [reduce(added, [*self._sum, self._summarize(batch if self.whole_batches else rows)])]
        if self._sum is not None and (self.trainer.is_last_batch or batch_idx + 1 == self.trainer.num_training_batches):
            own, self._sum = self._sum, None
            self._update(self._total(own))
            self._in_first_pass = False
        self.optimizers().step()  # type: ignore[union-attr]

    def on_train_batch_end(self, *args: Any) -> None:  # type: ignore[override]
        """A stop waits for the end of the first pass."""
        self._stop_asked |= self.trainer.should_stop
        self.trainer.should_stop = not self._in_first_pass and (self._stop_asked or self._is_finished())

    def _total(self, own: list[Statistics]) -> Statistics:
        """Add the processes' statistics in order of rank, so that all processes agree to the last bit."""
        return reduce(added, (statistics for share in self._gathered(own) for statistics in share))

    def validation_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        if not (self._in_first_pass or self.trainer.sanity_checking):
            LatentModule.test_step(self, batch, batch_idx, dataloader_idx)

    def on_validation_epoch_end(self) -> None:
        self._log_tallies("val")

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
        self._state = self._state_type()  # until now the Trainer could save it

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[checkpoints.KEY]["resume"] = asdict(self._state)
        checkpoint[checkpoints.UNSTARTED] = self._in_first_pass

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._in_first_pass = checkpoint.get(checkpoints.UNSTARTED, False)

    def _restore(self, stored: dict[str, Any], weights: Mapping[str, Tensor]) -> None:
        super()._restore(stored, weights)
        self._set_state(stored.get("resume", {}))


class _NoOptimizer(torch.optim.Optimizer):
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        if closure is not None:
            closure()


class _Anchor(internals.Unsaved):
    """DDP refuses a model without a trainable parameter. This one is never used, saved or loaded."""

    def __init__(self) -> None:
        super().__init__()
        self.unused = nn.Parameter(torch.zeros(1))
