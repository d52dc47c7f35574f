"""A module's ways into and out of a checkpoint."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lvm_lightning._registry import Registry
from lvm_lightning.core.training import checkpoints, own_parts
from lvm_lightning.core.training.global_state import seeded
from lvm_lightning.core.training.private_api import is_fitting, trainer_of
from lvm_lightning.data.schema import Schema
from lvm_lightning.data.text import shareable
from lvm_lightning.errors import InputError, shortened

MODULES: Registry[type[Any]] = Registry("model")

_WITH_CONFIG = "give predict.py config=<the run>/.hydra/config.yaml"


@dataclass
class Pending:
    """What is left to do once a checkpoint's weights have arrived, which Lightning hands over in a later call."""

    path: str | None = None
    responses: dict[str, Any] = field(default_factory=dict)  # of the user's own parts, to be verified
    resume: dict[str, Any] | None = None  # the state of a fit that a Trainer saved before its end


def options_of(module: Any) -> dict[str, Any]:
    """Return the plain arguments that build this model again."""
    given, parts = module.hparams if module._arguments is None else module._arguments, module._own_parts()
    return {name: value for name, value in given.items() if own_parts.is_plain(value) and name not in parts}


# Writing


def description_of(module: Any) -> dict[str, Any]:
    parts = module._own_parts()
    called = {name: part for name, part in parts.items() if isinstance(part, nn.Module) and name in module._calls}
    responses = {name: own_parts.response(part, module._calls[name]) for name, part in called.items()}
    return {
        "format_version": checkpoints.FORMAT_VERSION,
        "model": module.name,
        "options": options_of(module),
        "fitted_with": module._fitted_with,
        "own_parts": list(parts),
        "responses": {name: response for name, response in responses.items() if response is not None},
        "schema": module.schema.to_dict(),
        "converged": module.converged,
        "notes": shareable(module.notes),
        "history": module.history,
        "logged": module._logged.kept,
        "fit_statistics": module.fit_statistics,
    }


def describe_in(checkpoint: dict[str, Any], module: Any) -> None:
    """Add the module's description to a Trainer's checkpoint."""
    with _having(module, checkpoint.get("state_dict", {}) if module._calls else {}):
        checkpoint[checkpoints.KEY] = module._description()
    if module.CHECKPOINT_HYPER_PARAMS_KEY in checkpoint:  # Lightning's copy would name the code of any part
        checkpoint[module.CHECKPOINT_HYPER_PARAMS_KEY] = options_of(module)


