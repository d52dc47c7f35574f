"""What a fitted model may be able to do. Its tasks follow from the methods that it has.

Rows x have shape (n, columns), in the data's own units, with NaN for missing. Latent points z have shape (n, latent).
"""

import inspect
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from lvm_lightning.data.schema import Schema
from lvm_lightning.data.series.sequences import Sequences
from lvm_lightning.data.splits.parts import Part, Splits
from lvm_lightning.errors import InputError


class Fitted(Protocol):
    schema: Schema
    fit_statistics: dict[str, float]

    @property
    def device(self) -> torch.device: ...


class Scores(Fitted, Protocol):
    def log_likelihood(self, x: Tensor, /) -> Tensor: ...


class Autoencodes(Fitted, Protocol):
    def embed(self, x: Tensor, /) -> tuple[Tensor, Tensor | None]: ...
    def decode(self, z: Tensor, /) -> Tensor: ...
    def reconstruct(self, x: Tensor, /) -> Tensor: ...


def takes_batches(module: Any, method: str) -> bool:
    """Say whether a method wants a DataLoader's whole batch, as its first argument's name tells."""
    if not (module.whole_batches and hasattr(module, method)):
        return False
    return method in ("objective", "e_step") or [*inspect.signature(getattr(module, method)).parameters][:1] == [
        "batch"
    ]


def takes_rows(module: Any, method: str) -> bool:
    return hasattr(module, method) and not takes_batches(module, method)


def mean_and_std_of(embedded: Tensor | tuple[Tensor, Tensor | None]) -> tuple[Tensor, Tensor | None]:
    """Unpack what `embed` gave. That of a user's own model may give the means alone."""
    return (embedded, None) if isinstance(embedded, Tensor) else embedded


class Imputes(Fitted, Protocol):
    def impute(self, x: Tensor, /) -> tuple[Tensor, Tensor]: ...


class DrawsRows(Fitted, Protocol):
    def sample(self, n: int, /) -> Tensor: ...


class Clusters(Fitted, Protocol):
    def cluster_probabilities(self, x: Tensor, /) -> Tensor: ...


class Regresses(Fitted, Protocol):
    def predict(self, x: Tensor, noise: bool, /) -> tuple[Tensor, Tensor]: ...
    def _predictive(self, x: Tensor, /) -> Any: ...


class Classifies(Fitted, Protocol):
    def predict_log_proba(self, x: Tensor, /) -> Tensor: ...


class ForecastDistribution(Protocol):
    """The distribution of each cell of a forecast, whose shape is (series, steps, columns)."""

    def mean(self) -> Tensor: ...
    def std(self) -> Tensor: ...
    def quantile(self, z: float, /) -> Tensor: ...


class Forecasts(Fitted, Protocol):
    def _ahead(self, steps: int, x: Sequences | None, inputs: Tensor | None, /) -> ForecastDistribution: ...


class Regressors(Protocol):
    def names(self) -> list[str]: ...


class HasRegressors(Fitted, Protocol):
    @property
    def coding(self) -> Regressors: ...
    def _coefficients(self) -> tuple[Tensor, Tensor]: ...


def main_answer_of(module: Any) -> str:
    for name in ("embed", "cluster_probabilities", "log_likelihood"):
        if hasattr(module, name):
            return name
    raise InputError(f"{module.name} has nothing to predict with; give it a method forward, embed or log_likelihood.")


# What a model may add to a fit


@runtime_checkable
class HasIdleOptions(Protocol):
    def _idle_options(self) -> dict[str, str]:
        """Return the options that have no effect beside the others, each with the setting in which it has one."""


@runtime_checkable
class TriesFirst(Protocol):
    def _choose(self, splits: Splits) -> Splits:
        """Before a fit, settle what takes trial fits to decide, and return the data with that in its schema."""


@runtime_checkable
class PreparesEachFit(Protocol):
    def _prepare_fit(self, sample: Tensor) -> None:
        """Look at a sample of the training rows, also where the model trains on from an earlier fit."""


@runtime_checkable
class Reviews(Protocol):
    def _review(self, train: Part) -> None:
        """After a fit, add to `notes` whatever the training rows show to be amiss."""


@runtime_checkable
class ReviewsHeldOut(Protocol):
    def _review_held_out(self, parts: dict[str, Part]) -> None:
        """After a fit, add to `notes` whatever the validation and test rows show to be amiss."""


# What a model may add to a run's scores and report


@runtime_checkable
class Summarizes(Protocol):
    def _summary(self, means: dict[str, float]) -> dict[str, float]:
        """Turn the means of `_row_scores` into the scores of a part of the data."""


def summary_of(module: Any, means: dict[str, float]) -> dict[str, float]:
    return module._summary(means) if isinstance(module, Summarizes) else means


@runtime_checkable
class CrossValidates(Protocol):
    def _cross_validate(self, train: Part) -> dict[str, float]:
        """Return scores of the training rows, each with its unit left out, where the model has them cheaply."""


@runtime_checkable
class MeasuresItself(Protocol):
    def _figures(self, x: Tensor, /) -> dict[str, float]:
        """Return figures that describe the model itself, given training rows, in place of `fit_statistics`."""


@runtime_checkable
class Chooses(Protocol):
    def _choices(self) -> list[str]:
        """Return a line for each thing that the model decided for itself, beyond what the schema did."""


def choices_of(module: Any) -> list[str]:
    return module._choices() if isinstance(module, Chooses) else []


@runtime_checkable
class HoldsData(Protocol):
    def _held_data(self) -> str | None:
        """Name what a checkpoint must hold of the training rows themselves, if anything."""


def most_scored_training_rows(module: Any) -> int | None:
    """Return the limit that a model whose scores are costly states as `scored_training_rows`."""
    return getattr(module, "scored_training_rows", None)
