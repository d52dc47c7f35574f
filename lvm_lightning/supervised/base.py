"""What the models that predict share. A row is its inputs, then any known noise, then its targets."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from lvm_lightning._docstrings import is_ours
from lvm_lightning._options import checked
from lvm_lightning.core.numerics.densities import log_mean_exp
from lvm_lightning.core.numerics.tracing import shows_any
from lvm_lightning.core.training.means import means_of, prefixed
from lvm_lightning.core.training.passes import PassModule
from lvm_lightning.core.training.private_api import trainer_of
from lvm_lightning.core.training.storage import options_of
from lvm_lightning.data.columns.targets import of_pictures
from lvm_lightning.data.loaders import as_tuple
from lvm_lightning.data.schema import Column, Needs, Schema, bounds_of
from lvm_lightning.data.splits.parts import Part, Splits
from lvm_lightning.data.statistics.copies import distinct_rows, joined
from lvm_lightning.data.statistics.scaling import center_and_scale
from lvm_lightning.errors import InputError
from lvm_lightning.parts.likelihoods import Gaussian
from lvm_lightning.supervised import target_scale
from lvm_lightning.supervised.gaps import Gaps
from lvm_lightning.supervised.mixture import AnyPredictive
from lvm_lightning.supervised.outcomes import GaussianOutcome, LogGaussianOutcome, Outcome
from lvm_lightning.supervised.predictive import TargetPredictive

BOUND = "log_marginal_likelihood_lower_bound"  # the fit statistic that an approximate fit has for its evidence
TargetTransform = Literal["auto", "log"] | None
_SORTED_ROWS = 20_000
Level = Annotated[float, Field(gt=0, lt=1)]


class Supervised(PassModule):
    gaps: Gaps
    _batch_layout: tuple[tuple[int, ...], int] = ((), 1)  # a DataLoader's images' shape, and its number of targets

    def _rows_of(self, batch: Any) -> Tensor:
        """A plain DataLoader gives (inputs, targets)."""
        batch, trainer = as_tuple(batch), trainer_of(self)
        if len(batch) == 1 or (trainer is not None and trainer.predicting):
            return batch[0]
        x, y, count = batch[0], batch[1], math.prod(getattr(batch[1], "shape", ())[1:])
        if len(batch) > 2 or len(y) != len(x) or (count != 1 and not self.needs.several_targets):
            shapes = ", ".join(str(tuple(getattr(part, "shape", ()))) for part in batch)
            raise InputError(f"A batch has the shapes {shapes}; give (inputs, targets), with one target for each row.")
        picture = (1, *x.shape[1:])[-3:] if self.needs.pictures and x.ndim in (3, 4) else ()
        self._batch_layout, x = (picture, count), Schema(picture).flatten(x, torch.float64) if picture else x
        rows = torch.column_stack([part.double().reshape(len(part), math.prod(part.shape[1:])) for part in (x, y)])
        rows = rows[~rows[:, -count:].isnan().all(1)]
        self._require_kind(rows[:, -count:])
        return rows

    def _require_kind(self, y: Tensor) -> None:
        if (kind := self.needs.target_kind) != "real":
            for value in y[y <= 0 if kind == "positive" else (y < 0) | (y.floor() < y)][:1].tolist():
                what = "above 0" if kind == "positive" else "a count (0, 1, 2, ...)"
                raise InputError(f"A target is {value:g}, and this model needs each to be {what}; correct it.")

    def _schema_of(self, sample: Tensor) -> Schema:
        schema, (picture, count) = Schema.of_tensor(sample), self._batch_layout
        if schema.is_image or schema.width < 2:
            raise InputError("This model needs batches of (inputs, targets).")
        inputs = replace(schema, columns=schema.columns[:-count], names=schema.names[:-count])
        inputs = of_pictures(picture, inputs.columns) if picture else inputs
        names = ["y"] if count == 1 else [f"y{j}" for j in range(count)]
        columns = zip(schema.columns[-count:], names, strict=True)
        targets = tuple(replace(column, name=name, kind=self.needs.target_kind) for column, name in columns)
        return replace(
            inputs, shape=schema.shape, columns=inputs.columns + targets, target=names[-1], target_count=count
        )

    def _build_and_initialize(self, schema: Schema, rows: Tensor) -> None:
        x, y = rows[:, : len(schema.input_columns)], rows[:, -schema.target_count :].double()
        schema = replace(schema, gappy=tuple(x.isnan().any(0).nonzero()[:, 0].tolist()))
        for j in y.isnan().all(0).nonzero()[:1, 0].tolist():
            raise InputError(f"The target {schema.targets[j].name!r} has no value in the training rows; leave it out.")
        if (kind := schema.targets[0].kind) in ("positive", "count"):
            center, scale = center_and_scale((y + 0.5 * (kind == "count")).log())
            scale = scale.where(scale > 0, 1)
            schema = replace(schema, log_scales=tuple(zip(center.tolist(), scale.tolist(), strict=True)))
        super()._build_and_initialize(schema, rows)

    def _build_for(self, schema: Schema) -> None:
        self.gaps = Gaps(schema)
        super()._build_for(schema)

    def _initialize(self, rows: Tensor) -> None:
        self.gaps.fit(self._inputs_of(rows))

    def _inputs_of(self, rows: Tensor) -> Tensor:
        return rows[:, : len(self.schema.input_columns)]

    def _targets_of(self, rows: Tensor) -> Tensor:
        return rows[:, -self.schema.target_count :]

    @property
    def _takes_logs(self) -> bool:
        return self.schema.targets[0].kind == "positive"

    def _jacobian(self, rows: Tensor) -> Tensor:
        """Return what turns these rows' log-likelihood in the modelled units into that in their own."""
        return -self._targets_of(rows).double().log().nansum() if self._takes_logs else rows.new_zeros(())

    def _flat(self, x: Tensor) -> Tensor:
        """Return inputs as (n, columns), also where they are images."""
        return self.schema.inputs.flatten(x, torch.float64) if self.schema.picture else x

    def _with_copies(self, rows: Tensor, units: np.ndarray | None) -> np.ndarray | None:
        """Return the rows' units, with the copies of a row in one. Sorting very many rows would take too long."""
        if len(rows) > _SORTED_ROWS:
            return units
        filled = rows.nan_to_num()
        copies = distinct_rows(self._inputs_of(filled), self._targets_of(filled).sum(1))[1].cpu().numpy()
        return joined([copies] if units is None else [copies, units])

    def _review(self, train: Part) -> None:
        rows = train.rows[:5000].nan_to_num()  # the first, as sorting many rows would take longer than a linear fit
        copies = len(rows) - len(distinct_rows(self._inputs_of(rows), self._targets_of(rows).sum(1))[0])
        if copies > 0.05 * len(rows):
            self.notes.append(
                f"{copies / len(rows):.0%} of the rows are exact copies of others, inputs and target. Each repeated "
                "row counts as new evidence; if they are not separate measurements, remove them."
            )