@contextmanager
def _having(module: nn.Module, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Take on a checkpoint's weights for a while. A callback that averages them stores others than the module's."""
    own = dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))
    kept = [(own[key], own[key].data, weights[key]) for key in own.keys() & weights.keys()]
    try:
        for tensor, _, stored in kept:
            tensor.data = stored.to(tensor.device)
        yield
    finally:
        for tensor, data, _ in kept:
            tensor.data = data


# Reading


def load(base: Any, path: Path, options: dict[str, Any]) -> Any:
    """Return the fitted model in a file, which must be of the class `base` or extend it."""
    checkpoint = checkpoints.read(path)
    stored = checkpoint[checkpoints.KEY]
    kind = base if stored["model"] in _names(base) else MODULES.get(stored["model"])
    if kind is None:
        raise InputError(
            f"{path} holds a model named {stored['model']!r}, which this release does not have. If it is your own, "
            f"call its class's load_from_checkpoint, or {_WITH_CONFIG}."
        )
    if not issubclass(kind, base):
        raise InputError(f"{path} holds a {kind.__name__}, not a {base.__name__}.")
    required = [name for name, given in inspect.signature(kind).parameters.items() if given.default is given.empty]
    _require_parts(path, [part for part in stored["own_parts"] if part in required and part not in options])
    return load_into(kind(**stored["options"] | options), checkpoint, path)


def load_into(module: Any, checkpoint: dict[str, Any], path: Path) -> Any:
    """Make a new module the fitted model of a checkpoint that has been read."""
    require_its_own(module, checkpoint, path, resuming=False)
    stored = checkpoint[checkpoints.KEY]
    for key, value in _changed_options(module, stored, (*module._free_on_resume, *module._free_on_load)).items():
        raise InputError(f"{path} was fitted with {key}={value!r}; to change it, fit again.")
    try:
        module.on_load_checkpoint(checkpoint)
        module._pending.path, module._pending.responses = str(path), stored["responses"]
        module.load_state_dict(checkpoint["state_dict"])
    except (RuntimeError, KeyError, TypeError) as error:
        raise InputError(f"The weights in {path} do not fit this model. {shortened(str(error), 400)}") from error
    return module.eval()


def receive(module: Any, checkpoint: dict[str, Any]) -> Pending:
    """Make the module ready for a checkpoint's weights."""
    pending = Pending()
    if (trainer := trainer_of(module)) is not None:
        path = str(trainer.ckpt_path)
        if not isinstance(trainer.strategy.checkpoint_io, checkpoints.AtomicCheckpointIO):
            checkpoints.adopt(checkpoint, path)  # a user's own Trainer has read it unchecked
        require_its_own(module, checkpoint, path, resuming=is_fitting(module))
        pending = Pending(path, checkpoint[checkpoints.KEY]["responses"])
    module._restore(checkpoint[checkpoints.KEY], checkpoint["state_dict"])
    pending.resume = None if is_fitting(module) else checkpoint[checkpoints.KEY].get("resume")
    return pending


def restore(module: Any, stored: dict[str, Any], weights: Mapping[str, Tensor]) -> None:
    if (schema := Schema.from_dict(stored["schema"])) != getattr(module, "schema", None):
        with seeded(0, torch.device("cpu")):
            module._build_for(schema)
    if {weights[name].dtype for name, _ in module.named_parameters() if name in weights} == {torch.float64}:
        module.double()  # it was fitted with precision=64-true
    module._calls = {name: response["call"] for name, response in stored["responses"].items()}
    module.converged, module.notes, module.history = stored["converged"], stored["notes"], stored["history"]
    module._fitted_with, module.fit_statistics = stored["fitted_with"], stored["fit_statistics"]
    module._logged.kept = stored["logged"]
    for name, buffer in list(module.named_buffers(remove_duplicate=False)):  # a fit decides the size of some
        stored_value, (owner, _, leaf) = weights.get(name), name.rpartition(".")
        if stored_value is not None and stored_value.shape != buffer.shape:
            setattr(module.get_submodule(owner), leaf, buffer.new_empty(stored_value.shape))


def take_weights(module: Any, weights: Mapping[str, Any], load_state_dict: Callable[[Mapping[str, Any]], Any]) -> Any:
    """Load weights with torch's own method, and do what was pending."""
    pending, module._pending = module._pending, Pending()
    try:
        unmatched = load_state_dict(_without_pruning(module, weights))
    except RuntimeError as error:
        if pending.path is None:
            raise
        raise InputError(
            f"The weights in {pending.path} do not fit this model. {shortened(str(error), 400)}"
        ) from error
    for name, part in module._own_parts().items():
        if name in pending.responses and not (
            isinstance(part, nn.Module) and own_parts.responds_alike(part, pending.responses[name])
        ):
            raise InputError(
                f"This {name}, a {type(part).__name__}, is not the one that {pending.path} was trained with: given the "
                "stored weights, it computes something else. Give it the code and the arguments that it had then."
            )
    if pending.resume is not None:
        module._end_early(pending.resume)
    return unmatched


def _without_pruning(module: nn.Module, stored: Mapping[str, Any]) -> Mapping[str, Any]:
    """torch's pruning keeps a weight as its original and a mask. A model that is not pruned takes their product."""
    if not (names := [name for name, _ in module.named_parameters() if f"{name}_orig" in stored]):
        return stored
    weights = dict(stored)
    for name in names:
        weights[name] = weights.pop(f"{name}_orig") * weights.pop(f"{name}_mask")
    return weights


def _names(kind: type) -> set[str]:
    """Return the names of a model and of those that it extends, whose checkpoints it may start from."""
    return {vars(base)["name"] for base in kind.__mro__ if "name" in vars(base)}


def require_its_own(module: Any, checkpoint: dict[str, Any], path: str | Path, resuming: bool) -> None:
    stored, parts = checkpoint[checkpoints.KEY], module._own_parts()
    if stored["model"] not in _names(type(module)):
        raise InputError(f"{path} comes from another model; use it with model={stored['model']}.")
    _require_parts(path, [part for part in stored["own_parts"] if part not in parts])
    if stored["model"] == module.name and (extra := [part for part in parts if part not in stored["own_parts"]]):
        raise InputError(f"{path} was not trained with your own {' and '.join(extra)}; leave that out, or fit again.")
    if not resuming:
        if checkpoint.get(checkpoints.UNSTARTED):
            raise InputError(f"{path} comes from a fit that was stopped at its start; resume it with ckpt_path.")
        return
    if "optimizer_states" not in checkpoint:
        raise InputError(f"{path} holds a finished model without its optimizer; resume from the run's last.ckpt.")
    if changed := _changed_options(module, stored, module._free_on_resume):
        typed = (f"model.{key}={'null' if value is None else value}".replace(" ", "") for key, value in changed.items())
        raise InputError(f"{path} was trained with other options; resume it with {' '.join(typed)}.")


def _changed_options(module: Any, stored: dict[str, Any], free: tuple[str, ...]) -> dict[str, Any]:
    """Return the stored options that this module has other values of."""
    own = {**module.hparams, **options_of(module)}
    return {key: value for key, value in stored["options"].items() if own.get(key) != value and key not in free}


def _require_parts(path: str | Path, absent: list[str]) -> None:
    if absent:
        raise InputError(
            f"{path} was trained with your own {' and '.join(absent)}, and a checkpoint holds no code. In Python, pass "
            f"{', '.join(f'{part}=...' for part in absent)} again; or {_WITH_CONFIG}; or to resume, give train.py "
            f"{' and '.join(f'model.{part}' for part in absent)} again."
        )
