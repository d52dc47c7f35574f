"""The base of all models sizes them from the data, and scores them."""

import inspect
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, ClassVar, Literal

import lightning
import numpy as np
import torch
from lightning.pytorch import callbacks
from torch import Tensor

from lvm_lightning._docstrings import is_ours
from lvm_lightning.core.abilities import mean_and_std_of, takes_batches
from lvm_lightning.core.tasks import latent_names
from lvm_lightning.core.training import datamodules, internals, own_models, own_parts, processes
from lvm_lightning.core.training.global_state import evaluating
from lvm_lightning.core.training.means import Tally, prefixed
from lvm_lightning.core.training.stored import StoredModule
from lvm_lightning.data.batches import Batches
from lvm_lightning.data.columns.conditions import conditions_of_tensor
from lvm_lightning.data.loaders import as_tuple, condition_of, first_tensor
from lvm_lightning.data.schema import Column, Needs, Schema
from lvm_lightning.data.splits.new_levels import marked
from lvm_lightning.data.splits.parts import SAMPLE_ROWS, Part, Splits
from lvm_lightning.data.splits.screening import wild_cell_warnings
from lvm_lightning.errors import InputError

_SCORED_AT_ONCE = 512  # rows, by a user's own model
# These callbacks copy or change the weights, which they look for when they are set up.
ON_WEIGHTS = (
    callbacks.BaseFinetuning | callbacks.ModelPruning | callbacks.StochasticWeightAveraging | callbacks.WeightAveraging
)


