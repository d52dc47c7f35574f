"""A gradient model's optimizer and scheduler, which the user may give as callables."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import BaseFinetuning
from torch.optim import Optimizer, lr_scheduler

from lvm_lightning.core.training import fast_paths, private_api
from lvm_lightning.core.training.own_parts import is_plain
from lvm_lightning.core.training.preparation import has_callback
from lvm_lightning.core.training.steadying import FirstLayers, SpikeClipper
from lvm_lightning.errors import InputError

Factory = Callable[..., Any]


class Pace(NamedTuple):
    """Weights whose learning rate is `factor` times that of the others."""

    weights: list[torch.Tensor]
    factor: float


def given_to(factory: Factory | None) -> dict[str, Any]:
    """Return the named arguments that a config or `functools.partial` has fixed."""
    return factory.keywords if isinstance(factory, partial) else {}


def optimizer_from(factory: Factory, parameters: list[torch.nn.Parameter]) -> Optimizer:
    try:
        optimizer = factory(parameters)
    except (TypeError, ValueError) as error:
        raise InputError(f"optimizer(parameters) failed: {error}.") from error
    if not isinstance(optimizer, Optimizer):
        raise InputError(
            f"optimizer(parameters) gave a {type(optimizer).__name__}. It must give a torch optimizer, as "
            "functools.partial(torch.optim.SGD, lr=0.01) does."
        )
    return optimizer


def schedule_from(factory: Factory, optimizer: Optimizer, monitor: str, steps: Callable[[], int]) -> dict[str, Any]:
    """Return Lightning's description of a schedule. It steps once an epoch, unless its kind is meant for each batch.

    A `OneCycleLR` that is given no length gets the fit's number of `steps`.
    """
    is_cycle = isinstance(factory, partial) and factory.func is lr_scheduler.OneCycleLR
    if is_cycle and not {"total_steps", "epochs", "steps_per_epoch"} & given_to(factory).keys():
        factory = partial(factory, total_steps=steps())
    try:
        made = factory(optimizer)
    except (TypeError, ValueError) as error:
        raise InputError(f"scheduler(optimizer) failed: {error}.") from error
    schedule = made if isinstance(made, dict) else {"scheduler": made}
    if not isinstance(scheduler := schedule.get("scheduler"), lr_scheduler.LRScheduler):
        raise InputError(f"scheduler(optimizer) gave a {type(made).__name__}. It must give a torch scheduler.")
    by_batch = isinstance(scheduler, lr_scheduler.OneCycleLR | lr_scheduler.CyclicLR)
    defaults: dict[str, Any] = {"interval": "step" if by_batch else "epoch"}
    if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):  # an epoch may end without a validation
        defaults |= {"monitor": f"{monitor}/{'loss' if scheduler.mode == 'min' else 'objective'}", "strict": False}
    return defaults | schedule


def recipe(optimizer: Optimizer, schedulers: list[Any]) -> str:
    """Describe the user's choice, so that a resumed fit can refuse another."""

    def call(made: object, settings: dict[str, Any]) -> str:
        given = (f"{key}={v}" for key, v in settings.items() if v and is_plain(v) and key[0] != "_")
        return f"{type(made).__name__}({', '.join(given)})"

    return " with ".join([call(optimizer, optimizer.defaults), *(call(each, each.state_dict()) for each in schedulers)])


