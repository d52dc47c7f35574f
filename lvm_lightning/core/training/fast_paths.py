"""When a gradient model may take a shortcut. None is taken where a user's code could notice it."""

from typing import Any

from lightning.pytorch import callbacks
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn

from lvm_lightning._docstrings import is_ours
from lvm_lightning.core.training.private_api import is_hooked

_STEP_METHODS = {"forward", "objective", "training_step"}
# These read a fit's progress, and change neither the weights nor the steps.
_OBSERVERS = {
    callbacks.DeviceStatsMonitor,
    callbacks.EarlyStopping,
    callbacks.LearningRateMonitor,
    callbacks.ModelCheckpoint,
    callbacks.ModelSummary,
    callbacks.OnExceptionCheckpoint,
    callbacks.RichModelSummary,
    callbacks.RichProgressBar,
    callbacks.Timer,
    callbacks.TQDMProgressBar,
}


def is_built_in(module: Any) -> bool:
    """Say whether a model is as this package builds it: no subclass, own part, hook or unusual weight."""
    return (
        is_ours(type(module))
        and not module._own_parts()
        and all(map(_is_built_in_layer, module.modules()))
        and all(weight.is_contiguous() and weight.is_floating_point() for weight in module.parameters())
        and not is_hooked(module)
    )


def _is_built_in_layer(layer: nn.Module) -> bool:
    is_known = is_ours(type(layer)) or type(layer).__module__.startswith("torch.nn.modules.")
    return is_known and not _STEP_METHODS & vars(layer).keys()


def is_only_observed(trainer: Any) -> bool:
    """Say whether no callback can change the model or its steps during the fit."""
    return all(type(callback) in _OBSERVERS or is_ours(type(callback)) for callback in trainer.callbacks)


def has_plain_steps(module: Any) -> bool:
    """Say whether only this package's code runs from one batch's `objective` to the next."""
    return (
        is_built_in(module)
        and is_only_observed(module.trainer)
        and isinstance(module.trainer.strategy, SingleDeviceStrategy)  # DDP wraps the step even on one GPU
        and module.trainer.accumulate_grad_batches == 1
    )
