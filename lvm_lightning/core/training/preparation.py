"""What happens to a module before a Trainer runs it: it is checked, sized from the data and given its start."""

import inspect
from typing import Any

import lightning
from lightning.pytorch import callbacks

from lvm_lightning._docstrings import is_ours
from lvm_lightning.core import abilities
from lvm_lightning.core.training import own_models, private_api
from lvm_lightning.core.training.global_state import evaluating
from lvm_lightning.data.batches import Batches
from lvm_lightning.errors import InputError

# These callbacks copy or change the weights, which they look for when they are set up.
ON_WEIGHTS = (
    callbacks.BaseFinetuning | callbacks.ModelPruning | callbacks.StochasticWeightAveraging | callbacks.WeightAveraging
)


def has_callback(trainer: Any, kind: Any) -> bool:
    return any(isinstance(callback, kind) for callback in trainer.callbacks)


def prepare(module: Any, stage: str) -> None:
    trainer = module.trainer
    if trainer.strategy.root_device.type == "mps":
        raise InputError(
            f"{module.name} computes in float64, which Apple's GPU (MPS) lacks; give the Trainer accelerator='cpu'."
        )
    if (precision := trainer.precision).endswith("16-true"):
        raise InputError(
            f"precision={precision} would round the rows and parameters to a few digits; use bf16-mixed or 32-true."
        )
    if stage != "fit":
        return
    require_processes(module, trainer.world_size)
    loader = private_api.training_loader(trainer)
    schema, rows = module._prepared or module._look_at(loader)
    if trainer.world_size > 1 and not isinstance(loader, Batches):  # all must start from the same rows
        schema, rows = trainer.strategy.broadcast((schema, rows.cpu()))
    module._sample = rows.cpu()
    is_new = not (module.uses_minibatches and hasattr(module, "schema"))  # a network trains on from where it is
    try:
        if is_new:
            module._build_and_initialize(schema, module._sample)
        own_models.require_conditions(module)
        with evaluating(module):
            if isinstance(module, abilities.PreparesEachFit):
                module._prepare_fit(rows.cpu())
    except InputError:
        if is_new and hasattr(module, "schema"):  # a model may refuse before it has one
            del module.schema
        raise


def require_processes(module: Any, count: int) -> None:
    """Series can be shared out, and other rows that a model holds cannot."""
    if count > 1 and module.needs.all_rows and not module.needs.time:
        raise InputError(f"{module.name} needs all rows in one process, so it cannot be spread; use one device.")


def refuse_idle_options(module: Any) -> None:
    defaults = inspect.signature(next(filter(is_ours, type(module).__mro__))).parameters
    for name, setting in module._idle_options().items() if isinstance(module, abilities.HasIdleOptions) else ():
        if name in defaults and module.hparams.get(name, defaults[name].default) != defaults[name].default:
            raise InputError(f"{name}={module.hparams[name]} applies only {setting}; leave it out.")


class BuildFirst(lightning.Callback):
    """Callbacks are set up before the module, and one that copies or freezes it must find its parameters."""

    def setup(self, trainer: lightning.Trainer, pl_module: Any, stage: str) -> None:
        # A subclass's own `setup` may have to come first, so then this is done only where it must be.
        is_plain = is_ours(type(pl_module).setup)
        if getattr(pl_module, "uses_minibatches", False) and (is_plain or has_callback(trainer, ON_WEIGHTS)):
            prepare(pl_module, stage)
            pl_module._is_prepared = True
            pl_module.to(trainer.strategy.root_device)  # an average of the weights stays where it finds them
