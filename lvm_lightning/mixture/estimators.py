"""The mixtures as estimators."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from lvm_lightning.core import tasks
from lvm_lightning.core.estimators.base import estimator
from lvm_lightning.core.estimators.verbs import GenerativeMethods
from lvm_lightning.core.training.base import LatentModule
from lvm_lightning.mixture.module import DPMixtureModule, FiniteMixtureModule


@estimator
class _Mixture(GenerativeMethods):
    """Clusters come in falling order of size, and their attributes are posterior means in the data's units.

    Attributes
    ----------
    n_clusters_ : int
        The number of clusters that hold at least half a row.
    weights_ : array (clusters,)
        Their weights. What these lack of 1 belongs to clusters without rows.
    means_ : array (clusters, real columns)
        Their means.
    covariance_ : str
        The form of `covariances_` that was given or chosen. With "factor", `ranks_` has each cluster's number of
        factors, `components_` (clusters, factors, real columns) their weights, and `noise_variance_` the rest.
    alpha_ : float
        The concentration that was given or learned.
    elbo_ : float
        The evidence lower bound, in nats per row and with all its constants.
    n_iter_ : int
        The number of passes over all rows.
    """

    _: KW_ONLY
    covariance: str = "auto"
    max_factors: int | None = None
    categories: bool = True
    column_types: Mapping[str, Any] | str | None = None
    prior_variance: float | None = None
    mean_precision: float | None = None
    memoized: bool = False
    max_iter: int = 5000
    tol: float = 1e-7
    batch_size: int | None = None

    def _adopt(self, module: LatentModule) -> None:
        super()._adopt(module)
        posterior, self.covariance_ = self.module_.posterior, self.module_.covariance
        self.weights_, (self.means_, rest, weight) = (
            posterior.weights().cpu().numpy(),
            (own.cpu().numpy() for own in posterior.shapes()),
        )
        for name in ("ranks_", "components_", "noise_variance_"):
            self.__dict__.pop(name, None)
        if self.covariance_ == "factor":
            self.ranks_, self.components_, self.noise_variance_ = (
                np.array(self.module_.ranks),
                weight.swapaxes(1, 2),
                rest,
            )
        self.n_clusters_, self.n_iter_ = len(self.weights_), len(module.history.get("train/elbo", ()))
        self.elbo_, self.alpha_ = module.fit_statistics.get("elbo", np.nan), module.fit_statistics["alpha"]

    @property
    def covariances_(self) -> np.ndarray:
        """The covariances (clusters, real columns, real columns); with `covariance="diagonal"`, the diagonals alone."""
        check_is_fitted(self)
        return self.module_.clusters()[2].cpu().numpy()

    @property
    def profiles_(self) -> pd.DataFrame:
        """A column for each cluster, with its mean of each number or count and its probability of each category."""
        check_is_fitted(self)
        return tasks.profiles(self.module_)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return each row's probability of each cluster, given its observed cells."""
        rows = self._read(X)[1]
        return tasks.as_array(self.module_.cluster_probabilities(rows))

    def predict(self, X: Any) -> np.ndarray:
        """Return each row's likeliest cluster. Cluster 0 is the largest."""
        return self.predict_proba(X).argmax(1)

    def fit_predict(self, X: Any, y: Any = None) -> np.ndarray:
        return self.fit(X).predict(X)


@estimator
class DPMixture(_Mixture):
    """A Dirichlet-process mixture of Gaussians, which finds its number of clusters itself.

    Examples
    --------
    >>> from sklearn.datasets import make_blobs
    >>> x, _ = make_blobs(500, centers=4, random_state=1)
    >>> DPMixture(random_state=0).fit(x).n_clusters_
    4
    """

    _modules = (DPMixtureModule,)

    n_components: int | None = None
    _: KW_ONLY
    alpha: float | None = None
    alpha_shape: float = 1.0
    alpha_rate: float = 1.0


@estimator
class FiniteMixture(_Mixture):
    """A variational mixture of a given number of Gaussians, under a Dirichlet prior on the weights.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> FiniteMixture(2, random_state=0).fit(load_iris().data).weights_.round(2)
    array([0.66, 0.34])
    """

    _modules = (FiniteMixtureModule,)

    n_components: int = 3
    _: KW_ONLY
    alpha: float = 1.0
