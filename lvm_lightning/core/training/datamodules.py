"""A user's LightningDataModule as the data of a run, with the parts that scores and reports need."""

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle
import lightning
import numpy as np
import pandas as pd
import torch
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from lvm_lightning.core.training.global_state import all_seeded, quiet_lightning
from lvm_lightning.core.training.private_api import trainer_of, validation_loaders
from lvm_lightning.data.columns.conditions import conditions_of_tensor
from lvm_lightning.data.loaders import FACTORS, condition_of, labels_of
from lvm_lightning.data.splits.parts import SAMPLE_ROWS, Extremes, Part, Splits
from lvm_lightning.data.statistics.sampling import one_in
from lvm_lightning.errors import InputError

_BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_HELD_CELLS = 2**26  # of a part; of a larger one only a sample is held


def changes_batches(trainer: lightning.Trainer) -> bool:
    """Say whether the Trainer's data module has hooks of its own, which expect batches as its DataLoaders give them."""
    source = getattr(trainer, "datamodule", None)
    return source is not None and any(is_overridden(hook, source) for hook in _BATCH_HOOKS)


def batches_of(loader: Any, source: lightning.LightningDataModule | None) -> Iterator[Any]:
    """Yield a DataLoader's batches as a step would get them, on the CPU."""
    for batch in loader:
        if source is not None:
            batch = source.transfer_batch_to_device(source.on_before_batch_transfer(batch, 0), torch.device("cpu"), 0)
        yield batch if source is None else source.on_after_batch_transfer(batch, 0)


def sample_of(loader: Any, module: Any) -> tuple[Tensor, Tensor | None]:
    """Return as many of a training DataLoader's rows as `module` starts from, and the conditions of all rows."""
    sample: list[Tensor] = []
    step, seen, kept, conditions = 1, 0, 0, []
    for batch in batches_of(loader, getattr(trainer_of(module), "datamodule", None)):
        rows = module._rows_of(batch)
        conditions.append(condition_of(batch) if module.needs.conditions else None)
        sample.append(rows[one_in(step, len(rows), seen)])
        seen, kept, wanted = seen + len(rows), kept + len(sample[-1]), module._sample_size(rows.shape[1:].numel())
        # All are looked at where the rows may be sorted, and where a condition's categories must all be found.
        if module.uses_minibatches and seen >= wanted and conditions[-1] is None:
            break
        if kept >= 2 * wanted:
            half = torch.cat(sample)[one_in(2, kept)]
            sample, step, kept = [half], 2 * step, len(half)
    if not sample:
        raise InputError("The training DataLoader gives no batches.")
    return torch.cat(sample), None if conditions[-1] is None else torch.cat(conditions)  # type: ignore[arg-type]


def validation_conditions(module: Any) -> list[Tensor | None]:
    """Return the conditions of each validation batch of a fit, which may have levels that no training batch has."""
    if (trainer := trainer_of(module)) is None:
        return []
    source = getattr(trainer, "datamodule", None)
    with all_seeded(0):
        return [condition_of(batch) for loader in validation_loaders(trainer) for batch in batches_of(loader, source)]


