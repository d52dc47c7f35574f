"""The one way to fit a module on prepared data."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from pydantic import PositiveInt

from lvm_lightning._docstrings import is_ours
from lvm_lightning._launch import DDP, is_spread
from lvm_lightning._options import Seed, checked
from lvm_lightning._signals import handlers_restored
from lvm_lightning.core import abilities
from lvm_lightning.core.training import checkpoints, preparation, private_api, processes, storage
from lvm_lightning.core.training.base import LatentModule
from lvm_lightning.core.training.global_state import ONE_AT_A_TIME, quiet_lightning, seeded
from lvm_lightning.core.training.passes import PassModule
from lvm_lightning.data.batches import Batches
from lvm_lightning.data.columns.support import with_signs
from lvm_lightning.data.files.blocks import BLOCK_CELLS
from lvm_lightning.data.schema import Schema
from lvm_lightning.data.splits.parts import Part, Splits
from lvm_lightning.data.statistics.sampling import thin
from lvm_lightning.data.window_batches import window_loaders
from lvm_lightning.errors import InputError

_VALIDATION_BATCH = 512
_MOST_EPOCHS, _MOST_PASSES = 1000, 10**6  # a model that takes passes decides when it is finished


@checked
def fit(
    module: LatentModule,
    splits: Splits,
    *,
    seed: Seed | None = None,
    batch_size: PositiveInt | None = None,
    max_epochs: PositiveInt | None = None,
    ckpt_path: Path | None = None,
    transform: Callable[..., Any] | None = None,
    review: bool = True,
    **trainer_options: Any,
) -> None:
    """Train a module through a Lightning Trainer. It prints and writes only what `trainer_options` ask for."""
    module._fitted_with = {"seed": seed, "batch_size": batch_size, "max_epochs": max_epochs, "rows": splits.train.size}
    max_epochs = max_epochs or (_MOST_EPOCHS if module.uses_minibatches else _MOST_PASSES)
    splits = module._choose(splits) if isinstance(module, abilities.TriesFirst) else splits
    module._units = splits.train.units
    if ckpt_path is not None:
        _require_resumable(module, splits.schema, ckpt_path, max_epochs)
    if transform is not None and not (module.uses_minibatches and splits.schema.is_image):
        raise InputError("data.transform augments images for a model that takes gradient steps; leave it out.")
    if module.whole_batches and splits.datamodule is None:
        raise InputError(f"{module.name} takes whole batches, so it needs a LightningDataModule as its data.")
    size = batch_size or _batch_size(module, splits.train, splits.schema.width)
    with ONE_AT_A_TIME, quiet_lightning(), handlers_restored():
        trainer = _trainer(seed, max_epochs=max_epochs, **trainer_options)
        private_api.leave_signals_alone(trainer)
        device, count = trainer.strategy.root_device, trainer.world_size
        preparation.require_processes(module, count)
        if not module.automatic_optimization and (trainer.gradient_clip_val or trainer.accumulate_grad_batches != 1):
            raise InputError(
                f"{module.name} takes no steps of gradient descent; leave out gradient_clip_val and "
                "accumulate_grad_batches."
            )

        def batches(part: Part, size: int, **more: Any) -> Batches:
            return Batches(part, splits.schema, size, device=device, processes=count, **more)

        data: dict[str, Any] = {
            "train_dataloaders": batches(splits.train, size, shuffle=module.uses_minibatches, transform=transform)
        }
        if "val" in splits.parts:
            data["val_dataloaders"] = batches(splits.parts["val"], max(size, _VALIDATION_BATCH))
        if module.needs.window:
            data = window_loaders(splits, module.needs, size, device=device, processes=count)
        if splits.datamodule is not None and (
            module.uses_minibatches or module.whole_batches
        ):  # others need the same rows in each pass
            data = {"datamodule": splits.datamodule}
            module._prepared = splits.schema, thin(splits.train.rows, module._sample_size(splits.schema.width))
        with seeded(seed, device), processes.supervised(trainer):
            trainer.fit(module, **data, ckpt_path=ckpt_path, weights_only=True)
        module._prepared = module._units = None
    module.to(device).eval()
    if review:
        _bound_negative_draws(module, splits.train)  # first, as a review may calibrate the draws
        if isinstance(module, abilities.Reviews):
            module._review(splits.train)
    if isinstance(module, abilities.ReviewsHeldOut):
        module._review_held_out({name: part for name, part in splits.parts.items() if name != "train"})
    module.notes = list(dict.fromkeys([*splits.warnings, *module.notes]))
    module.trainer = None  # type: ignore[assignment]  # it would keep the data alive, and end up in a pickle
    if isinstance(module, PassModule):
        module.inference.forget()  # until now the Trainer could save its state


@torch.no_grad()
def _bound_negative_draws(module: Any, train: Part) -> None:
    """A model may stray below 0 where the columns alone would not, as when it extrapolates over many gaps."""
    schema = module.schema
    if not (schema.inferred and schema.columns and is_ours(type(module)) and hasattr(module, "sample")):
        return
    is_open = any(c.kind == "real" and c.center > 0 and not (c.support and c.support.low >= 0) for c in schema.columns)
    if is_open and not (schema.timing or schema.conditions or train.stream):
        with ONE_AT_A_TIME, seeded(0, module.device):
            drawn = module.sample(max(100, min(1000, 50_000 // schema.width)))
        module.schema = with_signs(schema, drawn, train.rows)


def _batch_size(module: Any, train: Part, width: int) -> int:
    """A stream's batch is a copy, of which several are alive at once, so it is kept to one block."""
    size = module._default_batch_size(train.size, width)
    return size if train.stream is None else min(size, max(256, BLOCK_CELLS // width))


def available(accelerator: str) -> str:
    if accelerator == "auto":  # Lightning's would take Apple's GPU, which has no float64
        accelerator = "cuda" if torch.cuda.is_available() else "cpu"
    if accelerator in ("cuda", "gpu") and not torch.cuda.is_available():
        raise InputError(f"accelerator={accelerator} needs a CUDA device and torch finds none; use the CPU.")
    return accelerator


def _trainer(seed: int | None, accelerator: str = "cpu", **options: Any) -> lightning.Trainer:
    accelerator, plugins = available(accelerator), [checkpoints.AtomicCheckpointIO()]
    if (strategy := options.get("strategy", "auto")) not in ("auto", *DDP):
        raise InputError(f"strategy={strategy} is not supported; use ddp, or leave it out.")
    if is_spread(options):
        options["strategy"] = processes.Spread(seed, options.get("num_nodes", 1) == 1)
    else:  # one process, also inside a cluster's job, where Lightning would look for others
        plugins.append(LightningEnvironment())  # type: ignore[arg-type]
    defaults: dict[str, Any] = {
        "devices": 1,
        "logger": False,
        "enable_checkpointing": any(isinstance(c, Checkpoint) for c in options.get("callbacks", ())),
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
        "plugins": plugins,
        "default_root_dir": os.devnull,  # under Slurm, Lightning would resume from any hpc_ckpt that it found there
    }
    try:
        return lightning.Trainer(accelerator=accelerator, **defaults | options)
    except (TypeError, ValueError, MisconfigurationException) as error:
        raise InputError(f"The trainer's options are not valid: {error}") from error


def _require_resumable(module: LatentModule, schema: Schema, path: Path, max_epochs: int) -> None:
    checkpoint = checkpoints.read(path)
    storage.require_its_own(module, checkpoint, path, resuming=True)
    if not schema.is_of_same_data(Schema.from_dict(checkpoint[checkpoints.KEY]["schema"])):
        raise InputError(f"{path} was trained on other data; resume it with that run's data options.")
    if (epochs := checkpoint["epoch"] + 1) > max_epochs:
        raise InputError(f"{path} has run {epochs} epochs already; raise trainer.max_epochs.")
