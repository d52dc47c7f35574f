"""Gaussian processes and their baselines as estimators. docs/gp.md describes the options and the attributes."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
from pydantic import PositiveInt
from sklearn.utils.validation import check_is_fitted

from lvm_lightning import models
from lvm_lightning._options import checked
from lvm_lightning.errors import InputError
from lvm_lightning.estimators.base import seed_of
from lvm_lightning.estimators.supervised import Classifies, Regresses
from lvm_lightning.training import tasks
from lvm_lightning.training.base import LatentModule
from lvm_lightning.training.global_state import seeded


class GPRegressor(Regresses):
    """Exact Gaussian-process regression. `kernel` is an expression such as "rbf + periodic(period=12) * rbf"."""

    _modules = (models.GPModule,)

    def __init__(
        self,
        kernel: str = "matern52",
        *,
        ard: bool = True,
        mean: str = "constant",
        noise_variance: float | str | None = None,
        restarts: int = 2,
        max_iter: int = 500,
        tol: float = 1e-8,
        column_types: Mapping[str, str] | None = None,
        accelerator: str = "cpu",
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self._store(locals())

    def fit(self, X: Any, y: Any = None, noise_std: Any = None) -> Self:
        """`noise_std` is each target's known standard deviation. Rows whose target is NaN are set aside."""
        return self._fit(X, targets=self._targets(X, y, noise_std))

    def _adopt(self, module: LatentModule) -> None:
        super()._adopt(module)
        self.kernel_: str = self.module_.kernel

    def predict(self, X: Any, return_std: bool = False, return_cov: bool = False, *, noise: bool = True) -> Any:
        """The mean, and on request the spread of new observations, or without `noise` of the function."""
        if return_std and return_cov:
            raise InputError("Ask for return_std or for return_cov, not both.")
        if return_std:
            return super().predict(X, return_std, noise=noise)
        rows = self._inputs(X)
        if return_cov:
            return tuple(map(tasks.as_array, self.module_.predict_joint(rows, noise)))
        return tasks.as_array(self.module_.predict_mean(rows))

    def log_likelihood(self, X: Any, y: Any, noise_std: Any = None) -> np.ndarray:
        """log p(y | x) of each row, in nats and in the target's own units."""
        return self._log_likelihood(X, y, noise_std)

    @checked
    def sample_y(self, X: Any, n_samples: PositiveInt = 1, random_state: Any = None, *, prior: bool = False) -> Any:
        """Functions from the posterior, or from the prior, at the rows of X: (rows, n_samples)."""
        rows = self._inputs(X)
        with seeded(seed_of(self.random_state if random_state is None else random_state), self.module_.device):
            return tasks.as_array(self.module_.sample_functions(rows, n_samples, prior))

    def leave_one_out(self) -> tuple[np.ndarray, ...]:
        """The mean and standard deviation of each training target, predicted from the other rows."""
        check_is_fitted(self)
        return tuple(map(tasks.as_array, self.module_._leave_one_out()))


class GPClassifier(Classifies):
    """Gaussian-process classification by the Laplace approximation; with many classes, each against the rest."""

    _modules = (models.GPClassifierModule,)

    def __init__(
        self,
        kernel: str = "rbf",
        *,
        ard: bool = True,
        restarts: int = 1,
        max_iter: int = 500,
        tol: float = 1e-8,
        column_types: Mapping[str, str] | None = None,
        accelerator: str = "cpu",
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self._store(locals())

    def _adopt(self, module: LatentModule) -> None:
        super()._adopt(module)
        self.kernel_: str = self.module_.kernel
        self.log_marginal_likelihood_ = module.fit_statistics["log_marginal_likelihood"]

    def latent_mean_and_variance(self, X: Any) -> tuple[np.ndarray, ...]:
        """Of the log-odds: (n,) of the second class where there are two, else (n, classes)."""
        rows = self._inputs(X)
        return tuple(tasks.as_array(values.squeeze(1)) for values in self.module_.predict_latent(rows))


class BayesianLinearRegression(Regresses):
    """A Gaussian prior on the weights of "linear", "polynomial" or "radial" `features` of standardized inputs."""

    _modules = (models.BayesianLinearModule,)

    def __init__(
        self,
        features: str = "linear",
        *,
        degree: int = 2,
        centers: int = 100,
        width: float | None = None,
        weight_variance: float | None = None,
        noise_variance: float | None = None,
        max_iter: int = 200,
        tol: float = 1e-12,
        column_types: Mapping[str, str] | None = None,
        accelerator: str = "cpu",
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self._store(locals())

    def _adopt(self, module: LatentModule) -> None:
        super()._adopt(module)
        intercept, self.coef_, self.coef_covariance_ = (part.cpu().numpy() for part in self.module_.coefficients())
        self.intercept_, self.coef_names_ = float(intercept), self.module_.features.names()
        self.weight_variance_ = module.fit_statistics["weight_variance"]

    @property
    def contrasts_(self) -> pd.DataFrame:
        """Each category's `difference` from its input's `reference` level, with its `sd`; for linear features."""
        check_is_fitted(self)
        return self.module_.contrasts()


class KNNClassifier(Classifies):
    """The vote of the `k` nearest rows in standardized inputs; by default `k_` is chosen by leave-one-out."""

    _modules = (models.KNNModule,)

    def __init__(
        self,
        k: int | None = None,
        *,
        column_types: Mapping[str, str] | None = None,
        accelerator: str = "cpu",
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self._store(locals())

    def _adopt(self, module: LatentModule) -> None:
        super()._adopt(module)
        self.k_: int = self.module_.k