@dataclass
class _Loaded:
    """The rows of a DataLoader. Each pass starts from the same seed, and so repeats the order and any augmentation."""

    loader: Any
    source: lightning.LightningDataModule
    rows_of: Any
    takes_conditions: bool
    conditions: Tensor | None = None
    size: int = 0
    missing: np.ndarray = field(default_factory=lambda: np.zeros(1, int))
    extremes: list[Extremes] = field(default_factory=list)

    def batches(self) -> Iterator[Any]:
        with all_seeded(0), quiet_lightning():
            yield from batches_of(self.loader, self.source)

    def blocks(self, generator: torch.Generator | None = None) -> Iterator[Tensor]:
        return map(self.rows_of, self.batches())

    def part(self) -> Part:
        kept: list[Tensor] = []
        labels: list[Any] = []
        factors: list[Any] = []
        step, count, conditions, places = 1, 0, [], []
        for batch in self.batches():
            rows, given = self.rows_of(batch).detach().as_subclass(Tensor), labels_of(batch)
            if kept and rows.shape[1:] != kept[0].shape[1:]:
                shapes = f"{tuple(kept[0].shape[1:])} and {tuple(rows.shape[1:])}"
                raise InputError(f"{type(self.source).__name__} gives rows of the shapes {shapes}; resize them to one.")
            chosen = one_in(step, len(rows), self.size)
            kept.append(rows[chosen])
            places.append(self.size + chosen)
            conditions.append(condition_of(batch) if self.takes_conditions else None)
            factors.append(batch.get(FACTORS) if isinstance(batch, Mapping) else None)
            labels.append(np.asarray(given)[chosen.numpy()] if _are_labels(given, len(rows)) else None)
            self.size, count = self.size + len(rows), count + len(chosen)
            self.missing = self.missing + rows.isnan().sum(0).flatten().numpy()
            if count > max(SAMPLE_ROWS // 5, _HELD_CELLS // math.prod(rows.shape[1:])):
                half = one_in(2, count)
                labels = [None if any(each is None for each in labels) else np.concatenate(labels)[half.numpy()]]
                kept, places, step, count = [torch.cat(kept)[half]], [torch.cat(places)[half]], 2 * step, len(half)
        if not count:
            return Part(torch.empty(0))
        joined = None if any(each is None for each in labels) else np.concatenate(labels)
        self.conditions = None if conditions[0] is None else torch.cat(conditions)  # type: ignore[arg-type]
        of_kept = None if self.conditions is None else self.conditions[torch.cat(places)]
        known = None if factors[0] is None else pd.DataFrame(np.concatenate(factors)[torch.cat(places).numpy()])
        return Part(torch.cat(kept), joined, stream=self if step > 1 else None, conditions=of_kept, factors=known)


def _are_labels(given: Any, rows: int) -> bool:
    if isinstance(given, list | tuple):
        return len(given) == rows and not any(getattr(label, "ndim", 0) for label in given)
    return getattr(given, "shape", None) == (rows,)


def splits_of(source: lightning.LightningDataModule, module: Any) -> Splits:
    """Set a data module up, and read each of its parts once as `module` would."""
    name, parts, notes, batches = type(source).__name__, {}, [], {}
    if module.needs.time:
        raise InputError(
            f"{module.name} needs the times of its rows, so a run cannot read them from {name}; use data=table."
        )
    with quiet_lightning():  # its hooks may ask whether a Trainer is training
        source.trainer = lightning.Trainer(accelerator="cpu", barebones=True)
    with all_seeded(0):  # so that a random split is the same for every run's seed
        source.prepare_data()
        source.setup("fit")
    for part in ("train", "val", "test"):
        if not is_overridden(f"{part}_dataloader", source):
            continue
        with all_seeded(0):
            owner = _set_up_for_testing(source) if part == "test" else source
            given = getattr(owner, f"{part}_dataloader")()
        loaders = list(given.values()) if isinstance(given, Mapping) else given
        loaders = loaders if isinstance(loaders, list | tuple) else [loaders]
        if len(loaders) > 1 and part == "train":
            raise InputError(f"{name} has several training DataLoaders; join their data sets with ConcatDataset.")
        if len(loaders) > 1:
            notes.append(f"The run's {part} scores are those of the first of {len(loaders)} DataLoaders.")
        if loaders and loaders[0] is not None:
            loaded = _Loaded(loaders[0], owner, module._rows_of, module.needs.conditions)
            if len(read := loaded.part()):
                parts[part], batches[part] = read, loaded.batches
    if "train" not in parts:
        raise InputError(f"{name} gives no training rows; its train_dataloader must return a DataLoader of some.")
    if module.needs.all_rows and parts["train"].stream is not None:
        raise InputError(f"{module.name} holds all rows at once, and {name} has too many: {parts['train'].size:,}.")
    # The Trainer would set it up again, and a new random split would train on the test rows.
    source.prepare_data = source.setup = _done  # type: ignore[method-assign]
    ForkingPickler.register(type(source), _for_another_process)
    schema = module._schema_of(parts["train"].rows)
    if (conditions := getattr(parts["train"].stream, "conditions", parts["train"].conditions)) is not None:
        schema = replace(schema, conditions=conditions_of_tensor(conditions))
    if schema.is_image:
        parts = {key: replace(part, rows=part.rows.view(-1, *schema.shape)) for key, part in parts.items()}
        schema = replace(schema, reading={"datamodule": name})
    return Splits(name, schema, parts, notes, datamodule=source, batches=batches)


def _set_up_for_testing(source: lightning.LightningDataModule) -> lightning.LightningDataModule:
    """Return a copy, as that stage may replace the data sets that the fit has yet to use."""
    other = copy.copy(source)
    vars(other).update({name: value.copy() for name, value in vars(source).items() if type(value) in (dict, list)})
    other.setup("test")
    return other


def _done(stage: str | None = None) -> None:
    pass


def _for_another_process(source: lightning.LightningDataModule) -> tuple[Any, ...]:
    """Data modules often hold lambdas or closures, which plain pickle cannot hand to a spawned process."""
    return _arrived, (cloudpickle.dumps((type(source), vars(source) | {"trainer": None})),)


def _arrived(pickled: bytes) -> lightning.LightningDataModule:
    kind, state = cloudpickle.loads(pickled)
    vars(source := kind.__new__(kind)).update(state)
    return source
