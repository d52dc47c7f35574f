"""A module's record of its fit, and its ways into and out of a checkpoint."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import lightning
import torch
from torch import Tensor

from lvm_lightning._docstrings import complete_docstring
from lvm_lightning._registry import Registry
from lvm_lightning.data.schema import Schema
from lvm_lightning.errors import InputError
from lvm_lightning.training import checkpoints
from lvm_lightning.training.global_state import seeded
from lvm_lightning.training.internals import trainer_of

MODULES: Registry[type[Any]] = Registry("model")

_UNFITTED = "It takes its shape from the data, so fit it first, or use load_from_checkpoint."


class StoredModule(lightning.LightningModule):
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
    _free_on_resume: ClassVar[tuple[str, ...]] = ()  # options that a resumed run may change
    _free_on_load: ClassVar[tuple[str, ...]] = ()  # more that a loaded model may, for further training

    schema: Schema

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "name" in vars(cls):
            complete_docstring(cls)
            MODULES.add(cls.name, cls)

    def __init__(self) -> None:
        super().__init__()
        self.converged = False
        self.notes: list[str] = []
        self.history: dict[str, list[float]] = {}
        self.fit_statistics: dict[str, float] = {}
        self._fitted_with: dict[str, Any] = {}  # the seed and the like, for an estimator's parameters
        self._own_parts: list[str] = []  # the user's networks, which a checkpoint cannot hold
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
        raise NotImplementedError

    def _end_early(self, resume: dict[str, Any]) -> None:
        """Give what a Trainer's checkpoint held the form that the end of a fit would."""

    def _is_fitting(self) -> bool:
        return trainer_of(self) is not None and self.trainer.state.fn == "fit"

    # Writing

    def _description(self) -> dict[str, Any]:
        return {
            "format_version": checkpoints.FORMAT_VERSION,
            "model": self.name,
            "options": dict(self.hparams),
            "fitted_with": self._fitted_with,
            "own_parts": self._own_parts,
            "schema": self.schema.to_dict(),
            "converged": self.converged,
            "notes": self.notes,
            "history": self.history,
            "fit_statistics": self.fit_statistics,
        }

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[checkpoints.KEY] = self._description()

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
        self._restore(checkpoint[checkpoints.KEY], checkpoint["state_dict"])
        self._unfinished = None if self._is_fitting() else checkpoint[checkpoints.KEY].get("resume")

    def _require_its_own(self, checkpoint: dict[str, Any], path: str | Path, resuming: bool) -> None:
        stored = checkpoint[checkpoints.KEY]
        if stored["model"] != self.name:
            raise InputError(f"{path} comes from another model; use it with model={stored['model']}.")
        if not resuming:
            if checkpoint.get(checkpoints.UNSTARTED):
                raise InputError(f"{path} comes from a fit that was stopped at its start; resume it with ckpt_path.")
            return
        if "optimizer_states" not in checkpoint:
            raise InputError(f"{path} holds a finished model without its optimizer; resume from the run's last.ckpt.")
        changed = [
            f"model.{key}={'null' if value is None else value}".replace(" ", "")
            for key, value in stored["options"].items()
            if self.hparams[key] != value and key not in self._free_on_resume
        ]
        if changed:
            raise InputError(f"{path} was trained with other options; resume it with {' '.join(changed)}.")

    def _restore(self, stored: dict[str, Any], weights: Mapping[str, Tensor]) -> None:
        """Become the model that `_description` described, ready to take its weights."""
        if (schema := Schema.from_dict(stored["schema"])) != getattr(self, "schema", None):
            self.schema = schema
            with seeded(0, torch.device("cpu")):
                self._build()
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
        resume, self._unfinished = self._unfinished, None
        unmatched = super().load_state_dict(state_dict, *args, **kwargs)
        if resume is not None:
            self._end_early(resume)
        return unmatched

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, map_location: Any = None, **options: Any
    ) -> Self:
        """Return the fitted model, in evaluation mode and on the CPU unless `map_location` names a device.

        `options` carry a user's own networks, and replace stored ones that the parameters do not depend on.
        Lightning's method of this name would import a function that the file names.
        """
        path = Path(checkpoint_path).expanduser()
        checkpoint = checkpoints.read(path)
        stored = checkpoint[checkpoints.KEY]
        known = MODULES.get(stored["model"])
        if known is None:
            raise InputError(f"{path} holds a model named {stored['model']!r}, which this release does not have.")
        if not (issubclass(known, cls) or issubclass(cls, known)):
            raise InputError(f"{path} holds a {known.__name__}, not a {cls.__name__}.")
        if absent := [part for part in stored["own_parts"] if options.get(part) is None]:
            raise InputError(
                f"{path} was trained with your own {' and '.join(absent)}, and a checkpoint holds no code; "
                f"load it from Python with {', '.join(f'{part}=...' for part in absent)}."
            )
        for key in sorted(options.keys() & stored["options"].keys() - {*known._free_on_resume, *known._free_on_load}):
            if options[key] != stored["options"][key]:
                raise InputError(f"{path} was fitted with {key}={stored['options'][key]!r}; to change it, fit again.")
        module = (known if issubclass(known, cls) else cls)(**stored["options"] | options)
        module._require_its_own(checkpoint, path, resuming=False)
        try:
            module.on_load_checkpoint(checkpoint)
            module.load_state_dict(checkpoint["state_dict"])
        except (RuntimeError, KeyError, TypeError) as error:
            raise InputError(f"The weights in {path} do not fit this model. {error}") from error
        return module.to(map_location or "cpu").eval()  # type: ignore[return-value]
