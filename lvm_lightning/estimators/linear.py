"""The linear family as estimators. docs/linear.md describes the options and the attributes."""

import inspect
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lvm_lightning import models
from lvm_lightning.errors import InputError
from lvm_lightning.estimators.verbs import Embeds, Generates, Imputes
from lvm_lightning.functional.parallel_analysis import parallel_analysis
from lvm_lightning.training.base import LatentModule


class _Linear(Embeds):
    def _by_column(self, values: Tensor, otherwise: float = 0.0) -> np.ndarray:
        """A row for each of X's columns, also for those that are not modelled."""
        schema, frame = self.module_.schema, pd.DataFrame(values.cpu().numpy(), self.module_.schema.value_names)
        spread = frame.reindex(schema.names or frame.index, fill_value=otherwise).to_numpy(copy=True)
        return spread.reshape(len(spread), *values.shape[1:])

    def _adopt(self, module: LatentModule) -> None:
        super()._adopt(module)
        gaussian, schema = self.module_.gaussian, module.schema
        self.mean_ = self._by_column(gaussian.center + gaussian.unit * gaussian.mean, np.nan)
        for name, value in schema.constants.items():
            self.mean_[schema.names.index(name)] = np.nan if isinstance(value, str) else value
        self.components_ = self._by_column(gaussian.unit[:, None] * gaussian.pattern()).T
        noise = gaussian.unit.square() * gaussian.noise
        self.noise_variance_ = self._by_column(noise) if self.module_._own_scales() else float(noise[0])
        self.n_iter_ = max(map(len, module.history.values()), default=1)


class _ExactOrAmortized(_Linear, Generates):
    inference: str

    def _module_class(self) -> type[LatentModule]:
        if self.inference not in ("exact", "amortized"):
            raise InputError(f"inference cannot be {self.inference!r}: it should be 'exact' or 'amortized'.")
        return self._modules[self.inference == "amortized"]

    def _parameters_for(self, module: LatentModule) -> dict[str, Any]:
        return {"inference": "amortized" if isinstance(module, self._modules[1]) else "exact"}

    def _unused_parameter_notes(self) -> list[str]:
        exact = self.inference == "exact"
        idle = ("encoder", "lr", "patience") if exact else ("max_iter", "tol")
        defaults, other = inspect.signature(type(self)).parameters, "amortized" if exact else "exact"
        return [
            f"{name}={getattr(self, name)} is not used: it applies only to inference={other!r}."
            for name in idle
            if getattr(self, name) != defaults[name].default
        ]


class PCA(_Linear, Imputes):
    """Principal components. `components_` are orthonormal, and `explained_variance_` divides by n - 1."""

    _modules = (models.PCAModule,)

    def __init__(
        self,
        n_components: int | None = None,
        *,
        standardize: bool = False,
        max_iter: int = 1000,
        tol: float = 1e-8,
        accelerator: str = "cpu",
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self._store(locals())

    def _adopt(self, module: LatentModule) -> None:
        super()._adopt(module)
        self.components_ = self._by_column(self.module_.directions).T
        self.explained_variance_ = self.module_.variances.cpu().numpy()
        self.explained_variance_ratio_ = self.explained_variance_ / float(self.module_.total_variance)
        del self.noise_variance_


class PPCA(_ExactOrAmortized):
    """Probabilistic PCA: x ~ N(mean_, components_.T @ components_ + noise_variance_ I).

    `encoder`, `lr`, `patience`, `batch_size` and `max_epochs` apply to `inference="amortized"`.
    """

    _modules = (models.PPCAModule, models.AmortizedPPCAModule)

    def __init__(
        self,
        n_components: int | None = None,
        *,
        standardize: bool = False,
        inference: str = "exact",
        max_iter: int = 1000,
        tol: float = 1e-8,
        encoder: str = "linear",
        lr: float = 0.01,
        patience: int | str | None = "auto",
        batch_size: int | None = None,
        max_epochs: int | None = None,
        accelerator: str = "cpu",
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self._store(locals())


class FactorAnalysis(_ExactOrAmortized):
    """Maximum-likelihood factor analysis, with `rotation` "varimax", "promax" or "oblimin".

    It has `loadings_` (standardized, columns x factors), `uniquenesses_`, `factor_correlation_`,
    `explained_variance_ratio_` and `fit_statistics_`. `transform` gives regression scores of the rotated factors.
    """

    _modules = (models.FactorAnalysisModule, models.AmortizedFactorAnalysisModule)

    def __init__(
        self,
        n_components: int | None = None,
        *,
        rotation: str | None = None,
        inference: str = "exact",
        max_iter: int = 2000,
        tol: float = 1e-8,
        encoder: str = "linear",
        lr: float = 0.01,
        patience: int | str | None = "auto",
        batch_size: int | None = None,
        max_epochs: int | None = None,
        accelerator: str = "cpu",
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self._store(locals())

    def _adopt(self, module: LatentModule) -> None:
        super()._adopt(module)
        self.loadings_ = self._by_column(self.module_.loadings)
        self.uniquenesses_ = self._by_column(self.module_.uniquenesses, 1.0)
        self.factor_correlation_ = self.module_.factor_correlation.cpu().numpy()
        self.explained_variance_ratio_ = self.module_.explained_variance_ratio.cpu().numpy()
        self.fit_statistics_ = dict(module.fit_statistics)

    def parallel_analysis(self, X: Any) -> pd.DataFrame:
        """Each eigenvalue of X's correlation matrix, its 95% point for noise, and whether to keep that factor."""
        rows = self._read(X)[1]
        count, observed, chance = parallel_analysis(self.module_._sample_of(rows))
        columns = {"eigenvalue": observed, "noise": chance, "keep": torch.arange(len(observed)) < count}
        return pd.DataFrame({name: values.numpy() for name, values in columns.items()}, range(1, len(observed) + 1))


class BayesianPCA(_Linear, Generates):
    """PPCA that finds its own dimension, `n_components_`. `n_components` is the most that it may use.

    `noise="column"` gives each column its own noise, which is Bayesian factor analysis.
    """

    _modules = (models.BayesianPCAModule,)

    def __init__(
        self,
        n_components: int | None = None,
        *,
        noise: str = "shared",
        standardize: bool = False,
        prior_shape: float = 1e-3,
        prior_rate: float = 1e-6,
        mean_precision: float = 1e-3,
        max_iter: int = 2000,
        tol: float = 1e-6,
        accelerator: str = "cpu",
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self._store(locals())

    def _adopt(self, module: LatentModule) -> None:
        super()._adopt(module)
        self.elbo_ = module.fit_statistics.get("elbo", np.nan)