class Regressor(Supervised):
    """Its answers are in the target's own units. They have the shape (n,), or with several targets (n, targets).

    Parameters
    ----------
    target_transform : {"auto", "log"} or None
        With "log", the model is of the target's logarithm, and its predictions are positive and skewed. "auto" takes
        that for a target that spans orders of magnitude, if it predicts left-out rows better.
    """

    report_sections: ClassVar[tuple[str, ...]] = ("regression", "predictions")
    needs = Needs(categories=True, keeps_constant_columns=True, target="real")
    _trial_rows: ClassVar[int] = 300  # of the fits that choose the target's scale

    def _latent(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the latent function's mean (n, targets) and covariance (n, targets, targets) at complete rows."""
        raise NotImplementedError

    def _outcome(self) -> Outcome:
        raise NotImplementedError

    def _left_out(self, rows: Tensor, units: np.ndarray | None = None) -> tuple[Tensor, AnyPredictive]:
        """Return the training targets, and the distribution of each given the other rows, or the other `units`."""
        raise NotImplementedError

    def _can_leave_out_units(self) -> bool:
        return True

    def _trial_options(self) -> dict[str, Any] | None:
        """Return what makes a trial fit quick, or None if an option is in the target's own units."""
        raise NotImplementedError

    def _set_target_needs(self, transform: TargetTransform) -> None:
        kind: Any = "positive" if transform == "log" else "real"
        self.needs = replace(self.needs, target_kind=kind, target_logarithm=transform is not None)

    def _choose(self, splits: Splits) -> Splits:
        is_open = self.hparams.get("target_transform") == "auto" and self.needs.target_logarithm and is_ours(type(self))
        if not is_open or (options := self._trial_options()) is None:
            return splits
        trial: dict[str, Any] = options_of(self) | options | {"target_transform": None}
        return target_scale.chosen(splits, partial(type(self), **trial), self._trial_rows)

    def _choices(self) -> list[str]:
        is_chosen = self._takes_logs and self.hparams["target_transform"] == "auto"
        return ["the model's parameters are of the target's logarithm (target_transform=log)"] if is_chosen else []

    def _within_bounds(self, values: Tensor) -> Tensor:
        """Keep (..., targets) to what the targets can be."""
        return values.clamp(*bounds_of(self.schema.targets).to(values))

    def _modelled_targets(self, rows: Tensor) -> Tensor:
        y = self._targets_of(rows).to(self.gaps.mean)
        return y.log() if self._takes_logs else y

    def _gaussian_outcome(self, noise_variance: Tensor, heavy_tail_share: float = 0.0) -> Outcome:
        """Return that of a target which is Gaussian in the modelled units."""
        return (LogGaussianOutcome if self._takes_logs else GaussianOutcome)(Gaussian(noise_variance), heavy_tail_share)

    def _predictive(self, x: Tensor, known_noise: Tensor | float = 0.0) -> AnyPredictive:
        mean, covariance = self.gaps.moments(self._latent, self._flat(x))
        return TargetPredictive(self._outcome(), mean, covariance, bounds_of(self.schema.targets).to(mean))

    def _observations(self, rows: Tensor) -> tuple[Tensor, AnyPredictive]:
        """Return the targets of whole rows, and their distribution."""
        rows = rows.to(self.device, torch.float64)
        known = rows[:, -2:-1].square() if self.schema.noise_std else 0.0
        return self._targets_of(rows), self._predictive(self._inputs_of(rows), known)

    def predict(self, x: Tensor, noise: bool = True) -> tuple[Tensor, Tensor]:
        """Return the mean and standard deviation of a new observation, or without `noise` of its expected value."""
        mean, std = self._predictive(x).mean_and_std(noise)
        return mean.squeeze(1), std.squeeze(1)

    @checked
    def predict_interval(self, x: Tensor, level: Level = 0.95) -> tuple[Tensor, Tensor]:
        """Return the limits that hold a new observation with the probability `level`, with equal tails."""
        lower, upper = self._predictive(x).interval(level)
        return lower.squeeze(1), upper.squeeze(1)

    def forward(self, x: Tensor) -> Tensor:
        """Return the predicted mean of each row of inputs."""
        return self.predict(x)[0]

    def log_likelihood(self, rows: Tensor) -> Tensor:
        """Return log p(y | x) of rows that end in their targets."""
        return self._row_scores(rows)["log_likelihood"]

    def _row_scores(self, x: Tensor) -> dict[str, Tensor]:
        return _regression_scores(*self._observations(x))

    def _by_target(self, name: str, values: Sequence[float]) -> dict[str, float]:
        """Name a figure for each target. That of a single one needs no suffix."""
        keys = [f"{name}_{target.name}" if len(values) > 1 else name for target in self.schema.targets]
        return dict(zip(keys, values, strict=True))

    def _summary(self, means: dict[str, float]) -> dict[str, float]:
        shares = [(means[f"squared_error {j}"], means[f"seen {j}"]) for j in range(self.schema.target_count)]
        errors = self._by_target("rmse", [math.sqrt(total / seen) if seen else math.nan for total, seen in shares])
        seen = {key: value for (key, value), (_, share) in zip(errors.items(), shares, strict=True) if share}
        return {"log_likelihood": means["log_likelihood"], **seen}

    def _validated(self, train: Part) -> tuple[Tensor, AnyPredictive] | None:
        """Return the training targets, and their distribution given the other units, if that has a closed form."""
        if train.units is not None and (train.stream or not train.units.any() or not self._can_leave_out_units()):
            return None
        y, predictive = self._left_out(train.rows, train.units)
        return y, predictive.within(bounds_of(self.schema.targets).to(y))

    def _cross_validate(self, train: Part) -> dict[str, float]:
        if (validated := self._validated(train)) is None:
            return {}
        return prefixed("leave_one_out", self._summary(means_of(_regression_scores(*validated))))


def _regression_scores(y: Tensor, predictive: AnyPredictive) -> dict[str, Tensor]:
    scores, seen = {"log_likelihood": predictive.log_prob(y)}, ~y.isnan()
    for j, squares in enumerate((y - predictive.mean_and_std()[0]).square().where(seen, 0).T):
        scores |= {f"squared_error {j}": squares, f"seen {j}": seen[:, j]}
    return scores


class Classifier(Supervised):
    """A subclass gives `_log_proba` of complete rows. A class is its position among the target's categories."""

    report_sections: ClassVar[tuple[str, ...]] = ("classification", "predictions")
    needs = Needs(categories=True, keeps_constant_columns=True, target="categorical")

    def _log_proba(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def predict_log_proba(self, x: Tensor) -> Tensor:
        """Return the log probability of each class: (n, inputs) -> (n, classes)."""
        return self.gaps.averaged(self._log_proba, x, lambda answers: log_mean_exp(answers.transpose(0, 1)))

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
        if shows_any(x[:, -1] >= (classes := len(self.schema.columns[-1].categories))):
            raise InputError(f"A row has class {x[:, -1].max():g}, and the training rows had only 0 to {classes - 1}.")
        return class_scores(self.predict_log_proba(self._inputs_of(x)), x[:, -1])


def class_scores(log_proba: Tensor, y: Tensor) -> dict[str, Tensor]:
    y = y.to(log_proba.device, torch.int64)
    return {"log_likelihood": log_proba.gather(1, y[:, None])[:, 0], "accuracy": log_proba.argmax(1) == y}
