"""What a fitted model may be able to do. Its tasks follow from the methods that it has.

Rows x have shape (n, columns), in the data's own units, with NaN for missing. Latent points z have shape (n, latent).
"""

import inspect
from typing import Any, Protocol

import torch
from torch import Tensor

from lvm_lightning.data.schema import Schema
from lvm_lightning.data.series.sequences import Sequences
from lvm_lightning.supervised import mixture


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


class Samples(Fitted, Protocol):
    def sample(self, n: int, /) -> Tensor: ...


class Clusters(Fitted, Protocol):
    def cluster_probabilities(self, x: Tensor, /) -> Tensor: ...


class Regresses(Fitted, Protocol):
    def predict(self, x: Tensor, noise: bool, /) -> tuple[Tensor, Tensor]: ...
    def _predictive(self, x: Tensor, /) -> mixture.AnyPredictive: ...


class Classifies(Fitted, Protocol):
    def predict_log_proba(self, x: Tensor, /) -> Tensor: ...


class Predictive(Protocol):
    """The distribution of each cell of a forecast, whose shape is (series, steps, columns)."""

    def mean(self) -> Tensor: ...
    def std(self) -> Tensor: ...
    def quantile(self, z: float, /) -> Tensor: ...


class Forecasts(Fitted, Protocol):
    def _ahead(self, steps: int, x: Sequences | None, inputs: Tensor | None, /) -> Predictive: ...


class Regressors(Protocol):
    def names(self) -> list[str]: ...


class HasRegressors(Fitted, Protocol):
    @property
    def coding(self) -> Regressors: ...
    def _coefficients(self) -> tuple[Tensor, Tensor]: ...
