"""Mixtures and kernel densities as estimators. docs/mixtures.md describes the options and the attributes."""

from typing import Any

import numpy as np

from lvm_lightning import models
from lvm_lightning.estimators.verbs import Generates
from lvm_lightning.training import tasks
from lvm_lightning.training.base import LatentModule


class _Mixture(Generates):
    def _adopt(self, module: LatentModule) -> None:
        super()._adopt(module)
        self.weights_, self.means_, self.covariances_ = (part.cpu().numpy() for part in self.module_.clusters())
        self.n_clusters_, self.n_iter_ = len(self.weights_), len(module.history.get("train/elbo", ()))
        self.elbo_, self.alpha_ = module.fit_statistics.get("elbo", np.nan), module.fit_statistics["alpha"]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Each row's probability of each cluster, given its observed cells."""
        rows = self._read(X)[1]
        return tasks.as_array(self.module_.cluster_probabilities(rows))

    def predict(self, X: Any) -> np.ndarray:
        """Each row's likeliest cluster. Cluster 0 is the largest."""
        return self.predict_proba(X).argmax(1)

    def fit_predict(self, X: Any, y: Any = None) -> np.ndarray:
        return self.fit(X).predict(X)


class DPMixture(_Mixture):
    """A Dirichlet-process Gaussian mixture that finds `n_clusters_` itself. `n_components` is its truncation."""

    _modules = (models.DPMixtureModule,)

    def __init__(
        self,
        n_components: int = 30,
        *,
        covariance: str = "full",
        alpha: float | None = None,
        alpha_shape: float = 1.0,
        alpha_rate: float = 1.0,
        prior_variance: float | None = None,
        mean_precision: float | None = None,
        memoized: bool = False,
        max_iter: int = 5000,
        tol: float = 1e-7,
        batch_size: int | None = None,
        accelerator: str = "cpu",
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self._store(locals())


class FiniteMixture(_Mixture):
    """A variational Gaussian mixture of `n_components`, under a Dirichlet prior on the weights."""

    _modules = (models.FiniteMixtureModule,)

    def __init__(
        self,
        n_components: int = 3,
        *,
        covariance: str = "full",
        alpha: float = 1.0,
        prior_variance: float | None = None,
        mean_precision: float | None = None,
        memoized: bool = False,
        max_iter: int = 5000,
        tol: float = 1e-7,
        batch_size: int | None = None,
        accelerator: str = "cpu",
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self._store(locals())


class KernelDensity(Generates):
    """Gaussian kernels. `bandwidth` is a rule, or a multiple of each column's standard deviation."""

    _modules = (models.KDEModule,)

    def __init__(
        self,
        bandwidth: str | float = "leave_one_out",
        *,
        accelerator: str = "cpu",
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self._store(locals())

    def _adopt(self, module: LatentModule) -> None:
        super()._adopt(module)
        self.bandwidth_ = module.fit_statistics["bandwidth"] * self.module_.standardizer.unit.cpu().numpy()
