"""The base of models that are trained by gradient steps on mini-batches. A model gives only `objective`."""

import math
from functools import partial
from typing import Any, ClassVar, Literal

import torch
from lightning.pytorch.callbacks import BaseFinetuning, ModelPruning, StochasticWeightAveraging
from lightning.pytorch.strategies import DDPStrategy
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from lvm_lightning._options import checked
from lvm_lightning.core.training import checkpoints, fast_paths, internals, optimizers
from lvm_lightning.core.training.cuda_graph import GraphedStep
from lvm_lightning.core.training.means import Tally, prefixed
from lvm_lightning.core.training.optimizers import Factory
from lvm_lightning.core.training.plateau import Plateau, has_annealed
from lvm_lightning.core.training.steps import SteppingModule
from lvm_lightning.data.schema import Needs
from lvm_lightning.errors import InputError

Patience = PositiveInt | Literal["auto"] | None


class GradientModule(SteppingModule):
    """The base of a model that maximizes `objective`, watched on the validation rows or else the training rows.

    The learning rate halves after each third of `patience` epochs without progress. After all of them the fit
    has converged, and it ends with its best weights. Your own schedule converges if it ends near 0 on a level curve.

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
    _shuffles = True
    _free_on_resume: ClassVar[tuple[str, ...]] = ("patience", "cuda_graph", "optimizer", "scheduler")
    _free_on_load: ClassVar[tuple[str, ...]] = ("lr",)
    _trains_on = True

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
        self._make_optimizer, self._make_scheduler = optimizer, scheduler
        self._plateau = Plateau()
        self._checked: dict[str, float] = {}  # the epoch's latest validation scores
        self._averaged: dict[str, Tensor] = {}  # the weights that a callback put in for the validation
        self._resumed: dict[str, Any] | None = None
        self._frozen: set[Tensor] = set()  # weights that are trainable only while DDP is set up

    def _logged_settings(self) -> dict[str, float]:
        """Return what a schedule has set for this epoch, beside the learning rate."""
        return {}

    def _epoch_scores(self) -> dict[str, float]:
        """Return exact "train/..." figures at an epoch's end, to replace the means over its batches."""
        return {}

    def _objective_is_final(self) -> bool:
        """Say whether epochs can be compared, which they cannot while a schedule still changes the objective."""
        return True

    def _quicker_parameters(self) -> tuple[list[Tensor], float]:
        """Return the parameters that the default optimizer moves at a multiple of `lr`, and that multiple."""
        return [], 1.0

    def _default_batch_size(self, n_rows: int, width: int) -> int:
        return min(128, max(16, n_rows // 10))

    def _auto_patience(self) -> int:
        """Return a patience of about 500 steps. An epoch of a small table is too noisy to show progress."""
        return min(50, max(10, math.ceil(500 / self.trainer.num_training_batches)))

    def _patience(self) -> int | None:
        return self._auto_patience() if self.patience == "auto" else self.patience

    def _idle_options(self) -> dict[str, str]:
        is_used = self._make_optimizer is None or optimizers.given_to(self._make_optimizer).get("lr") == self.lr
        return {} if is_used else {"lr": "without your own optimizer"}

    def setup(self, stage: str) -> None:
        """DDP averages only the gradients of weights that are trainable when it starts, and expects all of those."""
        super().setup(stage)
        if stage == "fit" and isinstance(self.trainer.strategy, DDPStrategy):
            if not (fast_paths.is_built_in(self) and fast_paths.is_only_observed(self.trainer)):
                internals.allow_unused_parameters(self.trainer.strategy)
            if self._has_callback(BaseFinetuning):
                self._frozen = {weight.requires_grad_() for weight in self.parameters() if not weight.requires_grad}

    def configure_optimizers(self) -> Any:
        while self._frozen:
            self._frozen.pop().requires_grad_(False)
        adds_groups = self._has_callback(BaseFinetuning)  # it gives the optimizer what it unfreezes
        if not (weights := [weight for weight in self.parameters() if weight.requires_grad or not adds_groups]):
            raise InputError(f"{self.name} has no parameters to train; create them in __init__ or in build(shape).")
        if self._make_optimizer is None:
            optimizer: Any = self._adam(weights)
        else:
            optimizer = optimizers.optimizer_from(self._make_optimizer, weights)
        watched = "val" if self.trainer.enable_validation else "train"
        own = self._make_scheduler
        schedules = [optimizers.schedule_from(own, optimizer, watched, self._planned_steps)] if own else []
        is_own = self._make_optimizer or self._make_scheduler
        self._recipe = optimizers.recipe(optimizer, [each["scheduler"] for each in schedules]) if is_own else None
        if self._resumed is not None and (earlier := self._resumed.get("recipe")) != self._recipe:
            raise InputError(
                f"{self.trainer.ckpt_path} was trained by {earlier or 'the default optimizer'}, and not by "
                f"{self._recipe or 'the default one'}; resume it with that."
            )
        return ([optimizer], schedules) if schedules else optimizer

    def _adam(self, weights: list[torch.nn.Parameter]) -> torch.optim.Adam:
        """The fused kernel takes every weight for a dense block of real numbers, as only the built-in ones must be."""
        is_fused = fast_paths.is_built_in(self) and not self._clips_scaled_gradients()
        adam = torch.optim.Adam(self._groups_of(weights), self.lr, fused=is_fused)
        adam.register_load_state_dict_pre_hook(partial(optimizers.with_kernel, fused=is_fused))
        if is_fused and self.device.type == "cpu":
            internals.quicken(adam)
        return adam

    def _groups_of(self, weights: list[torch.nn.Parameter]) -> list[dict[str, Any]]:
        """A user's own scheduler is written for one group."""
        quicker, pace = self._quicker_parameters()
        chosen = set() if self._make_scheduler else set(quicker)
        plain, quick = [w for w in weights if w not in chosen], [w for w in weights if w in chosen]
        if not (plain and quick):
            return [{"params": weights}]
        return [{"params": plain}, {"params": quick, "lr": pace * self.lr}]

    def _planned_steps(self) -> int:
        self._restore_generators()  # counting starts the DataLoader
        if not 0 < (steps := self.trainer.estimated_stepping_batches) < math.inf:
            raise InputError("OneCycleLR needs to know when the fit ends; set max_steps, or give it total_steps.")
        return int(steps)

    def _clips_scaled_gradients(self) -> bool:
        """Say whether gradients are both scaled and clipped, which Lightning refuses with a fused optimizer."""
        return bool(self.trainer.gradient_clip_val) and "mixed" in self.trainer.precision

    # An epoch

    def validation_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        if not (batch_idx or dataloader_idx) and self._averages_weights():
            self._averaged = self._copy_of_weights()
        if rows := len(self._rows_of(batch)):
            self._tallies[dataloader_idx].rows += rows
            self._tallies[dataloader_idx].add_means(self._terms(batch), rows)

    def _copy_of_weights(self) -> dict[str, Tensor]:
        with torch.inference_mode(False):
            return {key: value.clone() for key, value in self.state_dict().items()}

    def on_validation_epoch_end(self) -> None:
        means = {key: v for suffix, own in self._pop_tallies() for key, v in prefixed("val", own, suffix).items()}
        if self.trainer.state.fn != "fit" or self.trainer.sanity_checking:
            self.log_dict(means, add_dataloader_idx=False)
            return
        self._require_finite(means)
        self._report("val", means)
        self._checked = means
        if self._is_judged():
            weights = self._averaged.copy if self._averages_weights() else self._copy_of_weights
            self._plateau.check(means["val/objective"], self.current_epoch, dict if self._is_led() else weights)

    def on_train_epoch_end(self) -> None:
        super().on_train_epoch_end()
        means = prefixed("train", self._train_means.pop(self._gathered)) | self._epoch_scores()
        self._require_finite(means)
        if self._is_judged():
            self._end_judged_epoch(None if self.trainer.enable_validation else means.get("train/objective"))
        means["lr"] = self._epoch_lr if self._make_scheduler else self.trainer.optimizers[0].param_groups[0]["lr"]
        self._add_to_history(self._checked | means)
        self.converged = self.converged or self._has_annealed()
        self._report("train", means | self._logged_settings())
        self._checked = {}

    def _has_annealed(self) -> bool:
        """Say whether a user's own schedule has just ended as planned: at a rate near 0, on a curve that is level."""
        trainer = self.trainer
        is_last = self.current_epoch + 1 == trainer.max_epochs or self.global_step == trainer.max_steps
        if not (self._make_scheduler and is_last):
            return False
        curve = self.history.get("val/objective") or self.history.get("train/objective", [])
        return has_annealed(curve, [*self.history["lr"], float(trainer.optimizers[0].param_groups[0]["lr"])])

    def _report(self, part: str, figures: dict[str, float]) -> None:
        self._announce(figures | {"epoch": self.current_epoch}, self.global_step)
        if f"{part}/objective" in figures:  # for schedulers and callbacks, which expect to minimize
            self.trainer.callback_metrics[f"{part}/loss"] = -self.trainer.callback_metrics[f"{part}/objective"]

    def _is_judged(self) -> bool:
        return self.patience is not None and self._objective_is_final()

    def _is_led(self) -> bool:
        """Say whether a callback's schedule leads to the final weights, which stopping or going back would undo."""
        return self._has_callback(StochasticWeightAveraging | ModelPruning)

    def _end_judged_epoch(self, training_score: float | None) -> None:
        """Count the epoch, and judge it if it had a score. The training score stands in where nothing is validated."""
        if training_score is not None:
            weights = dict if self._averages_weights() or self._is_led() else self._copy_of_weights
            self._plateau.check(training_score, self.current_epoch, weights)
        self._plateau.end_epoch()
        if self._checked or training_score is not None:
            self._judge()

    def _judge(self) -> None:
        """At the end of an epoch that had a score, stop or lower the learning rate if there has been no progress."""
        patience, interval = self._patience() or 0, self.trainer.check_val_every_n_epoch or 1
        if self._is_led():
            self.converged = self._plateau.stale_epochs >= patience
        elif self._plateau.stale_epochs >= patience:
            self.converged = self.trainer.should_stop = True
        elif self._make_scheduler is None and self._plateau.has_passed_a_third(patience, interval):
            for group in self.trainer.optimizers[0].param_groups:
                group["lr"] /= 2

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
        self._train_means, self._plateau, self.converged, self.notes = Tally(), Plateau(), False, []
        self._checked = {}
        if not self.training:  # else its parts keep the modes that the user gave them
            self.train()
        if self._resumed is not None:
            self._resume(self._resumed)
        if self._can_capture() and not self.schema.conditions:  # a graph's one input is the rows
            self._graphed_step = GraphedStep(self._whole_step, self.trainer.optimizers[0])

    def on_fit_end(self) -> None:
        if self._graphed_step is not None and self._graphed_step.failure:
            self.notes.append(f"The step ran without a CUDA graph: {self._graphed_step.failure}")
        if self._resumed is not None:  # no epoch was left to run
            self._plateau = Plateau(**self._resumed["plateau"])
        if self._plateau.best_weights:
            self.load_state_dict(self._plateau.best_weights)
        if (
            self._is_from_scratch() and not self._is_led() and (scores := self.history.get("val/objective"))
        ):  # for its run's metrics
            kept = scores.index(max(scores)) if self._plateau.best_weights else -1
            logged = (key for key in self.history if key.startswith("val/") and key != "val/log_likelihood")
            self.fit_statistics = {key: self.history[key][kept] for key in logged}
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
            "recipe": self._recipe,
            "cpu_generator": torch.get_rng_state(),
            "cuda_generator": torch.cuda.get_rng_state(self.device) if self.device.type == "cuda" else None,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if self._is_fitting():
            self._resumed = checkpoint[checkpoints.KEY].get("resume")

    def _resume(self, state: dict[str, Any]) -> None:
        self._plateau, self._resumed = Plateau(**state["plateau"]), None
        if self._is_led():
            self._plateau.best_weights = {}
        elif self._plateau.stale_epochs >= (self._patience() or math.inf):
            self.converged = self.trainer.should_stop = True
