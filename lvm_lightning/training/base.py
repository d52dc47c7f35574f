"""What all models share: sizing from the data, the record of a fit, and saving and loading."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import lightning
import torch
from torch import Tensor

from lvm_lightning.data.batches import Batches
from lvm_lightning.data.schema import Schema
from lvm_lightning.data.splits import SAMPLE_ROWS, Needs, Part
from lvm_lightning.errors import InputError
from lvm_lightning.functional.sampling import one_in
from lvm_lightning.training import checkpoints, processes
from lvm_lightning.training.tally import Tally, prefixed

MODULES: dict[str, type["LatentModule"]] = {}


class LatentModule(lightning.LightningModule):
    """A model of rows. Its methods take and return tensors in the data's own units, with NaN for missing.

    A model has those of these methods that it can give a meaning, and its tasks and report follow from them:
    `log_likelihood(x)`, `embed(x)`, `decode(z)`, `reconstruct(x)`, `impute(x)` and `sample(n)`.
    """

    name: ClassVar[str]  # its `model=` name, by which a checkpoint finds its class
    title: ClassVar[str]
    needs = Needs()
    log_likelihood_kind: ClassVar[Literal["exact", "lower bound", "importance estimate"]] = "exact"
    _default_max_epochs: ClassVar[int] = 1000
    _history_unit: ClassVar[str] = "epoch"
    _shuffles: ClassVar[bool] = False
    _scored_training_rows: ClassVar[int | None] = None  # a limit, where scoring is dear
    _free_on_resume: ClassVar[tuple[str, ...]] = ()  # options that a resumed run may change

    schema: Schema
    dtype: torch.dtype

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "name" in vars(cls):
            MODULES[cls.name] = cls

    def __init__(self) -> None:
        super().__init__()
        self.converged = False
        self.notes: list[str] = []  # what the user should know about the fit
        self.history: dict[str, list[float]] = {}
        self.fit_statistics: dict[str, float] = {}  # figures that only the training rows can give
        self._tally = Tally()
        self._sample = torch.empty(0)  # of the training rows, during a fit
        self._fitted_with: dict[str, Any] = {}  # the seed and the like, for an estimator's parameters
        self._own_parts: list[str] = []  # the user's networks, which a checkpoint cannot hold
        self._hands_back = False

    # What a model states

    def _build(self) -> None:
        """Create parameters and buffers from `self.schema` and the options alone."""
        raise NotImplementedError

    def _initialize(self, rows: Tensor) -> None:
        """Choose starting values from a sample of the training rows."""

    def _sample_size(self, width: int) -> int:
        """The least number of rows in that sample."""
        return SAMPLE_ROWS

    def _review(self, train: Part) -> None:
        """After a fit, add to `notes` whatever the training rows show to be amiss."""

    def _require_processes(self, count: int) -> None:
        """Refuse a number of processes that the fit cannot be spread over."""

    def _default_batch_size(self, n_rows: int, width: int) -> int:
        raise NotImplementedError

    def _row_scores(self, x: Tensor) -> dict[str, Tensor]:
        """Values for each row, whose means `_summary` turns into the figures of a part of the data."""
        return {"log_likelihood": self.log_likelihood(x)}  # type: ignore[operator]

    def _summary(self, means: dict[str, float]) -> dict[str, float]:
        return means

    def _measure(self) -> str:
        """What the likelihood is of. Only scores of one measure can be compared."""
        scored = self.schema.columns[-1:] if self.schema.target else self.schema.columns
        discrete = sorted(column.name for column in scored if column.kind not in ("real", "date"))
        mixed = f"density, and probability for {', '.join(discrete)}"
        measure = "density" if not discrete else "probability" if len(discrete) == len(scored) else mixed
        return f"{measure} of {self.schema.target}" if self.schema.target else measure

    def _figures(self, x: Tensor) -> dict[str, float]:
        """Figures of the model itself, given training rows."""
        return dict(self.fit_statistics)

    # Lightning's hooks

    def setup(self, stage: str) -> None:
        self._tally = Tally()
        if (precision := self.trainer.precision).endswith("16-true"):
            raise InputError(
                f"precision={precision} would round the rows and parameters to a few digits; use bf16-mixed or 32-true."
            )
        if stage != "fit":
            return
        # Lightning has no public way to the training data before the optimizer is made.
        loader = self.trainer.fit_loop._data_source.dataloader()
        schema, rows = self._look_at(loader)
        if self.trainer.world_size > 1 and not isinstance(loader, Batches):  # all must start from the same rows
            schema, rows = self.trainer.strategy.broadcast((schema, rows.cpu()))
        self._sample = rows.cpu()
        if hasattr(self, "schema"):
            return
        try:
            self.schema = schema
            self._build()
            with torch.no_grad():
                self._initialize(self._sample)
        except InputError:
            del self.schema
            raise

    def teardown(self, stage: str) -> None:
        self._sample = torch.empty(0)
        self._hands_back = stage == "fit" and processes.is_spawned(self.trainer)

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Tensor:
        return self._rows_of(processes.without_padding(batch, self.trainer, dataloader_idx))

    def transfer_batch_to_device(self, batch: Tensor, device: torch.device, dataloader_idx: int) -> Tensor:
        return batch.to(device, non_blocking=device.type == "cuda")

    def test_step(self, batch: Tensor) -> None:
        if len(batch):
            self._tally.add(self._row_scores(batch))

    def on_test_epoch_end(self) -> None:
        self._log_tally("test")

    def _log_tally(self, part: str) -> None:
        if means := self._tally.pop(self._gathered):
            self.log_dict(prefixed(part, self._summary(means)))

    def _gathered(self, share: Any) -> list[Any]:
        return processes.gathered(share, self.trainer)

    def _record(self, values: dict[str, float]) -> None:
        for key, value in values.items():
            self.history.setdefault(key, []).append(value)
        if not isinstance(self.trainer.train_dataloader, Batches):
            self.log_dict(values)
            return
        # Our own fit has no callback that monitors them, and `log_dict` takes a fifth of a small table's epoch.
        for logger in self.loggers:
            logger.log_metrics(values | {"epoch": self.current_epoch}, self.global_step)

    # Data from a user's own DataLoader

    def _rows_of(self, batch: Any) -> Tensor:
        """A plain DataLoader gives (rows, labels) or (rows,) as often as rows."""
        rows = batch[0] if isinstance(batch, list | tuple) else batch
        if not isinstance(rows, Tensor):
            raise InputError(f"A batch must be a tensor, or a tuple that starts with one, not a {type(rows).__name__}.")
        return rows

    def _schema_of(self, sample: Tensor) -> Schema:
        return Schema.of_tensor(sample)

    def _look_at(self, loader: Any) -> tuple[Schema, Tensor]:
        """The training data's schema, and a sample of its rows."""
        if isinstance(loader, Batches):
            return loader.schema, loader.part.sample(self._sample_size(loader.schema.width))
        sample: list[Tensor] = []
        step, seen, kept = 1, 0, 0
        for batch in loader:
            rows = self._rows_of(batch)
            sample.append(rows[one_in(step, len(rows), seen)])
            seen, kept = seen + len(rows), kept + len(sample[-1])
            if self._shuffles and seen >= SAMPLE_ROWS:  # the others' rows may be sorted, so all are looked at
                break
            if kept >= 2 * self._sample_size(rows.shape[1:].numel()):
                half = torch.cat(sample)[one_in(2, kept)]
                sample, step, kept = [half], 2 * step, len(half)
        if not sample:
            raise InputError("The training DataLoader gives no batches.")
        rows = torch.cat(sample)
        return self._schema_of(rows), rows

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[checkpoints.KEY] = self._description()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._restore(checkpoint[checkpoints.KEY], checkpoint["state_dict"])

    def _restore(self, stored: dict[str, Any], weights: Mapping[str, Tensor]) -> None:
        """Become the model that `_description` described, ready to take its weights."""
        self.schema, built = Schema.from_dict(stored["schema"]), hasattr(self, "schema")
        if not built:
            with torch.random.fork_rng(devices=[]):
                self._build()
        self.converged, self.notes, self.history = stored["converged"], stored["notes"], stored["history"]
        self._fitted_with, self.fit_statistics = stored["fitted_with"], stored["fit_statistics"]
        for name, buffer in list(self.named_buffers(remove_duplicate=False)):  # a fit decides the size of some
            stored_value, (owner, _, leaf) = weights.get(name), name.rpartition(".")
            if stored_value is not None and stored_value.shape != buffer.shape:
                setattr(self.get_submodule(owner), leaf, buffer.new_empty(stored_value.shape))

    def _end_early(self, resume: dict[str, Any] | None) -> None:
        """Make usable what a checkpoint from the middle of a fit has given."""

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

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """From a spawned process Lightning carries back nothing else, so then it holds the description too."""
        state = super().state_dict(*args, **kwargs)
        if self._hands_back:
            state[checkpoints.KEY] = self._description()
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        if checkpoints.KEY in state_dict:
            state_dict = dict(state_dict)
            self._restore(state_dict.pop(checkpoints.KEY), state_dict)
            self.eval()
        return super().load_state_dict(state_dict, *args, **kwargs)

    def save(self, path: str | Path) -> None:
        """Write the fitted model, without the optimizer's state, to one file."""
        weights = {key: value.cpu() for key, value in self.state_dict().items()}
        checkpoint = {checkpoints.KEY: self._description(), "state_dict": weights}
        checkpoints.write(checkpoint | {"pytorch-lightning_version": lightning.__version__}, Path(path))

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, map_location: Any = None, **options: Any
    ) -> Self:
        """The fitted model, in evaluation mode and on the CPU unless `map_location` names a device.

        `options` replace stored ones, and carry a user's own networks. Lightning's method of this name would
        import a function that the file names.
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
        if checkpoint.get(checkpoints.UNSTARTED):
            raise InputError(f"{path} comes from a fit that was stopped at its start; resume it with ckpt_path.")
        module = (known if issubclass(known, cls) else cls)(**stored["options"] | options)
        try:
            module.on_load_checkpoint(checkpoint)
            module.load_state_dict(checkpoint["state_dict"])
            module._end_early(stored.get("resume"))
        except (RuntimeError, KeyError, TypeError) as error:
            raise InputError(f"The weights in {path} do not fit this model. {error}") from error
        return module.to(map_location or "cpu").eval()  # type: ignore[return-value]
