"""What the models that predict a target share. A row is its inputs, then any known noise, then the target."""

import math
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from lvm_lightning.data.loaders import as_tuple
from lvm_lightning.data.schema import Column, Needs, Schema
from lvm_lightning.data.splits.parts import Part
from lvm_lightning.errors import InputError
from lvm_lightning.functional.copies import distinct_rows
from lvm_lightning.functional.densities import normal_log_prob
from lvm_lightning.training.base import LatentModule
from lvm_lightning.training.internals import trainer_of
from lvm_lightning.training.tally import means_of, prefixed


class Supervised(LatentModule):
    def _rows_of(self, batch: Any) -> Tensor:
        """A plain DataLoader gives (inputs, targets)."""
        batch, trainer = as_tuple(batch), trainer_of(self)
        if len(batch) == 1 or (trainer is not None and trainer.predicting):
            return batch[0]
        if len(batch) > 2 or batch[1].numel() != len(batch[0]):
            shapes = ", ".join(str(tuple(getattr(part, "shape", ()))) for part in batch)
            raise InputError(f"A batch has the shapes {shapes}; give (inputs, targets), with one target for each row.")
        rows = torch.column_stack([part.double().reshape(len(part), math.prod(part.shape[1:])) for part in batch])
        return rows[~rows[:, -1].isnan()]

    def _schema_of(self, sample: Tensor) -> Schema:
        schema = Schema.of_tensor(sample)
        if schema.is_image or schema.width < 2:
            raise InputError("This model needs batches of (inputs, targets).")
        target = replace(schema.columns[-1], name="y")
        return replace(schema, columns=(*schema.columns[:-1], target), names=schema.names[:-1], target="y")

    def _inputs_of(self, rows: Tensor) -> Tensor:
        return rows[:, : len(self.schema.inputs.columns)]

    def _review(self, train: Part) -> None:
        rows = train.rows[:5000]  # the first, as sorting many rows would take longer than a linear fit
        copies = len(rows) - len(distinct_rows(self._inputs_of(rows), rows[:, -1])[0])
        if copies > 0.05 * len(rows):
            self.notes.append(
                f"{copies / len(rows):.0%} of the rows are exact copies of others, inputs and target. Each repeated "
                "row counts as new evidence; if they are not separate measurements, remove them."
            )


class Regressor(Supervised):
    """A subclass gives `predict` and `_leave_one_out`."""

    exhibits: ClassVar[tuple[str, ...]] = ("regression", "predictions")
    needs = Needs(categories=True, keeps_constant_columns=True, target="real")

    def predict(self, x: Tensor, noise: bool = True) -> tuple[Tensor, Tensor]:
        """Return the mean and standard deviation of a new observation, or without `noise` of the function."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        """Return the predicted mean of each row of inputs."""
        return self.predict(x)[0]

    def _leave_one_out(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and standard deviation of each training row's target, given the other rows."""
        raise NotImplementedError

    def _observations(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return self.predict(self._inputs_of(rows))

    def log_likelihood(self, rows: Tensor) -> Tensor:
        """Return log p(y | x) of rows that end in their target."""
        return self._row_scores(rows)["log_likelihood"]

    def _row_scores(self, x: Tensor) -> dict[str, Tensor]:
        return _regression_scores(x[:, -1], *self._observations(x))

    def _summary(self, means: dict[str, float]) -> dict[str, float]:
        return {"log_likelihood": means["log_likelihood"], "rmse": math.sqrt(means["squared_error"])}

    def _figures(self, x: Tensor) -> dict[str, float]:
        means = means_of(_regression_scores(x[:, -1], *self._leave_one_out(x)))
        return super()._figures(x) | prefixed("leave_one_out", self._summary(means))


def _regression_scores(y: Tensor, mean: Tensor, std: Tensor) -> dict[str, Tensor]:
    y = y.to(mean)
    return {"log_likelihood": normal_log_prob(y, mean, std.log()), "squared_error": (y - mean).square()}


class Classifier(Supervised):
    """A subclass gives `predict_log_proba`. A class is its position among the target's categories."""

    exhibits: ClassVar[tuple[str, ...]] = ("classification", "predictions")
    needs = Needs(categories=True, keeps_constant_columns=True, target="categorical")

    def predict_log_proba(self, x: Tensor) -> Tensor:
        """Return the log probability of each class: (n, inputs) -> (n, classes)."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        """Return the probability of each class: (n, inputs) -> (n, classes)."""
        return self.predict_log_proba(x).exp()

    def _schema_of(self, sample: Tensor) -> Schema:
        schema, y = super()._schema_of(sample), sample[:, -1]
        if (y < 0).any() or (y != y.round()).any():
            raise InputError("The targets in a DataLoader must be the classes' numbers: 0, 1, 2, ...")
        target = Column("y", "categorical", categories=tuple(range(int(y.max()) + 1)))
        return replace(schema, columns=(*schema.columns[:-1], target))

    def _require_classes(self, y: Tensor) -> None:
        if len(y.unique()) < 2:
            raise InputError(
                f"The training rows hold only one class of {self.schema.target!r}; a classifier needs two."
            )

    def log_likelihood(self, rows: Tensor) -> Tensor:
        """Return log p(y | x) of rows that end in their class."""
        return self._row_scores(rows)["log_likelihood"]

    def _row_scores(self, x: Tensor) -> dict[str, Tensor]:
        if (x[:, -1] >= (classes := len(self.schema.columns[-1].categories))).any():
            raise InputError(f"A row has class {x[:, -1].max():g}, and the training rows had only 0 to {classes - 1}.")
        return class_scores(self.predict_log_proba(self._inputs_of(x)), x[:, -1])


def class_scores(log_proba: Tensor, y: Tensor) -> dict[str, Tensor]:
    y = y.to(log_proba.device, torch.int64)
    return {"log_likelihood": log_proba.gather(1, y[:, None])[:, 0], "accuracy": log_proba.argmax(1) == y}