class LatentModule(StoredModule):
    """A model of rows. Its methods take and return tensors in the data's own units, with NaN for missing.

    A model has those of these methods that it can give a meaning, and its tasks and report follow from them:
    `log_likelihood(x)`, `embed(x)`, `decode(z)`, `reconstruct(x)`, `impute(x)` and `sample(n)`.
    """

    needs = Needs()
    exhibits: ClassVar[tuple[str, ...]] = ()  # its own figures in a report, by their names in reports.exhibit.EXHIBITS
    log_likelihood_kind: ClassVar[Literal["exact", "lower bound", "importance estimate"]] = "exact"
    whole_batches: ClassVar[bool] = False  # `objective` gets a batch as the DataLoader gave it, and not only its rows
    log_likelihood_measure: str | None = None  # such as "density" or "probability"; a user's own model declares it
    _latent_title: ClassVar[str] = "latent dimensions"
    _default_max_epochs: ClassVar[int] = 1000
    _history_unit: ClassVar[str] = "epoch"
    _shuffles: ClassVar[bool] = False
    _scored_training_rows: ClassVar[int | None] = None  # a limit, where scoring is costly
    _refits: ClassVar[bool] = False  # it is quick enough to fit once for each draw of a multiple imputation
    _has_few_factors: ClassVar[bool] = True  # so its draws would flatten the relations that those do not hold
    _trains_on: ClassVar[bool] = False  # a second fit starts from the first one's parameters, and not anew

    dtype: torch.dtype

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls._is_from_scratch():
            own_models.convert_inputs(cls)

    def __init__(self) -> None:
        super().__init__()
        self._tallies: defaultdict[int, Tally] = defaultdict(Tally)  # one for each DataLoader
        self._sample = torch.empty(0)  # of the training rows, during a fit
        self._prepared: tuple[Schema, Tensor] | None = None  # the schema and sample, if `fit` has them already
        self._units: np.ndarray | None = None  # of the training rows, during a fit
        self._is_built_early = False

    # What a model states, beside `_build`

    def _initialize(self, rows: Tensor) -> None:
        """Choose starting values from a sample of the training rows."""

    def initialize(self, rows: Tensor) -> None:
        """In a model of your own, choose starting values from a sample of the training rows."""

    def _try_parts(self, rows: Tensor) -> None:
        """Before each fit, refuse parts that do not suit each other or these training rows."""

    def _sample_size(self, width: int) -> int:
        """Return the least number of rows that `_initialize` needs."""
        return SAMPLE_ROWS

    def _finish(self) -> None:
        """Put the parameters into the form in which they are reported. They may have it already."""

    def _review(self, train: Part) -> None:
        """After a fit, add to `notes` whatever the training rows show to be amiss."""

    def _review_held_out(self, parts: dict[str, Part]) -> None:
        """After a fit, add to `notes` whatever the validation and test rows show to be amiss."""

    def _idle_options(self) -> dict[str, str]:
        """Return the options that have no effect beside the others, each with the setting in which it has one."""
        return {}

    def _chosen_options(self) -> dict[str, Any]:
        """Return the options that the fit chose by a rule of thumb, and that a bootstrap should keep."""
        return {}

    def _choose(self, splits: Splits) -> Splits:
        """Before a fit, settle what takes trial fits to decide, and return the data with that in its schema."""
        return splits

    def _choices(self) -> list[str]:
        """Return a line for each thing that the model decided for itself, beyond what the schema did."""
        return []

    def _held_data(self) -> str | None:
        """Name what a checkpoint must hold of the training rows themselves, if anything."""
        return None

    def _cross_validate(self, train: Part) -> dict[str, float]:
        """Return scores of the training rows, each with its unit left out, where the model has them cheaply."""
        return {}

    def _require_processes(self, count: int) -> None:
        """Refuse a number of processes that the fit cannot be spread over."""

    def _default_batch_size(self, n_rows: int, width: int) -> int:
        raise NotImplementedError

    def _row_scores(self, x: Tensor) -> dict[str, Tensor]:
        """Return values for each row. `_summary` turns their means into the scores of a part of the data."""
        if (score := getattr(self, "log_likelihood", None)) is None:
            return {}
        if is_ours(type(self)) or not isinstance(x, Tensor) or takes_batches(self, "log_likelihood"):
            return {"log_likelihood": score(x)}
        with torch.no_grad():
            scores = [score(rows) for rows in x.split(_SCORED_AT_ONCE)]
        if (shape := tuple(scores[0].shape)) != (rows := (min(len(x), _SCORED_AT_ONCE),)):
            raise InputError(
                f"{self.name}.log_likelihood gives the shape {shape}; it must give one value a row, {rows}."
            )
        return {"log_likelihood": torch.cat(scores)}

    def _row_dtype(self) -> torch.dtype:
        return self.dtype

    def _as_floats(self, x: Tensor) -> Tensor:
        """Return rows as a user's own code gets them, with 8-bit pixels scaled to 0 to 1."""
        return (
            self.schema.flatten(x, self._row_dtype()).view(x.shape)
            if x.dtype == torch.uint8
            else x.to(self._row_dtype())
        )

    def forward(self, x: Tensor) -> Tensor:
        """Return the model's main answer for each row: its latent mean, clusters' probabilities or log-likelihood."""
        answer = getattr(self, name := self._main_answer())(x)
        return mean_and_std_of(answer)[0] if name == "embed" else answer

    def _main_answer(self) -> str:
        for name in ("embed", "cluster_probabilities", "log_likelihood"):
            if hasattr(self, name):
                return name
        raise InputError(f"{self.name} has nothing to predict with; give it a method forward, embed or log_likelihood.")

    def _latent_names(self) -> list[str]:
        return latent_names(getattr(self, "latent_dim", 0))

    def _use_of_dimensions(self, z: np.ndarray) -> np.ndarray:
        """Return how much the model uses each latent dimension, given some rows' latent means."""
        return z.var(0)

    def _summary(self, means: dict[str, float]) -> dict[str, float]:
        return means

    def _measure(self) -> str:
        """Say what the likelihood is a density or probability of. Only scores of one measure can be compared."""
        scored = self.schema.targets or self.schema.columns
        discrete = sorted(column.name for column in scored if column.kind not in ("real", "positive", "date"))
        mixed = f"density, and probability for {', '.join(discrete)}"
        measure = "density" if not discrete else "probability" if len(discrete) == len(scored) else mixed
        return f"{measure} of {', '.join(sorted(column.name for column in scored))}" if self.schema.target else measure

    def _figures(self, x: Tensor) -> dict[str, float]:
        """Return figures that describe the model itself, given training rows."""
        return dict(self.fit_statistics)

    # Lightning's hooks

    def configure_callbacks(self) -> list[lightning.Callback]:
        """Callbacks are set up before the module, and one that copies or freezes it must find its parameters."""
        if not any(isinstance(callback, _BuildFirst) for callback in self.trainer.callbacks):  # type: ignore[attr-defined]
            self.trainer.callbacks.insert(0, _BuildFirst())  # type: ignore[attr-defined]
        return []

    def _has_callback(self, kind: Any) -> bool:
        return any(isinstance(callback, kind) for callback in self.trainer.callbacks)  # type: ignore[attr-defined]

    @property
    def _working_device(self) -> torch.device:
        """Where the model will compute. It is built before a Trainer moves it there."""
        return self.trainer.strategy.root_device if self._is_fitting() else self.device

    def setup(self, stage: str) -> None:
        if not self._is_built_early:
            self._set_up(stage)
        self._is_built_early = False

    def _set_up(self, stage: str) -> None:
        self._tallies.clear()
        if self.trainer.strategy.root_device.type == "mps":
            raise InputError(
                f"{self.name} computes in float64, which Apple's GPU (MPS) lacks; give the Trainer accelerator='cpu'."
            )
        if (precision := self.trainer.precision).endswith("16-true"):
            raise InputError(
                f"precision={precision} would round the rows and parameters to a few digits; use bf16-mixed or 32-true."
            )
        if stage != "fit":
            return
        loader = internals.training_loader(self.trainer)
        schema, rows = self._prepared or self._look_at(loader)
        if self.trainer.world_size > 1 and not isinstance(loader, Batches):  # all must start from the same rows
            schema, rows = self.trainer.strategy.broadcast((schema, rows.cpu()))
        self._sample = rows.cpu()
        is_new = not (self._trains_on and hasattr(self, "schema"))
        try:
            if is_new:
                self._build_and_initialize(schema, self._sample)
            own_models.require_conditions(self)
            with evaluating(self):
                self._try_parts(self._sample)
        except InputError:
            if is_new and hasattr(self, "schema"):  # a model may refuse before it has one
                del self.schema
            raise

    def on_fit_start(self) -> None:
        if self.history or self.trainer.ckpt_path:  # a stored fit goes on with the options that it has
            return
        defaults = inspect.signature(next(filter(is_ours, type(self).__mro__))).parameters
        for name, setting in self._idle_options().items():
            if name in defaults and self.hparams.get(name, defaults[name].default) != defaults[name].default:
                raise InputError(f"{name}={self.hparams[name]} applies only {setting}; leave it out.")

    def _build_and_initialize(self, schema: Schema, rows: Tensor) -> None:
        self.converged, self.notes, self.history, self.fit_statistics = False, [], {}, {}
        self.schema = schema
        for name, part in self._own_parts().items():
            if isinstance(part, torch.nn.Module) and hasattr(part, "adapt"):
                with torch.no_grad():
                    own_parts.adapt(name, part, self._as_floats(rows))
        self._build_for(schema)
        with torch.no_grad():
            self._initialize(rows)
            if not is_ours(type(self)):
                self.initialize(self._as_floats(rows))

    def _noting_calls(self, batch_idx: int) -> AbstractContextManager[None]:
        """An epoch's first batch shows how each of the user's own parts is called, which a checkpoint must know."""
        return nullcontext() if batch_idx else own_parts.noting_calls(self._own_parts(), self._calls)

    def teardown(self, stage: str) -> None:
        self._sample, self._prepared, self._units = torch.empty(0), None, None
        self._hands_back = stage == "fit" and internals.is_spawned(self.trainer)

    def _detach(self) -> None:
        """Let go of the Trainer, which would keep the data alive and end up in a pickle."""
        self.trainer = None  # type: ignore[assignment]

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        batch = processes.without_padding(batch, self.trainer, dataloader_idx)
        return batch if datamodules.changes_batches(self.trainer) else self._taken_from(batch)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        if not hasattr(batch, "to"):
            return super().transfer_batch_to_device(batch, device, dataloader_idx)
        return batch.to(device, non_blocking=device.type == "cuda")

    def on_train_epoch_end(self) -> None:
        if not internals.batches_this_epoch(self.trainer):
            raise InputError(
                "The training DataLoader gave its batches only once; make its data set start again in __iter__."
            )

    def test_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        rows = self._rows_of(batch)
        scored = batch if takes_batches(self, "log_likelihood") else rows
        if len(rows) and (scores := self._row_scores(scored, **self._given(batch))):
            self._tallies[dataloader_idx].add(scores)

    def on_test_epoch_end(self) -> None:
        self._log_tallies("test")

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        answer = "forward" if type(self).forward is not LatentModule.forward else self._main_answer()
        return self(batch if takes_batches(self, answer) else self._rows_of(batch), **self._given(batch))

    def _log_tallies(self, part: str) -> None:
        for suffix, means in self._pop_tallies():
            self.log_dict(prefixed(part, self._summary(means), suffix), add_dataloader_idx=False)

    def _pop_tallies(self) -> Iterator[tuple[str, dict[str, float]]]:
        """Yield each DataLoader's means. The first one's keep their plain names, which callbacks monitor."""
        for index in range(internals.active_loader_count(self.trainer)):
            if means := self._tallies.pop(index, Tally()).pop(self._gathered):
                yield f"/dataloader_idx_{index}" if index else "", means

    def _gathered(self, share: Any) -> list[Any]:
        return processes.gathered(share, self.trainer)

    def _add_to_history(self, values: dict[str, float]) -> None:
        for key, value in values.items():
            self.history.setdefault(key, []).append(value)

    def _announce(self, values: dict[str, float], step: int) -> None:
        """Give figures to the loggers and callbacks. `log_dict` would take a fifth of a small table's epoch."""
        for logger in self.loggers:
            logger.log_metrics(values, step)
        self.trainer.callback_metrics.update(zip(values, torch.tensor([*values.values()]), strict=True))

    # Data from a user's own DataLoader

    def _rows_of(self, batch: Any) -> Tensor:
        if isinstance(batch, Tensor):
            return batch
        return first_tensor(batch) if self.whole_batches else as_tuple(batch)[0]

    def _taken_from(self, batch: Any) -> Any:
        """Return what a step needs of a batch."""
        return batch if self.whole_batches or self.schema.conditions else self._rows_of(batch)

    def _given(self, batch: Any) -> dict[str, Tensor]:
        """Return what the model's methods take beside a batch's rows."""
        if self.schema.conditions and condition_of(batch) is None:
            raise InputError("This model is conditional; give batches as {'x': rows, 'condition': conditions}.")
        return {"condition": batch["condition"]} if self.schema.conditions else {}

    def _schema_of(self, sample: Tensor) -> Schema:
        if self.needs.counts and sample.ndim == 2:
            schema = Schema.of_tensor(sample[:1])
            return replace(schema, columns=tuple(Column(column.name, "count") for column in schema.columns))
        is_opaque = self._is_from_scratch() and sample.ndim not in (1, 2, 4)  # such as series; the user knows what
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


class _BuildFirst(lightning.Callback):
    def setup(self, trainer: lightning.Trainer, pl_module: Any, stage: str) -> None:
        # A subclass's own `setup` may have to come first, so then this is done only where it must be.
        is_plain = is_ours(type(pl_module).setup)
        if getattr(pl_module, "_trains_on", False) and (is_plain or pl_module._has_callback(ON_WEIGHTS)):
            pl_module._set_up(stage)
            pl_module._is_built_early = True
            pl_module.to(trainer.strategy.root_device)  # an average of the weights stays where it finds them
