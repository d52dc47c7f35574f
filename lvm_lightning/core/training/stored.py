"""A module's record of its fit, and its ways into and out of a checkpoint."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import lightning
import torch
from torch import Tensor, nn

from lvm_lightning._docstrings import complete_docstring, is_ours
from lvm_lightning._registry import Registry
from lvm_lightning.core.training import checkpoints, own_models, own_parts
from lvm_lightning.core.training.global_state import seeded
from lvm_lightning.core.training.internals import QuickHooks, trainer_of
from lvm_lightning.data.schema import Schema
from lvm_lightning.data.text import shareable
from lvm_lightning.errors import InputError, shortened

MODULES: Registry[type[Any]] = Registry("model")

_WITH_CONFIG = "give predict.py config=<the run>/.hydra/config.yaml"
_ONLY_FOR_TRAINING = ("optimizer", "scheduler")
_UNFITTED = "It takes its shape from the data, so fit it first, or use load_from_checkpoint."


class StoredModule(QuickHooks):
    """A module that is built from a schema, which the training rows or a checkpoint give.

    Attributes
    ----------
    converged : bool
        Whether the fit ended by converging, and not at a limit.
    notes : list of str
        What the user should know about the fit, such as a floor that took effect.
    history : dict of str to list of float
        The objective and other figures after each iteration or epoch.
    fit_statistics : dict of str to float
        Figures of the fit that only the training rows can give.
    """

    name: ClassVar[str]  # its `model=` name, by which a checkpoint finds its class
    title: ClassVar[str]
    _free_on_resume: ClassVar[tuple[str, ...]] = ()  # options that a resumed run may change
    _free_on_load: ClassVar[tuple[str, ...]] = ()  # more that a loaded model may, for further training

    schema: Schema

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "name" in vars(cls):
            complete_docstring(cls)
            MODULES.add(cls.name, cls)
        if not is_ours(cls):  # it must not pass for its base
            cls.name, cls.title = (vars(cls).get(key, cls.__name__) for key in ("name", "title"))
            own_models.remember_arguments(cls)

    def __init__(self) -> None:
        super().__init__()
        self.converged = False
        self.notes: list[str] = []
        self.history: dict[str, list[float]] = {}
        self.fit_statistics: dict[str, float] = {}
        self._fitted_with: dict[str, Any] = {}  # the seed and the like, for an estimator's parameters
        self._arguments: dict[str, Any] | None = None  # those of a user's own class
        self._calls: dict[str, own_parts.Call] = {}  # how each of the user's own parts is called
        self._to_verify: tuple[str, dict[str, Any]] | None = None  # a file, and its parts' responses
        self._hands_back = False
        self._unfinished: dict[str, Any] | None = None  # a Trainer's checkpoint, while its weights are awaited

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            try:
                return super().__getattr__(name)
            except AttributeError as error:
                if "schema" in vars(self):
                    raise
                raise AttributeError(f"{error}. {_UNFITTED}") from None

    def _build(self) -> None:
        """Create parameters and buffers from `self.schema` and the options alone."""

    def build(self, shape: tuple[int, ...]) -> None:
        """In a model of your own, create the parameters whose size depends on the shape of a row."""

    def _build_for(self, schema: Schema) -> None:
        self.schema = schema
        self._build()
        self.build(schema.shape)

    def _own_parts(self) -> dict[str, object]:
        """Return what the user gave that a checkpoint cannot hold, such as networks."""
        given = (self._arguments or {}).items()
        return {name: v for name, v in given if not own_parts.is_plain(v) and name not in _ONLY_FOR_TRAINING}

    def _options(self) -> dict[str, Any]:
        """Return the plain arguments that build this model again."""
        given, parts = self.hparams if self._arguments is None else self._arguments, self._own_parts()
        return {name: value for name, value in given.items() if own_parts.is_plain(value) and name not in parts}

    def _end_early(self, resume: dict[str, Any]) -> None:
        """Give what a Trainer's checkpoint held the form that the end of a fit would."""

    def _is_fitting(self) -> bool:
        return trainer_of(self) is not None and self.trainer.state.fn == "fit"

    # Writing

    def _description(self) -> dict[str, Any]:
        return {
            "format_version": checkpoints.FORMAT_VERSION,
            "model": self.name,
            "options": self._options(),
            "fitted_with": self._fitted_with,
            "own_parts": list(self._own_parts()),
            "responses": self._responses(),
            "schema": self.schema.to_dict(),
            "converged": self.converged,
            "notes": shareable(self.notes),
            "history": self.history,
            "fit_statistics": self.fit_statistics,
        }

    def _responses(self) -> dict[str, Any]:
        parts = {name: part for name, part in self._own_parts().items() if isinstance(part, nn.Module)}
        found = {name: own_parts.response(parts[name], call) for name, call in self._calls.items() if name in parts}
        return {name: response for name, response in found.items() if response is not None}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        with self._having(checkpoint.get("state_dict", {}) if self._calls else {}):
            checkpoint[checkpoints.KEY] = self._description()
        if self.CHECKPOINT_HYPER_PARAMS_KEY in checkpoint:  # Lightning's copy would name the code of any part
            checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = self._options()

    @contextmanager
    def _having(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        """Take on a checkpoint's weights for a while. A callback that averages them stores others than the module's."""
        own = dict(self.named_parameters(remove_duplicate=False)) | dict(self.named_buffers(remove_duplicate=False))
        kept = [(own[key], own[key].data, weights[key]) for key in own.keys() & weights.keys()]
        try:
            for tensor, _, stored in kept:
                tensor.data = stored.to(tensor.device)
            yield
        finally:
            for tensor, data, _ in kept:
                tensor.data = data

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """From a spawned process Lightning carries back nothing else, so then it holds the description too."""
        state = super().state_dict(*args, **kwargs)
        if self._hands_back:
            self.on_save_checkpoint(described := {})  # type: ignore[var-annotated]
            state[checkpoints.KEY] = described[checkpoints.KEY]
        return state

    def save(self, path: str | Path) -> None:
        """Write the fitted model, without the optimizer's state, to one file."""
        weights = {key: value.cpu() for key, value in self.state_dict().items()}
        checkpoint = {checkpoints.KEY: self._description(), "state_dict": weights}
        checkpoints.write(checkpoint | {"pytorch-lightning_version": lightning.__version__}, Path(path).expanduser())

    # Reading

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if trainer_of(self) is not None:
            path = str(self.trainer.ckpt_path)
            if not isinstance(self.trainer.strategy.checkpoint_io, checkpoints.AtomicCheckpointIO):
                checkpoints.adopt(checkpoint, path)  # a user's own Trainer has read it unchecked
            self._require_its_own(checkpoint, path, resuming=self._is_fitting())
            self._to_verify = path, checkpoint[checkpoints.KEY]["responses"]
        self._restore(checkpoint[checkpoints.KEY], checkpoint["state_dict"])
        self._unfinished = None if self._is_fitting() else checkpoint[checkpoints.KEY].get("resume")

    @classmethod
    def _names(cls) -> set[str]:
        """Return the names of this model and of those that it extends, whose checkpoints it may start from."""
        return {vars(base)["name"] for base in cls.__mro__ if "name" in vars(base)}

    @classmethod
    def _is_from_scratch(cls) -> bool:
        """Say whether this is a user's model that extends none of the built-in ones."""
        return not is_ours(cls) and not any(is_ours(base) and "name" in vars(base) for base in cls.__mro__)

    def _require_its_own(self, checkpoint: dict[str, Any], path: str | Path, resuming: bool) -> None:
        stored, parts = checkpoint[checkpoints.KEY], self._own_parts()
        if stored["model"] not in self._names():
            raise InputError(f"{path} comes from another model; use it with model={stored['model']}.")
        _require_parts(path, [part for part in stored["own_parts"] if part not in parts])
        if stored["model"] == self.name and (extra := [part for part in parts if part not in stored["own_parts"]]):
            raise InputError(
                f"{path} was not trained with your own {' and '.join(extra)}; leave that out, or fit again."
            )
        if not resuming:
            if checkpoint.get(checkpoints.UNSTARTED):
                raise InputError(f"{path} comes from a fit that was stopped at its start; resume it with ckpt_path.")
            return
        if "optimizer_states" not in checkpoint:
            raise InputError(f"{path} holds a finished model without its optimizer; resume from the run's last.ckpt.")
        if changed := self._changed_options(stored, self._free_on_resume):
            typed = (
                f"model.{key}={'null' if value is None else value}".replace(" ", "") for key, value in changed.items()
            )
            raise InputError(f"{path} was trained with other options; resume it with {' '.join(typed)}.")

    def _changed_options(self, stored: dict[str, Any], free: tuple[str, ...]) -> dict[str, Any]:
        """Return the stored options that this module has other values of."""
        own = {**self.hparams, **self._options()}
        return {key: value for key, value in stored["options"].items() if own.get(key) != value and key not in free}

    def _restore(self, stored: dict[str, Any], weights: Mapping[str, Tensor]) -> None:
        """Become the model that `_description` described, ready to take its weights."""
        if (schema := Schema.from_dict(stored["schema"])) != getattr(self, "schema", None):
            with seeded(0, torch.device("cpu")):
                self._build_for(schema)
        if {weights[name].dtype for name, _ in self.named_parameters() if name in weights} == {torch.float64}:
            self.double()  # it was fitted with precision=64-true
        self._calls = {name: response["call"] for name, response in stored["responses"].items()}
        self.converged, self.notes, self.history = stored["converged"], stored["notes"], stored["history"]
        self._fitted_with, self.fit_statistics = stored["fitted_with"], stored["fit_statistics"]
        for name, buffer in list(self.named_buffers(remove_duplicate=False)):  # a fit decides the size of some
            stored_value, (owner, _, leaf) = weights.get(name), name.rpartition(".")
            if stored_value is not None and stored_value.shape != buffer.shape:
                setattr(self.get_submodule(owner), leaf, buffer.new_empty(stored_value.shape))

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        if checkpoints.KEY in state_dict:
            state_dict = dict(state_dict)
            self._restore(state_dict.pop(checkpoints.KEY), state_dict)
            self.eval()
        if not hasattr(self, "schema"):
            raise InputError(f"This {type(self).__name__} has no parameters yet. {_UNFITTED}")
        resume, to_verify, self._unfinished, self._to_verify = self._unfinished, self._to_verify, None, None
        try:
            unmatched = super().load_state_dict(self._without_pruning(state_dict), *args, **kwargs)
        except RuntimeError as error:
            if to_verify is None:
                raise
            raise InputError(
                f"The weights in {to_verify[0]} do not fit this model. {shortened(str(error), 400)}"
            ) from error
        if to_verify is not None:
            self._verify_parts(*to_verify)
        if resume is not None:
            self._end_early(resume)
        return unmatched

    def _without_pruning(self, stored: Mapping[str, Any]) -> Mapping[str, Any]:
        """torch's pruning keeps a weight as its original and a mask. A model that is not pruned takes their product."""
        if not (names := [name for name, _ in self.named_parameters() if f"{name}_orig" in stored]):
            return stored
        weights = dict(stored)
        for name in names:
            weights[name] = weights.pop(f"{name}_orig") * weights.pop(f"{name}_mask")
        return weights

    def _verify_parts(self, path: str, responses: dict[str, Any]) -> None:
        for name, part in self._own_parts().items():
            if name in responses and not (
                isinstance(part, nn.Module) and own_parts.responds_alike(part, responses[name])
            ):
                raise InputError(
                    f"This {name}, a {type(part).__name__}, is not the one that {path} was trained with: given the "
                    "stored weights, it computes something else. Give it the code and the arguments that it had then."
                )

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, map_location: Any = None, **options: Any
    ) -> Self:
        """Return the fitted model, in evaluation mode and on the CPU unless `map_location` names a device.

        `options` carry a user's own parts, and replace stored ones that the parameters do not depend on.
        Lightning's method of this name would import a function that the file names.
        """
        path = Path(checkpoint_path).expanduser()
        checkpoint = checkpoints.read(path)
        stored = checkpoint[checkpoints.KEY]
        kind = cls if stored["model"] in cls._names() else MODULES.get(stored["model"])
        if kind is None:
            raise InputError(
                f"{path} holds a model named {stored['model']!r}, which this release does not have. If it is your own, "
                f"call its class's load_from_checkpoint, or {_WITH_CONFIG}."
            )
        if not issubclass(kind, cls):
            raise InputError(f"{path} holds a {kind.__name__}, not a {cls.__name__}.")
        required = [name for name, given in inspect.signature(kind).parameters.items() if given.default is given.empty]
        _require_parts(path, [part for part in stored["own_parts"] if part in required and part not in options])
        return kind(**stored["options"] | options)._load(checkpoint, path).to(map_location or "cpu")

    def _load(self, checkpoint: dict[str, Any], path: Path) -> Self:
        """Become the fitted model of a checkpoint that has been read."""
        self._require_its_own(checkpoint, path, resuming=False)
        stored = checkpoint[checkpoints.KEY]
        for key, value in self._changed_options(stored, (*self._free_on_resume, *self._free_on_load)).items():
            raise InputError(f"{path} was fitted with {key}={value!r}; to change it, fit again.")
        try:
            self.on_load_checkpoint(checkpoint)
            self._to_verify = str(path), stored["responses"]
            self.load_state_dict(checkpoint["state_dict"])
        except (RuntimeError, KeyError, TypeError) as error:
            raise InputError(f"The weights in {path} do not fit this model. {error}") from error
        return self.eval()


def _require_parts(path: str | Path, absent: list[str]) -> None:
    if absent:
        raise InputError(
            f"{path} was trained with your own {' and '.join(absent)}, and a checkpoint holds no code. In Python, pass "
            f"{', '.join(f'{part}=...' for part in absent)} again; or {_WITH_CONFIG}; or to resume, give train.py "
            f"{' and '.join(f'model.{part}' for part in absent)} again."
        )
