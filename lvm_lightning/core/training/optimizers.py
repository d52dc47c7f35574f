"""A gradient model's optimizer and scheduler, which the user may give as callables."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.optim import Optimizer, lr_scheduler

from lvm_lightning.core.training.own_parts import is_plain
from lvm_lightning.errors import InputError

Factory = Callable[..., Any]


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


def with_kernel(optimizer: Optimizer, stored: dict[str, Any], fused: bool) -> dict[str, Any]:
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
