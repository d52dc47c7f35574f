"""When a gradient model may take a shortcut. None is taken where a user's code could notice it."""

from typing import Any

from lightning.pytorch import callbacks
from torch import nn

from lvm_lightning._docstrings import is_ours
from lvm_lightning.core.training.internals import is_hooked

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
