"""The baselines as estimators."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any

import pandas as pd
from sklearn.utils.validation import check_is_fitted

from lvm_lightning.baselines.bayesian_linear import BayesianLinearModule
from lvm_lightning.baselines.kde import KDEModule
from lvm_lightning.baselines.knn import KNNModule
from lvm_lightning.core.estimators.base import estimator
from lvm_lightning.core.estimators.verbs import GenerativeMethods
from lvm_lightning.core.training.base import LatentModule
from lvm_lightning.supervised.estimators import ClassifierMethods, RegressorMethods


@estimator
class KernelDensity(GenerativeMethods):
    """A kernel density estimate with a Gaussian on each row: the baseline for the mixtures.

    Attributes
    ----------
    bandwidth_ : array (modelled columns,)
        The Gaussians' standard deviation in each column's own units.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> KernelDensity().fit(load_iris().data).sample(3).shape
    (3, 4)
    """

    _modules = (KDEModule,)

    bandwidth: str | float = "leave_one_out"
    _: KW_ONLY
    column_types: Mapping[str, Any] | str | None = None

    def _adopt(self, module: LatentModule) -> None:
        super()._adopt(module)
        self.bandwidth_ = module.fit_statistics["bandwidth"] * self.module_.standardizer.unit.cpu().numpy()


@estimator
class BayesianLinearRegression(RegressorMethods):
    """Bayesian linear regression, with a Gaussian prior on the weights of fixed features.

    Attributes
    ----------
    coef_ : array (features,)
        The weights' posterior mean. With linear features it is in the inputs' own units.
    coef_covariance_ : array (features, features)
        Their posterior covariance.
    coef_names_ : list of str
        The features' names.
    intercept_ : float
        The intercept's posterior mean.
    weight_variance_ : float
        The weights' prior variance, or the geometric mean of its posterior.

    Examples
    --------
    >>> import numpy as np
    >>> x = np.random.default_rng(0).normal(size=(200, 3))
    >>> BayesianLinearRegression().fit(x[:, :2], x @ [2, -1, 0.1]).coef_.round(1)
    array([ 2., -1.])
    """

    _modules = (BayesianLinearModule,)

    features: str = "linear"
    _: KW_ONLY
    degree: int = 2
    centers: int = 100
    width: float | None = None
    weight_variance: float | None = None
    noise_variance: float | None = None
    target_transform: str | None = "auto"
    max_iter: int = 200
    tol: float = 1e-12

    def _adopt(self, module: LatentModule) -> None:
        super()._adopt(module)
        intercept, self.coef_, self.coef_covariance_ = (part.cpu().numpy() for part in self.module_.coefficients())
        self.intercept_, self.coef_names_ = float(intercept), self.module_.features.names()
        self.weight_variance_ = module.fit_statistics["weight_variance"]

    @property
    def contrasts_(self) -> pd.DataFrame:
        """Each category's `difference` from its input's `reference` level, with its `sd`; for linear features."""
        check_is_fitted(self)
        return self.module_._contrasts()


@estimator
class KNNClassifier(ClassifierMethods):
    """Classification by the vote of the nearest rows in standardized inputs: the baseline for `GPClassifier`.

    Attributes
    ----------
    k_ : int
        The number of neighbours that was given or chosen.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> x, y = load_iris(return_X_y=True)
    >>> KNNClassifier(5).fit(x, y).predict(x[[0, 60, 120]])
    array([0, 1, 2])
    """

    _modules = (KNNModule,)

    k: int | None = None

    def _adopt(self, module: LatentModule) -> None:
        super()._adopt(module)
        self.k_: int = self.module_.k
