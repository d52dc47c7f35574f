"""The base of all models."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import lightning
import numpy as np
import torch
from torch import Tensor

from lvm_lightning._docstrings import complete_docstring, is_ours
from lvm_lightning.core.abilities import main_answer_of, mean_and_std_of, takes_batches
from lvm_lightning.core.training import (
    checkpoints,
    datamodules,
    own_models,
    own_parts,
    preparation,
    private_api,
    processes,
    storage,
)
from lvm_lightning.core.training.logged import LoggedMetrics
from lvm_lightning.core.training.means import LoaderMeans
from lvm_lightning.data.batches import Batches
from lvm_lightning.data.columns.conditions import conditions_of_tensor
from lvm_lightning.data.loaders import as_tuple, first_tensor, given_beside
from lvm_lightning.data.schema import Column, Needs, Schema
from lvm_lightning.data.splits.new_levels import marked
from lvm_lightning.data.splits.parts import SAMPLE_ROWS, Part
from lvm_lightning.data.splits.screening import wild_cell_warnings
from lvm_lightning.errors import InputError

_UNFITTED = "It takes its shape from the data, so fit it first, or use load_from_checkpoint."


class LatentModule(lightning.LightningModule):
    """A model of rows, which is built from the schema that its training rows or a checkpoint give.

    Its methods take and return tensors in the data's own units, with NaN for missing. It has those of the methods in
    core/abilities.py that it can give a meaning, and its tasks and its report follow from them.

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
    needs = Needs()
    report_sections: ClassVar[tuple[str, ...]] = ()  # its own, by their names in its family's figures.py
    log_likelihood_kind: ClassVar[Literal["exact", "lower bound", "importance estimate"]] = "exact"
    log_likelihood_measure: str | None = None  # such as "density" or "probability"; a user's own model declares it
    uses_minibatches: ClassVar[bool] = False  # it takes a gradient step on each, and a second fit trains on
    whole_batches: ClassVar[bool] = False  # it gets a batch as the DataLoader gave it, and not only its rows
    _free_on_resume: ClassVar[tuple[str, ...]] = ()  # options that a resumed run may change
    _free_on_load: ClassVar[tuple[str, ...]] = ()  # more that a loaded model may, for further training

    dtype: torch.dtype
    schema: Schema

    def __init_subclass__(cls, described_by: tuple[type, ...] = ()) -> None:
        """The classes that it is `described_by` document the options that it passes on to them."""
        super().__init_subclass__()
        if "name" in vars(cls):
            complete_docstring(cls, described_by)
            storage.MODULES.add(cls.name, cls)
        if not is_ours(cls):
            own_models.adopt(cls)

    def __init__(self) -> None:
        super().__init__()
        self.converged = False
        self.notes: list[str] = []
        self.history: dict[str, list[float]] = {}
        self.fit_statistics: dict[str, float] = {}
        self._logged = LoggedMetrics()
        self._fitted_with: dict[str, Any] = {}  # the seed and the like, for an estimator's parameters
        self._arguments: dict[str, Any] | None = None  # those of a user's own class
        self._calls: dict[str, own_parts.Call] = {}  # how each of the user's own parts is called
        self._pending = storage.Pending()
        self._hands_back = False  # its fit ran in a spawned process
        self._loader_means = LoaderMeans()
        # These are known during a fit.
        self._sample = torch.empty(0)  # of the training rows
        self._prepared: tuple[Schema, Tensor] | None = None  # the schema and sample, if `fit` has them already
        self._units: np.ndarray | None = None  # of the training rows
        self._is_prepared = False

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            try:
                return super().__getattr__(name)
            except AttributeError as error:
                if "schema" in vars(self):
                    raise
                raise AttributeError(f"{error}. {_UNFITTED}") from None

    # What a model states

    def build(self, shape: tuple[int, ...]) -> None:
        """In a model of your own, create the parameters whose size depends on the shape of a row."""

    def initialize(self, rows: Tensor) -> None:
        """In a model of your own, choose starting values from a sample of the training rows."""

    def _build(self) -> None:
        """Create parameters and buffers from `self.schema` and the options alone."""

    def _initialize(self, rows: Tensor) -> None:
        """Choose starting values from a sample of the training rows."""

    def _sample_size(self, width: int) -> int:
        """Return the least number of rows that `_initialize` needs."""
        return SAMPLE_ROWS

    def _finish(self) -> None:
        """Put the parameters into the form in which they are reported. They may have it already."""

    def _own_parts(self) -> dict[str, object]:
        """Return what the user gave that a checkpoint cannot hold, such as networks."""
        return own_parts.among(self._arguments or {})

    def _row_scores(self, x: Tensor) -> dict[str, Tensor]:
        """Return values for each row, whose means are the scores of a part of the data."""
        if (score := getattr(self, "log_likelihood", None)) is None:
            return {}
        is_at_once = is_ours(type(self)) or not isinstance(x, Tensor) or takes_batches(self, "log_likelihood")
        return {"log_likelihood": score(x) if is_at_once else own_models.scores_in_blocks(self, x)}

    def _measure(self) -> str:
        """Say what the likelihood is a density or probability of. Only scores of one measure can be compared."""
        scored = self.schema.targets or self.schema.columns
        discrete = sorted(column.name for column in scored if column.kind not in ("real", "positive", "date"))
        mixed = f"density, and probability for {', '.join(discrete)}"
        measure = "density" if not discrete else "probability" if len(discrete) == len(scored) else mixed
        return f"{measure} of {', '.join(sorted(column.name for column in scored))}" if self.schema.target else measure

    def forward(self, x: Tensor) -> Tensor:
        """Return the model's main answer for each row: its latent mean, clusters' probabilities or log-likelihood."""
        answer = getattr(self, name := main_answer_of(self))(x)
        return mean_and_std_of(answer)[0] if name == "embed" else answer

    # Building

    def _build_for(self, schema: Schema) -> None:
        self.schema = schema
        self._build()
        self.build(schema.shape)

    def _build_and_initialize(self, schema: Schema, rows: Tensor) -> None:
        self.converged, self.notes, self.history, self.fit_statistics = False, [], {}, {}
        self.schema, self._logged = schema, LoggedMetrics()
        for name, part in self._own_parts().items():
            if isinstance(part, torch.nn.Module) and hasattr(part, "adapt"):
                with torch.no_grad():
                    own_parts.adapt(name, part, own_models.as_floats(self, rows))
        self._build_for(schema)
        with torch.no_grad():
            self._initialize(rows)
            if not is_ours(type(self)):
                self.initialize(own_models.as_floats(self, rows))

    # Data from a user's own DataLoader

    def _rows_of(self, batch: Any) -> Tensor:
        if isinstance(batch, Tensor):
            return batch
        return first_tensor(batch) if self.whole_batches else as_tuple(batch)[0]

    def _schema_of(self, sample: Tensor) -> Schema:
        if self.needs.counts and sample.ndim == 2:
            schema = Schema.of_tensor(sample[:1])
            return replace(schema, columns=tuple(Column(column.name, "count") for column in schema.columns))
        is_opaque = own_models.is_from_scratch(type(self)) and sample.ndim not in (
            1,
            2,
            4,
        )  # such as series; the user knows what
        return Schema(tuple(sample.shape[1:])) if is_opaque else Schema.of_tensor(sample)

    def _look_at(self, loader: Any) -> tuple[Schema, Tensor]:
        """Return the training data's schema, and a sample of its rows."""
        if isinstance(loader, Batches):
            return loader.schema, loader.part.sample(self._sample_size(loader.schema.width))
        rows, conditions = datamodules.sample_of(loader, self)
        schema = self._schema_of(rows)
        if conditions is not None:
            held_out = datamodules.validation_conditions(self)
            columns, told = marked(conditions_of_tensor(conditions), conditions, held_out)
            schema = replace(schema, conditions=columns)
            for warning in told:
                warnings.warn(warning, stacklevel=2)
        numbered = Part(rows.detach().cpu())  # by their place in the sample
        for warning in wild_cell_warnings("A sample of the DataLoader's rows", schema, [numbered]):
            warnings.warn(warning, stacklevel=2)
        return schema, rows

    # Lightning's hooks

    def configure_callbacks(self) -> list[lightning.Callback]:
        if not preparation.has_callback(self.trainer, preparation.BuildFirst):
            self.trainer.callbacks.insert(0, preparation.BuildFirst())  # type: ignore[attr-defined]
        return []

    def setup(self, stage: str) -> None:
        if not self._is_prepared:
            preparation.prepare(self, stage)
        self._is_prepared, self._loader_means = False, LoaderMeans()

    def on_fit_start(self) -> None:
        if not (self.history or self.trainer.ckpt_path):  # a stored fit goes on with the options that it has
            preparation.refuse_idle_options(self)

    def teardown(self, stage: str) -> None:
        if stage == "fit":
            self._logged.end_fit(self.trainer)
        self._sample, self._prepared, self._units = torch.empty(0), None, None
        self._hands_back = stage == "fit" and private_api.is_spawned(self.trainer)

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        batch = processes.without_padding(batch, self.trainer, dataloader_idx)
        needs_all = self.whole_batches or self.schema.conditions or datamodules.changes_batches(self.trainer)
        return batch if needs_all else self._rows_of(batch)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        if not hasattr(batch, "to"):
            return super().transfer_batch_to_device(batch, device, dataloader_idx)
        return batch.to(device, non_blocking=device.type == "cuda")

    def on_train_epoch_end(self) -> None:
        if not private_api.batches_this_epoch(self.trainer):
            raise InputError(
                "The training DataLoader gave its batches only once; make its data set start again in __iter__."
            )

    def test_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        rows = self._rows_of(batch)
        scored = batch if takes_batches(self, "log_likelihood") else rows
        if len(rows) and (scores := self._row_scores(scored, **given_beside(batch, self.schema))):
            self._loader_means[dataloader_idx].add(scores)

    def on_test_epoch_end(self) -> None:
        self._loader_means.log(self, "test")

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        answer = "forward" if type(self).forward is not LatentModule.forward else main_answer_of(self)
        return self(batch if takes_batches(self, answer) else self._rows_of(batch), **given_beside(batch, self.schema))

    # Checkpoints

    def save(self, path: str | Path) -> None:
        """Write the fitted model, without the optimizer's state, to one file."""
        weights = {key: value.cpu() for key, value in self.state_dict().items()}
        checkpoint = {checkpoints.KEY: self._description(), "state_dict": weights}
        checkpoints.write(checkpoint | {"pytorch-lightning_version": lightning.__version__}, Path(path).expanduser())

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, map_location: Any = None, **options: Any
    ) -> Self:
        """Return the fitted model, in evaluation mode and on the CPU unless `map_location` names a device.

        `options` carry a user's own parts, and replace stored ones that the parameters do not depend on.
        Lightning's method of this name would import a function that the file names.
        """
        return storage.load(cls, Path(checkpoint_path).expanduser(), options).to(map_location or "cpu")

    def _description(self) -> dict[str, Any]:
        """Return all that a checkpoint holds of the model beside its weights."""
        return storage.description_of(self)

    def _restore(self, stored: dict[str, Any], weights: Mapping[str, Tensor]) -> None:
        """Become the model that `_description` described, ready to take its weights."""
        storage.restore(self, stored, weights)

    def _end_early(self, resume: dict[str, Any]) -> None:
        """Give what a Trainer's checkpoint held the form that the end of a fit would."""

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        storage.describe_in(checkpoint, self)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._pending = storage.receive(self, checkpoint)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """From a spawned process Lightning carries back nothing else, so then it holds the description too."""
        state = super().state_dict(*args, **kwargs)
        if self._hands_back:
            self.on_save_checkpoint(described := {})  # type: ignore[var-annotated]
            state[checkpoints.KEY] = described[checkpoints.KEY]
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        if checkpoints.KEY in state_dict:
            state_dict = dict(state_dict)
            self._restore(state_dict.pop(checkpoints.KEY), state_dict)
            self.eval()
        if not hasattr(self, "schema"):
            raise InputError(f"This {type(self).__name__} has no parameters yet. {_UNFITTED}")
        return storage.take_weights(self, state_dict, partial(super().load_state_dict, strict=strict, assign=assign))
