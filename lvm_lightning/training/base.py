"""The base of all models sizes them from the data, and scores them."""

import inspect
import warnings
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from lvm_lightning.data.batches import Batches
from lvm_lightning.data.schema import Needs, Schema
from lvm_lightning.data.splits.parts import SAMPLE_ROWS, Part
from lvm_lightning.data.splits.screening import wild_cell_warnings
from lvm_lightning.errors import InputError
from lvm_lightning.functional.sampling import one_in
from lvm_lightning.training import internals, processes
from lvm_lightning.training.stored import StoredModule
from lvm_lightning.training.tally import Tally, prefixed


class LatentModule(StoredModule):
    """A model of rows. Its methods take and return tensors in the data's own units, with NaN for missing.

    A model has those of these methods that it can give a meaning, and its tasks and report follow from them:
    `log_likelihood(x)`, `embed(x)`, `decode(z)`, `reconstruct(x)`, `impute(x)` and `sample(n)`.
    """

    title: ClassVar[str]
    needs = Needs()
    exhibits: ClassVar[tuple[str, ...]] = ()  # its own figures in a report, by their names in reports.exhibit.EXHIBITS
    log_likelihood_kind: ClassVar[Literal["exact", "lower bound", "importance estimate"]] = "exact"
    _latent_title: ClassVar[str] = "latent dimensions"
    _default_max_epochs: ClassVar[int] = 1000
    _history_unit: ClassVar[str] = "epoch"
    _shuffles: ClassVar[bool] = False
    _scored_training_rows: ClassVar[int | None] = None  # a limit, where scoring is costly
    _trains_on: ClassVar[bool] = False  # a second fit starts from the first one's parameters, and not anew

    dtype: torch.dtype

    def __init__(self) -> None:
        super().__init__()
        self._tally = Tally()
        self._sample = torch.empty(0)  # of the training rows, during a fit

    # What a model states, beside `_build`

    def _initialize(self, rows: Tensor) -> None:
        """Choose starting values from a sample of the training rows."""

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

    def _unused_option_notes(self) -> list[str]:
        defaults = inspect.signature(type(self)).parameters
        return [
            f"{name}={self.hparams[name]} is not used: it applies only {setting}."
            for name, setting in self._idle_options().items()
            if name in defaults and self.hparams[name] != defaults[name].default
        ]

    def _require_processes(self, count: int) -> None:
        """Refuse a number of processes that the fit cannot be spread over."""

    def _default_batch_size(self, n_rows: int, width: int) -> int:
        raise NotImplementedError

    def _row_scores(self, x: Tensor) -> dict[str, Tensor]:
        """Return values for each row. `_summary` turns their means into the scores of a part of the data."""
        return {"log_likelihood": self.log_likelihood(x)}  # type: ignore[operator]

    def _summary(self, means: dict[str, float]) -> dict[str, float]:
        return means

    def _measure(self) -> str:
        """Say what the likelihood is a density or probability of. Only scores of one measure can be compared."""
        scored = self.schema.columns[-1:] if self.schema.target else self.schema.columns
        discrete = sorted(column.name for column in scored if column.kind not in ("real", "date"))
        mixed = f"density, and probability for {', '.join(discrete)}"
        measure = "density" if not discrete else "probability" if len(discrete) == len(scored) else mixed
        return f"{measure} of {self.schema.target}" if self.schema.target else measure

    def _figures(self, x: Tensor) -> dict[str, float]:
        """Return figures that describe the model itself, given training rows."""
        return dict(self.fit_statistics)

    # Lightning's hooks

    def setup(self, stage: str) -> None:
        self._tally = Tally()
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
        schema, rows = self._look_at(loader)
        if self.trainer.world_size > 1 and not isinstance(loader, Batches):  # all must start from the same rows
            schema, rows = self.trainer.strategy.broadcast((schema, rows.cpu()))
        self._sample = rows.cpu()
        if self._trains_on and hasattr(self, "schema"):
            return
        self.converged, self.notes, self.history, self.fit_statistics = False, [], {}, {}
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
        self._hands_back = stage == "fit" and internals.is_spawned(self.trainer)

    def _detach(self) -> None:
        """Let go of the Trainer, which would keep the data alive and end up in a pickle."""
        self.trainer = None  # type: ignore[assignment]

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Tensor:
        return self._rows_of(processes.without_padding(batch, self.trainer, dataloader_idx))

    def transfer_batch_to_device(self, batch: Tensor, device: torch.device, dataloader_idx: int) -> Tensor:
        return batch.to(device, non_blocking=device.type == "cuda")

    def on_train_epoch_end(self) -> None:
        if not internals.batches_this_epoch(self.trainer):
            raise InputError(
                "The training DataLoader gave its batches only once; make its data set start again in __iter__."
            )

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
        """Return the training data's schema, and a sample of its rows."""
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
        schema = self._schema_of(rows)
        numbered = Part(rows.detach().cpu())  # by their place in the sample
        for warning in wild_cell_warnings("A sample of the DataLoader's rows", schema.columns, [numbered]):
            warnings.warn(warning, stacklevel=2)
        return schema, rows
