"""One gradient step on one batch: by autograd, by derivatives written out, or replayed as a CUDA graph."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor

from lvm_lightning.core.training import fast_paths, optimizers
from lvm_lightning.core.training.base import LatentModule
from lvm_lightning.core.training.cuda_graph import GraphedStep
from lvm_lightning.core.training.means import Tally
from lvm_lightning.errors import DivergedError, InputError, LVMError

_FLUSH_EVERY = 100  # steps; in as many, a moment of 1e-30 cannot decay to a denormal

# It sets each weight's `grad` for a batch and returns the terms of `objective`, or None to leave the batch to autograd.
Backpropagation = Callable[[Tensor], dict[str, float] | None]


class SteppingModule(LatentModule):
    """The steps of a GradientModule, which adds the optimizer and decides when to stop."""

    lr: float
    cuda_graph: bool
    _make_optimizer: optimizers.Factory | None

    def __init__(self) -> None:
        super().__init__()
        self._train_means = Tally()
        self._graphed_step: GraphedStep | None = None
        self._by_hand: Backpropagation | None = None
        self._recipe: str | None = None  # of a user's own optimizer or scheduler
        self._held: list[torch.nn.Module] = []  # in evaluation mode because they are frozen
        self._epoch_lr = 0.0

    def objective(self, x: Any) -> Tensor | dict[str, Tensor]:
        """Return what is to be maximized, for each row or as the batch's mean.

        A dictionary has it as "objective", beside anything else to log.
        """
        raise NotImplementedError(f"{self.name} needs a method objective(x).")

    def _backpropagation(self) -> Backpropagation | None:
        """Return a faster way than autograd to the gradient of `objective`, if the model's parts allow one."""
        return None

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self._hold_frozen_parts()
        return self

    def _hold_frozen_parts(self) -> None:
        """A part whose weights are all frozen stays in evaluation mode, so that its BatchNorm statistics stay too."""
        if not self.training:
            return
        for part in self._held:
            part.train()
        candidates = () if all(weight.requires_grad for weight in self.parameters()) else list(self.modules())[1:]
        self._held = [
            part for part in candidates if part.training and {w.requires_grad for w in part.parameters()} == {False}
        ]
        for part in self._held:
            part.eval()

    def _averages_weights(self) -> bool:
        return self._has_callback(WeightAveraging)

    @torch.compiler.disable(recursive=False)  # its counters change at each step, and only `objective` gains by it
    def training_step(self, batch: Any, batch_idx: int = 1) -> Tensor:
        if not (rows := len(self._rows_of(batch))):  # its only row was padding, and the others wait for a gradient
            return 0 * torch.stack([weight.sum().real for weight in self.parameters()]).sum()
        self._train_means.rows += rows
        if not batch_idx:
            self._start_epoch()
        if self._by_hand is not None:
            if means := self._by_hand(self._rows_of(batch)):
                self._train_means.add_means(means, rows)
                return torch.tensor(-means["objective"])
            self._by_hand = None
        with self._noting_calls(batch_idx):
            if self._graphed_step is not None:
                return self._graphed_step(self._rows_of(batch))
            terms = self._terms(batch)
        self._train_means.add_means(terms, rows)
        return -terms["objective"]

    @torch.compiler.disable
    def _start_epoch(self) -> None:
        self._epoch_lr = float(self.trainer.optimizers[0].param_groups[0]["lr"])
        self._hold_frozen_parts()  # a callback may have frozen or released some
        self._by_hand = self._backpropagation() if self._can_skip_autograd() else None

    def _terms(self, batch: Any) -> dict[str, Tensor]:
        """Return the batch's mean of each term."""
        try:
            terms = (
                self.objective(batch)
                if self.whole_batches
                else self.objective(self._rows_of(batch), **self._given(batch))
            )
        except ValueError as error:  # torch's distributions have no error of their own for an invalid value
            if not isinstance(error, LVMError):
                has_overflowed = self.global_step > 0 and str(error).startswith("Expected parameter")
                self._require_finite({}, has_overflowed or "nan" in str(error))
            raise
        terms = terms if isinstance(terms, dict) else {"objective": terms}
        if not isinstance(terms.get("objective"), Tensor):
            raise InputError(f"{self.name}.objective must return a tensor, or a dictionary with one as 'objective'.")
        if terms["objective"].ndim > 1:
            shape = tuple(terms["objective"].shape)
            raise InputError(f"{self.name}.objective gives the shape {shape}; sum it to one value a row, {shape[:1]}.")
        like = terms["objective"]
        terms = {name: torch.as_tensor(term, dtype=like.dtype, device=like.device) for name, term in terms.items()}
        return {name: term.mean() if term.ndim else term for name, term in terms.items()}

    def _whole_step(self, batch: Tensor) -> Tensor:
        optimizer, kind = self.trainer.optimizers[0], self.device.type
        optimizer.zero_grad()
        # A cached cast of the weights would freeze them inside the graph.
        with torch.autocast(kind, torch.bfloat16, self.trainer.precision == "bf16-mixed", cache_enabled=False):
            terms = self._terms(batch)
        with torch.autocast(kind, enabled=False):
            (loss := -terms["objective"]).backward()
            optimizer.step()
        self._train_means.add_means(terms, len(batch))
        return loss.detach()

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if not (self._graphed_step or self._by_hand):
            super().backward(loss, *args, **kwargs)

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: torch.optim.Optimizer) -> None:
        if not (self._graphed_step or self._by_hand):
            optimizer.zero_grad()

    def optimizer_step(  # type: ignore[override]
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Callable[[], Any]
    ) -> None:
        if self._graphed_step is not None:
            optimizer_closure()
            return
        optimizer.step(closure=optimizer_closure)
        if self.device.type == "cpu" and self.global_step % _FLUSH_EVERY == 0:
            optimizers.flush_denormals(optimizer)

    def _require_finite(self, means: dict[str, float], met_nan: bool = False) -> None:
        largest_weight = torch.stack([w.abs().max() for w in self.parameters() if w.numel()]).max().item()
        if not met_nan and math.isfinite(sum(means.values()) + largest_weight):
            return
        if self._is_from_scratch() and self._sample.isnan().any():
            cause = f"The rows have gaps, as NaN, which {self.name}.objective must leave out"
        else:
            lower = "a lower one" if self._make_optimizer else f"lr={min(self.lr / 10, 0.01):g}"
            cause = f"The likely cause is a learning rate that is too high: try {lower}"
        raise DivergedError(
            f"The objective became NaN or infinite in epoch {self.current_epoch + 1}. {cause}. "
            "Otherwise look for extreme values in the data."
        )

    def _has_plain_steps(self) -> bool:
        """Say whether only this package's code runs from one batch's `objective` to the next."""
        return (
            fast_paths.is_built_in(self)
            and fast_paths.is_only_observed(self.trainer)
            and isinstance(self.trainer.strategy, SingleDeviceStrategy)  # DDP wraps the step even on one GPU
            and self.trainer.accumulate_grad_batches == 1
        )

    def _can_capture(self) -> bool:
        return (
            self.cuda_graph
            and self.device.type == "cuda"
            and self._has_plain_steps()
            and not (self._recipe or self.trainer.gradient_clip_val)
            and self.trainer.precision in ("32-true", "bf16-mixed")
        )

    def _can_skip_autograd(self) -> bool:
        is_float32_on_cpu = self.device.type == "cpu" and self.trainer.precision == "32-true"
        return is_float32_on_cpu and self._has_plain_steps() and self._graphed_step is None
