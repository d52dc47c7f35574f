"""The base of models that are trained by gradient steps on mini-batches. A model gives only `objective`."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Literal, Self

import torch
from lightning.pytorch.callbacks import BaseFinetuning, ModelPruning, StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.strategies import DDPStrategy
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from lvm_lightning._options import checked
from lvm_lightning.core.training import checkpoints, fast_paths, optimizers, own_parts, private_api, steps
from lvm_lightning.core.training.base import LatentModule
from lvm_lightning.core.training.cuda_graph import GraphedStep
from lvm_lightning.core.training.global_state import evaluating
from lvm_lightning.core.training.means import RowMeans, add_to_history, announce, prefixed
from lvm_lightning.core.training.optimizers import Factory
from lvm_lightning.core.training.plateau import Plateau, has_annealed, is_collapse
from lvm_lightning.core.training.preparation import has_callback
from lvm_lightning.core.training.steadying import FirstLayers, rows_for_pace
from lvm_lightning.data.schema import Needs
from lvm_lightning.errors import InputError

Patience = PositiveInt | Literal["auto"] | None

_FLUSH_EVERY = 100  # steps; in as many, a moment of 1e-30 cannot decay to a denormal


class GradientModule(LatentModule):
    """The base of a model that maximizes `objective`, watched on the validation rows or else the training rows.

    The learning rate halves after each third of `patience` epochs without progress. After all of them the fit
    has converged, and it ends with its best weights. A fit whose training objective collapses goes back to those, at a
    quarter of the rate. Your own schedule converges if it ends near 0 on a level curve.

    Parameters
    ----------
    lr : float
        Adam's learning rate. It halves after each third of `patience` without progress.
    patience : int, "auto" or None
        The number of epochs without progress after which the fit ends with its best weights. "auto" chooses it from
        the data, and None never stops early.
    cuda_graph : bool
        Whether a step on CUDA is replayed as one graph. That is never done beside your own parts, hooks or callbacks.
    optimizer : callable or None
        Your own optimizer in place of Adam, called as `optimizer(parameters)`.
    scheduler : callable or None
        Your own schedule in place of the halving, called as `scheduler(optimizer)`.

    Examples
    --------
    >>> import lightning, torch
    >>> class Mean(GradientModule):
    ...     def build(self, shape):
    ...         self.mean = torch.nn.Parameter(torch.zeros(shape))
    ...     def objective(self, x):
    ...         return torch.distributions.Normal(self.mean, 1).log_prob(x).sum(1)
    >>> rows, module = torch.tensor([[1.0], [5.0]]), Mean(lr=0.3)
    >>> lightning.Trainer(max_epochs=99, barebones=True).fit(module, torch.utils.data.DataLoader(rows, 2))
    >>> round(module.mean.item())
    3
    """

    needs = Needs(val_fraction=0.1)
    log_likelihood_kind: ClassVar[Literal["exact", "lower bound", "importance estimate"]] = "lower bound"
    uses_minibatches = True
    _free_on_resume: ClassVar[tuple[str, ...]] = ("patience", "cuda_graph", "optimizer", "scheduler")
    _free_on_load: ClassVar[tuple[str, ...]] = ("lr",)

    @checked
    def __init__(
        self,
        lr: PositiveFloat = 1e-3,
        patience: Patience = "auto",
        cuda_graph: bool = False,
        optimizer: Factory | None = None,
        scheduler: Factory | None = None,
    ) -> None:
        super().__init__()
        self.lr, self.patience, self.cuda_graph = lr, patience, cuda_graph
        self._optimization = optimizers.Optimization(optimizer, scheduler)
        self._train_means, self._frozen_parts = RowMeans(), steps.FrozenParts()
        self._graphed_step: GraphedStep | None = None
        self._by_hand: steps.Backpropagation | None = None
        self._epoch_lr = 0.0
        self._plateau = Plateau()
        self._checked: dict[str, float] = {}  # the epoch's latest validation scores
        self._averaged: dict[str, Tensor] = {}  # the weights that a callback put in for the validation
        self._resumed: dict[str, Any] | None = None
        self._frozen: set[Tensor] = set()  # weights that are trainable only while DDP is set up

    def objective(self, x: Any) -> Tensor | dict[str, Tensor]:
        """Return what is to be maximized, for each row or as the batch's mean.

        A dictionary has it as "objective", beside anything else to log.
        """
        raise NotImplementedError(f"{self.name} needs a method objective(x).")

    def _backpropagation(self) -> steps.Backpropagation | None:
        """Return a faster way than autograd to the gradient of `objective`, if the model's parts allow one."""
        return None

    def _logged_settings(self) -> dict[str, float]:
        """Return what a schedule has set for this epoch, beside the learning rate."""
        return {}

    def _epoch_scores(self) -> dict[str, float]:
        """Return exact "train/..." figures at an epoch's end, to replace the means over its batches."""
        return {}

    def _objective_is_final(self) -> bool:
        """Say whether epochs can be compared, which they cannot while a schedule still changes the objective."""
        return True

    def _paces(self) -> list[optimizers.Pace]:
        """Return the parameters that the default optimizer moves at a multiple of `lr`."""
        return []

    def _first_layers(self, rows: Tensor) -> FirstLayers | None:
        """Return those of an encoder. The default optimizer then takes care to stay steady."""
        return None

    def _default_batch_size(self, n_rows: int, width: int) -> int:
        return min(128, max(16, n_rows // 10))

    def _auto_patience(self) -> int:
        """Return a patience of about 500 steps. An epoch of a small table is too noisy to show progress."""
        return min(50, max(10, math.ceil(500 / self.trainer.num_training_batches)))

    def _least_progress(self) -> float:
        """Return the rise of the objective, in nats per row, that counts as progress."""
        return 1e-3

    def _patience(self) -> int | None:
        return self._auto_patience() if self.patience == "auto" else self.patience

    def _idle_options(self) -> dict[str, str]:
        is_used = (
            self._optimization.optimizer is None
            or optimizers.given_to(self._optimization.optimizer).get("lr") == self.lr
        )
        return {} if is_used else {"lr": "without your own optimizer"}

    def setup(self, stage: str) -> None:
        """DDP averages only the gradients of weights that are trainable when it starts, and expects all of those."""
        super().setup(stage)
        if stage == "fit" and isinstance(self.trainer.strategy, DDPStrategy):
            if not (fast_paths.is_built_in(self) and fast_paths.is_only_observed(self.trainer)):
                private_api.allow_unused_parameters(self.trainer.strategy)
            if has_callback(self.trainer, BaseFinetuning):
                self._frozen = {weight.requires_grad_() for weight in self.parameters() if not weight.requires_grad}

    def configure_optimizers(self) -> Any:
        while self._frozen:
            self._frozen.pop().requires_grad_(False)
        with evaluating(self):
            first = self._first_layers(rows_for_pace(self._sample).to(self.device))
        self._optimization.steady(self, first, self._resumed)
        configured, recipe = self._optimization.configure(self, self._planned_steps), self._optimization.recipe
        if self._resumed is not None and (earlier := self._resumed["recipe"]) != recipe:
            raise InputError(
                f"{self.trainer.ckpt_path} was trained by {earlier or 'the default optimizer'}, and not by "
                f"{recipe or 'the default one'}; resume it with that."
            )
        return configured

    def _planned_steps(self) -> int:
        self._restore_generators()  # counting starts the DataLoader
        if not 0 < (count := self.trainer.estimated_stepping_batches) < math.inf:
            raise InputError("OneCycleLR needs to know when the fit ends; set max_steps, or give it total_steps.")
        return int(count)

    # A step

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self._frozen_parts.hold(self)
        return self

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
        with own_parts.noting_first_calls(self, batch_idx):
            if self._graphed_step is not None:
                return self._graphed_step(self._rows_of(batch))
            terms = steps.terms_of(self, batch)
        self._train_means.add_means(terms, rows)
        return -terms["objective"]

    @torch.compiler.disable
    def _start_epoch(self) -> None:
        self._epoch_lr = float(self.trainer.optimizers[0].param_groups[0]["lr"])
        self._frozen_parts.hold(self)  # a callback may have frozen or released some
        self._by_hand = self._backpropagation() if self._can_skip_autograd() else None

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if not (self._graphed_step or self._by_hand):
            super().backward(loss, *args, **kwargs)

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: torch.optim.Optimizer) -> None:
        if not (self._graphed_step or self._by_hand):
            optimizer.zero_grad()

    def configure_gradient_clipping(self, optimizer: Any, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        super().configure_gradient_clipping(optimizer, *args, **kwargs)
        if not self.trainer.gradient_clip_val:  # which is the user's own choice
            self._optimization.clip_spike(self.parameters())

    def optimizer_step(  # type: ignore[override]
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Callable[[], Any]
    ) -> None:
        if self._graphed_step is not None:
            optimizer_closure()
            return
        optimizer.step(closure=optimizer_closure)
        if self.device.type == "cpu" and self.global_step % _FLUSH_EVERY == 0:
            optimizers.flush_denormals(optimizer)

    def _can_capture(self) -> bool:
        return (
            self.cuda_graph
            and self.device.type == "cuda"
            and fast_paths.has_plain_steps(self)
            and not (self._optimization.recipe or self.trainer.gradient_clip_val)
            and self.trainer.precision in ("32-true", "bf16-mixed")
        )

    def _can_skip_autograd(self) -> bool:
        is_float32_on_cpu = self.device.type == "cpu" and self.trainer.precision == "32-true"
        return is_float32_on_cpu and fast_paths.has_plain_steps(self) and self._graphed_step is None

    # An epoch

    def validation_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        if not (batch_idx or dataloader_idx) and has_callback(self.trainer, WeightAveraging):
            self._averaged = self._copy_of_weights()
        if rows := len(self._rows_of(batch)):
            self._loader_means[dataloader_idx].rows += rows
            self._loader_means[dataloader_idx].add_means(steps.terms_of(self, batch), rows)

    def _copy_of_weights(self) -> dict[str, Tensor]:
        with torch.inference_mode(False):
            return {key: value.clone() for key, value in self.state_dict().items()}

    def on_validation_epoch_end(self) -> None:
        means = {
            key: v
            for suffix, own in self._loader_means.pop_all(self.trainer)
            for key, v in prefixed("val", own, suffix).items()
        }
        if self.trainer.state.fn != "fit" or self.trainer.sanity_checking:
            self.log_dict(means, add_dataloader_idx=False)
            return
        steps.require_finite(self, means)
        self._report("val", means)
        self._checked = means
        if self._is_judged():
            weights = self._averaged.copy if has_callback(self.trainer, WeightAveraging) else self._copy_of_weights
            weights = dict if self._is_led() else weights
            self._plateau.check(means["val/objective"], self.current_epoch, weights, self._least_progress())

    def on_train_epoch_end(self) -> None:
        super().on_train_epoch_end()
        means = prefixed("train", self._train_means.pop(self.trainer)) | self._epoch_scores()
        steps.require_finite(self, means)
        if self._is_judged():
            self._end_judged_epoch(means.get("train/objective"))
        means["lr"] = (
            self._epoch_lr if self._optimization.scheduler else self.trainer.optimizers[0].param_groups[0]["lr"]
        )
        add_to_history(self, self._checked | means)
        self.converged = self.converged or self._has_annealed()
        self._report("train", means | self._logged_settings())
        self._logged.end_epoch(
            self.trainer, not self._plateau.best_weights or self._plateau.best_epoch == self.current_epoch
        )
        self._checked = {}

    def _has_annealed(self) -> bool:
        """Say whether a user's own schedule has just ended as planned: at a rate near 0, on a curve that is level."""
        trainer = self.trainer
        is_last = self.current_epoch + 1 == trainer.max_epochs or self.global_step == trainer.max_steps
        if not (self._optimization.scheduler and is_last):
            return False
        curve = self.history.get("val/objective") or self.history.get("train/objective", [])
        return has_annealed(curve, [*self.history["lr"], float(trainer.optimizers[0].param_groups[0]["lr"])])

    def _report(self, part: str, figures: dict[str, float]) -> None:
        announce(self, figures | {"epoch": self.current_epoch}, self.global_step)
        if f"{part}/objective" in figures:  # for schedulers and callbacks, which expect to minimize
            self.trainer.callback_metrics[f"{part}/loss"] = -self.trainer.callback_metrics[f"{part}/objective"]

    def _is_judged(self) -> bool:
        return self.patience is not None and self._objective_is_final()

    def _is_led(self) -> bool:
        """Say whether a callback's schedule leads to the final weights, which stopping or going back would undo."""
        return has_callback(self.trainer, StochasticWeightAveraging | ModelPruning)

    def _end_judged_epoch(self, training_score: float | None) -> None:
        """Count the epoch, and judge it if it had a score. The training score stands in where nothing is validated."""
        is_scored = bool(self._checked)
        if training_score is not None and not self.trainer.enable_validation:
            weights = dict if has_callback(self.trainer, WeightAveraging) or self._is_led() else self._copy_of_weights
            self._plateau.check(training_score, self.current_epoch, weights, self._least_progress())
            is_scored = True
        self._plateau.end_epoch()
        if is_scored:
            curve = [] if training_score is None else [*self.history.get("train/objective", ()), training_score]
            self._judge(is_collapse(curve, self.current_epoch - self._plateau.best_epoch))

    def _judge(self, has_collapsed: bool) -> None:
        """At the end of an epoch that had a score, stop or lower the learning rate if there has been no progress."""
        patience, interval = self._patience() or 0, self.trainer.check_val_every_n_epoch or 1
        is_stale, is_due = self._plateau.stale_epochs >= patience, self._plateau.has_passed_a_third(patience, interval)
        if self._is_led():
            self.converged = is_stale
        elif has_collapsed and (is_due or is_stale) and self._can_go_back():
            self._go_back()
        elif is_stale:
            self._stop(has_collapsed)
        elif is_due and self._optimization.scheduler is None:
            self._lower_rate(2)

    def _stop(self, has_collapsed: bool) -> None:
        self.converged, self.trainer.should_stop = not has_collapsed, True
        if has_collapsed:
            self.notes.append(
                f"The training objective collapsed after epoch {self._plateau.best_epoch + 1}, whose weights are kept. "
                "Fit again with a lower learning rate."
            )

    def _lower_rate(self, factor: float) -> None:
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] /= factor

    def _can_go_back(self) -> bool:
        is_ours = not (self._optimization.recipe or has_callback(self.trainer, WeightAveraging))
        return is_ours and self.trainer.optimizers[0].param_groups[0]["lr"] > self.lr / 100

    def _go_back(self) -> None:
        """Start again from the best weights, with shorter steps. All changes are in place, for a CUDA graph's sake."""
        self.load_state_dict(self._plateau.best_weights)
        for state in self.trainer.optimizers[0].state.values():
            for moment in state.values():
                moment.zero_()
        self._lower_rate(4)
        self._plateau.stale_epochs = 0

    # A fit

    def on_fit_start(self) -> None:
        super().on_fit_start()
        self._restore_generators()

    def _restore_generators(self) -> None:
        """Give a resumed fit its generators, once, and before a DataLoader draws its seed."""
        if self._resumed is not None and self._resumed["cpu_generator"] is not None:
            torch.set_rng_state(self._resumed["cpu_generator"].cpu())
            self._resumed = self._resumed | {"cpu_generator": None}
            if self.device.type == "cuda" and self._resumed["cuda_generator"] is not None:
                torch.cuda.set_rng_state(self._resumed["cuda_generator"].cpu(), self.device)

    def on_train_start(self) -> None:
        self._train_means, self._plateau, self.converged, self.notes = RowMeans(), Plateau(), False, []
        self._checked = {}
        if not self.training:  # else its parts keep the modes that the user gave them
            self.train()
        if self._resumed is not None:
            self._resume(self._resumed)
        if self._can_capture() and not self.schema.conditions:  # a graph's one input is the rows
            self._graphed_step = steps.graphed(self)

    def on_fit_end(self) -> None:
        if self._graphed_step is not None and self._graphed_step.failure:
            self.notes.append(f"The step ran without a CUDA graph: {self._graphed_step.failure}")
        if self._resumed is not None:  # no epoch was left to run
            self._plateau = Plateau(**self._resumed["plateau"])
        if self._plateau.best_weights:
            self.load_state_dict(self._plateau.best_weights)
        self._graphed_step, self._by_hand, self._resumed, self._averaged = None, None, None, {}
        self._finish()
        self.eval()

    def _end_early(self, resume: dict[str, Any]) -> None:
        """Short of convergence, the weights stay those of the epoch that was chosen."""
        if self.converged and resume["plateau"]["best_weights"]:
            self.load_state_dict(resume["plateau"]["best_weights"])
        self.notes = []
        self._finish()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[checkpoints.KEY]["resume"] = {
            "plateau": vars(self._plateau),
            "recipe": self._optimization.recipe,
            "steadying": self._optimization.steadying(),
            "cpu_generator": torch.get_rng_state(),
            "cuda_generator": torch.cuda.get_rng_state(self.device) if self.device.type == "cuda" else None,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if private_api.is_fitting(self):
            self._resumed = checkpoint[checkpoints.KEY].get("resume")

    def _resume(self, state: dict[str, Any]) -> None:
        self._plateau, self._resumed = Plateau(**state["plateau"]), None
        if self._is_led():
            self._plateau.best_weights = {}
        elif self._plateau.stale_epochs >= (self._patience() or math.inf):
            since_best = self.current_epoch - 1 - self._plateau.best_epoch
            self._stop(is_collapse(self.history.get("train/objective", []), since_best))
