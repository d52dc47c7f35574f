"""A run's model, data, loggers and callbacks, built from its settings."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import lightning
from lightning.pytorch.loggers import Logger
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from lvm_lightning._docstrings import is_ours
from lvm_lightning.cli.hydra_app import build, target_of
from lvm_lightning.cli.names import with_plain_keys
from lvm_lightning.core.training import checkpoints, storage
from lvm_lightning.core.training.base import LatentModule
from lvm_lightning.core.training.datamodules import splits_of
from lvm_lightning.core.training.global_state import all_seeded
from lvm_lightning.data.columns.unusable import refuse
from lvm_lightning.data.splits.new_levels import with_untrained_levels
from lvm_lightning.data.splits.parts import Splits
from lvm_lightning.errors import InputError
from lvm_lightning.models import VAEModule
from lvm_lightning.runs.upgrades import with_moved_targets

T = TypeVar("T")

_OF_BUILT_IN_DATA = ("name", "root", "val_fraction", "test_fraction", "split_seed", "batch_size", "condition")


def without_leftovers(settings: dict[str, Any], typed: Sequence[str]) -> dict[str, Any]:
    """Drop the default configs' keys from a group in which the user has only replaced `_target_` by their own."""
    cleaned = dict(settings)
    of_vae = {name: option.default for name, option in inspect.signature(VAEModule).parameters.items()}
    for group, marks in (("model", of_vae.keys()), ("data", {"val_fraction", "batch_size"})):
        target, node = target_of(group, settings[group]), settings[group]
        taken = inspect.signature(target).parameters
        if is_ours(target) or not marks <= node.keys() or "needs" in taken:
            continue
        left = [key for key in node if key != "_target_" and f"{group}.{key}" not in typed]
        if group == "model":
            left = [key for key in left if key in of_vae and node[key] == of_vae[key]]
        else:
            left = [key for key in left if key in _OF_BUILT_IN_DATA and (node[key] is None or key not in taken)]
        cleaned[group] = {key: value for key, value in node.items() if key not in left}
    return cleaned


def model_from(options: Any, resumed: Path | None = None) -> LatentModule:
    """An option that is newer than a stored config has the value with which the `resumed` checkpoint was fitted."""
    target = target_of("model", options)
    if resumed and (described := checkpoints.read(resumed)[checkpoints.KEY])["model"] == getattr(target, "name", None):
        taken = inspect.signature(target).parameters
        options = {name: value for name, value in described["options"].items() if name in taken} | options
    if not isinstance(module := build("model", options), LatentModule):
        raise InputError(
            f"model._target_ gives a {type(module).__name__}; a model of your own must extend GradientModule or "
            "EMModule of lvm_lightning.models, or one of the models there."
        )
    return module


def fitted_model(config: Path, checkpoint: Path) -> LatentModule:
    """Build the model that a run's config describes, importing the code that it names, and load its checkpoint."""
    try:
        options = with_plain_keys(OmegaConf.to_container(OmegaConf.load(config).model, resolve=True), ("model",))
    except (OSError, ValueError, YAMLError, OmegaConfBaseException) as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"config={config} gives no model ({reason}); give the run's .hydra/config.yaml.") from None
    options, stored = with_moved_targets(options), checkpoints.read(checkpoint)
    described = stored[checkpoints.KEY]
    if getattr(target_of("model", options), "name", None) == described["model"]:  # then the config is for code alone
        options = described["options"] | {
            k: v for k, v in options.items() if k in ("_target_", *described["own_parts"])
        }
    module = model_from(options)
    if (name := described["model"]) != module.name:
        raise InputError(
            f"{checkpoint} holds the model {name}, and {config} describes {module.name}; give its run's own."
        )
    return storage.load_into(module, stored, checkpoint)


def data_from(options: Any, module: LatentModule, resumed: Path | None = None) -> tuple[Splits, dict[str, Any]]:
    """Return the data's parts, and those of its options that are for `fit`.

    A fit that is `resumed` from a checkpoint gets its rows as it had them.
    """
    target = target_of("data", options)
    if list(inspect.signature(target).parameters)[:1] == ["needs"]:  # as our own sources do
        for_fit = {key: build(f"data.{key}", options.get(key)) for key in ("batch_size", "transform")}
        needs = module.needs
        if resumed and not checkpoints.read(resumed)[checkpoints.KEY]["schema"]["inferred"]:
            needs = replace(needs, infers=False, wild_cells="warn")
        if for_fit["batch_size"] and needs.all_rows:
            refuse(
                [f"data.batch_size does not apply to {module.name}, which takes all rows at once; leave it out."], needs
            )
        splits = build("data", {key: v for key, v in options.items() if key not in for_fit}, needs)
        return with_untrained_levels(splits) if needs.infers else splits, for_fit
    with all_seeded(0):
        source = build("data", options)
    if not isinstance(source, lightning.LightningDataModule):
        raise InputError(f"data._target_ gives a {type(source).__name__}; it must give a LightningDataModule.")
    return with_untrained_levels(splits_of(source, module)), {}


def loggers_from(settings: dict[str, Any], folder: Path) -> list[Logger]:
    return _members("logger", settings["logger"], Logger, save_dir=str(folder))  # type: ignore[type-abstract]


def callbacks_from(settings: dict[str, Any], folder: Path) -> list[lightning.Callback]:
    return _members("callbacks", settings["callbacks"], lightning.Callback, dirpath=str(folder / "checkpoints"))


def evaluations_from(settings: dict[str, Any]) -> dict[str, Any]:
    """A `_target_` that is a function is itself the evaluation, and a class gives one."""
    return {
        key.rpartition(".")[2]: build(key, {"_partial_": inspect.isfunction(target_of(key, options))} | options)
        for key, options in _nodes("evaluate", settings["evaluate"]).items()
    }


def _nodes(group: str, node: Any) -> dict[str, Any]:
    """A group is one `_target_`, or several in a list or under names of the user's choice."""
    if isinstance(node, list):
        node = dict(enumerate(node))
    is_single = not isinstance(node, dict) or "_target_" in node
    nodes = {group: node} if is_single else {f"{group}.{name}": options for name, options in node.items()}
    return {key: options for key, options in nodes.items() if options and target_of(key, options)}


def _members(group: str, node: Any, kind: type[T], **defaults: str) -> list[T]:
    members = {key: build(key, options, **defaults) for key, options in _nodes(group, node).items()}
    for key, member in members.items():
        if not isinstance(member, kind):
            raise InputError(f"{key} gives a {type(member).__name__}; it must give a Lightning {kind.__name__}.")
    return list(members.values())
