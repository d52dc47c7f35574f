"""The base of models trained by Adam on mini-batches. A model gives only `_objective`."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from lightning.pytorch.strategies import SingleDeviceStrategy
from pydantic import PositiveInt
from torch import Tensor

from lvm_lightning.errors import DivergedError
from lvm_lightning.training import checkpoints
from lvm_lightning.training.base import LatentModule
from lvm_lightning.training.cuda_graph import GraphedStep
from lvm_lightning.training.plateau import Plateau
from lvm_lightning.training.tally import Tally, prefixed

Patience = PositiveInt | Literal["auto"] | None

_FLUSH_EVERY = 100  # steps; in as many, a moment of 1e-30 cannot decay to a denormal


class GradientModule(LatentModule):
    """Maximizes an objective, watching it on the validation rows, or on the training rows without any.

    The learning rate halves after each third of `patience` epochs without progress. After all of them the fit
    has converged, and it ends with its best weights.

    Parameters
    ----------
    lr : float
        Adam's learning rate. It halves after each third of `patience` without progress.
    patience : int, "auto" or None
        The number of epochs without progress after which the fit ends with its best weights. "auto" chooses it from
        the data, and None never stops early.
    cuda_graph : bool
        Whether a step on CUDA is replayed as one graph. A network that cannot be captured runs eagerly, with a note.
    """

    _shuffles = True
    _free_on_resume: ClassVar[tuple[str, ...]] = ("patience", "cuda_graph")
    _free_on_load: ClassVar[tuple[str, ...]] = ("lr",)
    _trains_on = True

    def __init__(self, lr: float, patience: Patience, cuda_graph: bool) -> None:
        super().__init__()
        self.lr, self.patience, self.cuda_graph = lr, patience, cuda_graph
        self._plateau = Plateau()
        self._train_means, self._val_means = Tally(), Tally()
        self._graphed_step: GraphedStep | None = None
        self._resumed: dict[str, Any] | None = None

    def _objective(self, x: Tensor) -> dict[str, Tensor]:
        """Return means over the batch: "objective", to be maximized, and anything else to log."""
        raise NotImplementedError

    def _epoch_scores(self) -> dict[str, float]:
        """Return exact "train/..." figures at an epoch's end, to replace the means over its batches."""
        return {}

    def _objective_is_final(self) -> bool:
        """Say whether epochs can be compared, which they cannot while a schedule still changes the objective."""
        return True

    def _default_batch_size(self, n_rows: int, width: int) -> int:
        return min(128, max(16, n_rows // 10))

    def _auto_patience(self) -> int:
        """Return a patience of about 500 steps. An epoch of a small table is too noisy to show progress."""
        return min(50, max(10, math.ceil(500 / self.trainer.num_training_batches)))

    def _patience(self) -> int | None:
        return self._auto_patience() if self.patience == "auto" else self.patience

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=self.lr, fused=not self._clips_scaled_gradients())

    def _clips_scaled_gradients(self) -> bool:
        """Say whether gradients are both scaled and clipped, which Lightning refuses with a fused optimizer."""
        return bool(self.trainer.gradient_clip_val) and "mixed" in self.trainer.precision

    # A step

    def training_step(self, batch: Tensor) -> Tensor:
        if not len(batch):  # its only row was padding, and the other processes wait for a gradient
            return 0 * torch.stack([weight.sum() for weight in self.parameters()]).sum()
        self._train_means.rows += len(batch)
        if self._graphed_step is None:
            return self._loss(batch)
        self._graphed_step(batch)
        return torch.zeros(())

    def _loss(self, batch: Tensor) -> Tensor:
        terms = self._objective(batch)
        self._train_means.add_means(terms, len(batch))
        return -terms["objective"]

    def _whole_step(self, batch: Tensor) -> None:
        optimizer, kind = self.trainer.optimizers[0], self.device.type
        optimizer.zero_grad()
        # A cached cast of the weights would freeze them inside the graph.
        with torch.autocast(kind, torch.bfloat16, self.trainer.precision == "bf16-mixed", cache_enabled=False):
            terms = self._objective(batch)
        with torch.autocast(kind, enabled=False):
            (-terms["objective"]).backward()
            optimizer.step()
        self._train_means.add_means(terms, len(batch))

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if self._graphed_step is None:
            super().backward(loss, *args, **kwargs)

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: torch.optim.Optimizer) -> None:
        if self._graphed_step is None:
            optimizer.zero_grad()

    def optimizer_step(  # type: ignore[override]
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Callable[[], Any]
    ) -> None:
        if self._graphed_step is not None:
            optimizer_closure()
            return
        optimizer.step(closure=optimizer_closure)
        if self.device.type == "cpu" and self.global_step % _FLUSH_EVERY == 0:
            # Moments of idle weights decay into denormals, which slow a CPU severalfold. torch's own
            # flush mode would do, but it is global state and reaches only the calling thread.
            for state in optimizer.state.values():
                for moment in (state["exp_avg"], state["exp_avg_sq"]):
                    moment.copy_(F.hardshrink(moment, 1e-30))

    def validation_step(self, batch: Tensor) -> None:
        if len(batch):
            self._val_means.rows += len(batch)
            self._val_means.add_means(self._objective(batch), len(batch))

    # An epoch

    def on_validation_epoch_end(self) -> None:
        means, self._val_means = prefixed("val", self._val_means.pop(self._gathered)), Tally()
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self._require_finite(means)
            self._record(means)
            self._judge(means["val/objective"])
        else:
            self.log_dict(means)

    def on_train_epoch_end(self) -> None:
        super().on_train_epoch_end()
        means = prefixed("train", self._train_means.pop(self._gathered)) | self._epoch_scores()
        self._require_finite(means)
        self._record(means | {"lr": self.trainer.optimizers[0].param_groups[0]["lr"]})
        if means and not self.trainer.enable_validation:
            self._judge(means["train/objective"])

    def _require_finite(self, means: dict[str, float]) -> None:
        largest_weight = torch.stack([weight.abs().max() for weight in self.parameters()]).max().item()
        if not math.isfinite(sum(means.values()) + largest_weight):
            raise DivergedError(
                f"The objective became NaN or infinite in epoch {self.current_epoch + 1}. The likely cause is a "
                f"learning rate that is too high: try lr={self.lr / 10:g}. "
                "Otherwise look for extreme values in the data."
            )

    def _judge(self, score: float) -> None:
        if (patience := self._patience()) is None or not self._objective_is_final():
            return
        with torch.inference_mode(False):
            self._plateau.update(score, self.current_epoch, self)
        stale = self._plateau.stale_epochs
        if stale >= patience:
            self.converged = self.trainer.should_stop = True
        elif stale and stale % math.ceil(patience / 3) == 0:
            self.trainer.optimizers[0].param_groups[0]["lr"] /= 2

    # A fit

    def on_train_start(self) -> None:
        self._train_means, self._plateau, self.converged, self.notes = Tally(), Plateau(), False, []
        self.train()
        if self._resumed is not None:
            self._resume(self._resumed)
        if self._can_capture():
            self._graphed_step = GraphedStep(self._whole_step, self.trainer.optimizers[0])

    def _can_capture(self) -> bool:
        trainer = self.trainer
        return (
            self.cuda_graph
            and self.device.type == "cuda"
            and isinstance(trainer.strategy, SingleDeviceStrategy)  # DDP wraps the step even on one GPU
            and trainer.accumulate_grad_batches == 1
            and not trainer.gradient_clip_val
            and trainer.precision in ("32-true", "bf16-mixed")
        )

    def on_fit_end(self) -> None:
        if self._graphed_step is not None and self._graphed_step.failure:
            self.notes.append(f"The step ran without a CUDA graph: {self._graphed_step.failure}")
        if self._resumed is not None:  # no epoch was left to run
            self._plateau = Plateau(**self._resumed["plateau"])
        if self._plateau.best_weights:
            self.load_state_dict(self._plateau.best_weights)
        self._graphed_step = self._resumed = None
        self._finish()
        self.eval()

    def _end_early(self, resume: dict[str, Any]) -> None:
        """Short of convergence, the weights stay those of the epoch that was chosen."""
        if self.converged:
            self.load_state_dict(resume["plateau"]["best_weights"])
        self.notes = []
        self._finish()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[checkpoints.KEY]["resume"] = {
            "plateau": vars(self._plateau),
            "cpu_generator": torch.get_rng_state(),
            "cuda_generator": torch.cuda.get_rng_state(self.device) if self.device.type == "cuda" else None,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if self._is_fitting():
            self._resumed = checkpoint[checkpoints.KEY].get("resume")

    def _resume(self, state: dict[str, Any]) -> None:
        self._plateau, self._resumed = Plateau(**state["plateau"]), None
        if self._plateau.stale_epochs >= (self._patience() or math.inf):
            self.converged = self.trainer.should_stop = True
        torch.set_rng_state(state["cpu_generator"].cpu())
        if self.device.type == "cuda" and state["cuda_generator"] is not None:
            torch.cuda.set_rng_state(state["cuda_generator"].cpu(), self.device)
