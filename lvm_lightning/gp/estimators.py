"""Gaussian processes as estimators."""

from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np
from pydantic import PositiveInt
from sklearn.utils.validation import check_is_fitted

from lvm_lightning._options import checked
from lvm_lightning.core import tasks
from lvm_lightning.core.estimators.base import estimator, seed_of
from lvm_lightning.core.training.base import LatentModule
from lvm_lightning.core.training.global_state import seeded
from lvm_lightning.errors import InputError
from lvm_lightning.gp.module import GPClassifierModule, GPModule
from lvm_lightning.supervised.estimators import ClassifierMethods, RegressorMethods, marginal_likelihood_of


@estimator
class GPRegressor(RegressorMethods):
    """Gaussian-process regression, averaged over the posterior of its hyperparameters where rows are few.

    Attributes
    ----------
    kernel_ : str
        The kernel expression with its values at the posterior's mode. With several targets, its variance is the first
        one's.
    target_correlation_ : array (targets, targets)
        The correlations of the targets' functions.
    fit_statistics_ : dict
        More figures of the fit, such as `hyperparameter_draws`, `inducing`, `degrees_of_freedom` or `shape`.

    Examples
    --------
    >>> import numpy as np
    >>> x = np.linspace(0, 6, 40)[:, None]
    >>> y = np.sin(x[:, 0]) + np.random.default_rng(0).normal(0, 0.05, 40)
    >>> mean, std = GPRegressor("rbf").fit(x, y).predict([[1.5]], return_std=True)
    >>> mean.round(1)
    array([1.])
    """

    _modules = (GPModule,)

    kernel: str = "matern52"
    _: KW_ONLY
    ard: bool = True
    hyperparameters: str = "posterior"
    mean: str = "constant"
    noise_variance: float | str | None = None
    inducing: int | None = None
    likelihood: str = "gaussian"
    target_transform: str | None = "auto"
    network: Any = None
    restarts: int = 2
    max_iter: int = 500
    tol: float = 1e-8

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any = None, noise_std: Any = None) -> Self:
        """Fit to X and y, which may have a column for each of several targets. Rows without y are set aside.

        `noise_std` is the known standard deviation of each row's target.
        """
        return self._fit(X, targets=self._targets(X, y, noise_std))

    def _adopt(self, module: LatentModule) -> None:
        super()._adopt(module)
        self.kernel_: str = self.module_.kernel
        self.target_correlation_ = self.module_._target_correlation().cpu().numpy()
        self.fit_statistics_ = dict(module.fit_statistics)

    def predict(self, X: Any, return_std: bool = False, return_cov: bool = False, *, noise: bool = True) -> Any:
        """Return the mean, and on request the spread of new observations, or without `noise` of the function."""
        if return_std and return_cov:
            raise InputError("Ask for return_std or for return_cov, not both.")
        if return_std:
            return super().predict(X, return_std, noise=noise)
        rows = self._inputs(X)
        if return_cov:
            return tuple(map(tasks.as_array, self.module_.predict_joint(rows, noise)))
        return tasks.as_array(self.module_.predict_mean(rows))

    def log_likelihood(self, X: Any, y: Any, noise_std: Any = None) -> np.ndarray:
        """Return log p(y | x) of each row, in nats and in the target's own units."""
        return self._log_likelihood(X, y, noise_std)

    @checked
    def sample_y(self, X: Any, n_samples: PositiveInt = 1, random_state: Any = None, *, prior: bool = False) -> Any:
        """Draw functions from the posterior, or from the prior, at the rows of X: (rows, n_samples)."""
        rows = self._inputs(X)
        with seeded(seed_of(self.random_state if random_state is None else random_state), self.module_.device):
            return tasks.as_array(self.module_.sample_functions(rows, n_samples, prior))

    def leave_one_out(self) -> tuple[np.ndarray, ...]:
        """Return the mean and standard deviation of each training target, predicted from the other rows."""
        check_is_fitted(self)
        y, left_out = self.module_._left_out()
        return tuple(part.where(~y.isnan(), y).squeeze(1).cpu().numpy() for part in left_out.mean_and_std())


@estimator
class GPClassifier(ClassifierMethods):
    """Gaussian-process classification by the Laplace approximation. With many classes, each is set against the rest.

    Attributes
    ----------
    kernel_ : str
        The kernel expression with its values at the posterior's mode.
    log_marginal_likelihood_ : float
        Laplace's approximation to the training classes' log marginal likelihood, in nats for all rows together. With
        inducing inputs it is a lower bound.

    Examples
    --------
    >>> x, y = [[float(i)] for i in range(20)], ["low"] * 10 + ["high"] * 10
    >>> GPClassifier().fit(x, y).predict([[2.0], [17.0]]).tolist()
    ['low', 'high']
    """

    _modules = (GPClassifierModule,)

    kernel: str = "rbf"
    _: KW_ONLY
    ard: bool = True
    hyperparameters: str = "posterior"
    inducing: int | None = None
    restarts: int = 1
    max_iter: int = 500
    tol: float = 1e-8

    def _adopt(self, module: LatentModule) -> None:
        super()._adopt(module)
        self.kernel_: str = self.module_.kernel
        self.log_marginal_likelihood_ = marginal_likelihood_of(module)

    def latent_mean_and_variance(self, X: Any) -> tuple[np.ndarray, ...]:
        """Return the log-odds' mean and variance: (n,) for the second of two classes, and else (n, classes)."""
        rows = self._inputs(X)
        return tuple(tasks.as_array(values.squeeze(1)) for values in self.module_.predict_latent(rows))