@dataclass
class Optimization:
    """Makes a module's optimizer and scheduler: Adam without a schedule, or the user's own."""

    optimizer: Factory | None
    scheduler: Factory | None
    recipe: str | None = None  # it describes the user's, once they are made
    _first_pace: Pace | None = None
    _clipper: SpikeClipper | None = None

    def steady(self, module: Any, first: FirstLayers | None, resumed: dict[str, Any] | None) -> None:
        """Prepare the default optimizer for an encoder. A stored fit goes on as it was."""
        self._first_pace = self._clipper = None
        if first is None or self.optimizer is not None:
            return
        state: Any = {"pace": first.pace(), "usual_norm": 0.0} if resumed is None else resumed.get("steadying")
        if state is None or state["pace"] is None:
            return
        self._first_pace = Pace(first.weights, state["pace"])
        self._clipper = SpikeClipper(torch.tensor(state["usual_norm"], device=module.device))

    def steadying(self) -> dict[str, float] | None:
        """Return what a resumed fit needs of that."""
        if self._first_pace is None or self._clipper is None:
            return None
        return {"pace": self._first_pace.factor, "usual_norm": self._clipper.usual_norm.item()}

    def clip_spike(self, weights: Iterable[torch.Tensor]) -> None:
        if self._clipper is not None:
            self._clipper(weights)

    def configure(self, module: Any, planned_steps: Callable[[], int]) -> Any:
        """Return what Lightning's `configure_optimizers` does."""
        trainer = module.trainer
        adds_groups = has_callback(trainer, BaseFinetuning)  # it gives the optimizer what it unfreezes
        if not (weights := [weight for weight in module.parameters() if weight.requires_grad or not adds_groups]):
            raise InputError(f"{module.name} has no parameters to train; create them in __init__ or in build(shape).")
        optimizer = self._adam(module, weights) if self.optimizer is None else optimizer_from(self.optimizer, weights)
        watched = "val" if trainer.enable_validation else "train"
        schedules = [schedule_from(self.scheduler, optimizer, watched, planned_steps)] if self.scheduler else []
        is_own = self.optimizer or self.scheduler
        self.recipe = recipe(optimizer, [each["scheduler"] for each in schedules]) if is_own else None
        return ([optimizer], schedules) if schedules else optimizer

    def _adam(self, module: Any, weights: list[torch.nn.Parameter]) -> Optimizer:
        """The fused kernel takes every weight for a dense block of real numbers, as only the built-in ones must be."""
        # Lightning refuses to clip scaled gradients for a fused optimizer.
        clips_scaled = bool(module.trainer.gradient_clip_val) and "mixed" in module.trainer.precision
        is_fused = fast_paths.is_built_in(module) and not clips_scaled
        adam = torch.optim.Adam(self._groups(module, weights), module.lr, fused=is_fused)
        adam.register_load_state_dict_pre_hook(partial(_with_kernel, fused=is_fused))
        if is_fused and module.device.type == "cpu":
            private_api.bypass_adam_checks(adam)
        return adam

    def _groups(self, module: Any, weights: list[torch.nn.Parameter]) -> list[dict[str, Any]]:
        """A user's own scheduler is written for one group."""
        groups: list[dict[str, Any]] = []
        plain, paces = weights, module._paces()
        if self._first_pace is not None and self._first_pace.factor < 1:
            paces = [*paces, self._first_pace]
        for pace in () if self.scheduler else paces:
            chosen = set(pace.weights)
            own, others = [w for w in plain if w in chosen], [w for w in plain if w not in chosen]
            if own and others:
                plain, groups = others, [*groups, {"params": own, "lr": pace.factor * module.lr}]
        return [{"params": plain}, *groups]


def _with_kernel(optimizer: Optimizer, stored: dict[str, Any], fused: bool) -> dict[str, Any]:
    """Return a checkpoint's Adam with this fit's choice of kernel, which is no part of its state."""
    return stored | {"param_groups": [group | {"fused": fused} for group in stored["param_groups"]]}


def flush_denormals(optimizer: Optimizer) -> None:
    """Moments of idle weights decay into denormals, which slow a CPU severalfold.

    torch's own flush mode would do, but it is global state and reaches only the calling thread.
    """
    for state in optimizer.state.values():
        for moment in map(state.get, ("exp_avg", "exp_avg_sq", "square_avg", "momentum_buffer")):
            if moment is not None and moment.is_floating_point() and not moment.is_sparse:
                moment.copy_(F.hardshrink(moment, 1e-30))
