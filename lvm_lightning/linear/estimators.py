"""The linear family as estimators."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from lvm_lightning.core.estimators.base import estimator
from lvm_lightning.core.estimators.verbs import EmbeddingMethods, GenerativeMethods, ImputerMethods
from lvm_lightning.core.training.base import LatentModule
from lvm_lightning.errors import InputError
from lvm_lightning.linear.amortized import AmortizedFactorAnalysisModule, AmortizedPPCAModule
from lvm_lightning.linear.base import scales_by_column
from lvm_lightning.linear.bayesian_pca import BayesianPCAModule
from lvm_lightning.linear.diagnostics import reliability_table
from lvm_lightning.linear.factor_analysis import FactorAnalysisModule
from lvm_lightning.linear.item_factors import ItemFactors
from lvm_lightning.linear.parallel_analysis import parallel_analysis
from lvm_lightning.linear.pca import PCAModule, PPCAModule
from lvm_lightning.linear.sizing import sample_of


class _Linear(EmbeddingMethods):
    """Attributes have an entry for each column of X. A column that is not modelled has weights of 0.

    Attributes
    ----------
    mean_ : array (columns,)
        The mean mu.
    components_ : array (components, columns)
        The weights W', in the data's units.
    n_iter_ : int
        The number of iterations or epochs that the fit took.
    standardize_ : bool
        Whether each column is measured by its own standard deviation.
    """

    def _by_column(self, values: Tensor, otherwise: float = 0.0) -> np.ndarray:
        """Give `values` a row for each of X's columns, also for those that are not modelled."""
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
        self.standardize_ = scales_by_column(self.module_)
        self.noise_variance_ = self._by_column(noise) if self.standardize_ else float(noise[0])
        self.n_iter_ = max(map(len, module.history.values()), default=1)


@estimator
class _ExactOrAmortized(_Linear, GenerativeMethods):
    """One estimator for a model's two modules.

    Parameters
    ----------
    inference : {"exact", "amortized"}
        How the model is fitted: by EM, with `tol`, or by an `encoder` with `lr` and `patience`. There an iteration of
        `max_iter` is an epoch.

    Attributes
    ----------
    noise_variance_ : float or array (columns,)
        The noise variance in the data's units. It is an array where each column has its own scale.
    """

    _: KW_ONLY
    inference: str = "exact"
    parameter_uncertainty: bool = True
    column_types: Mapping[str, Any] | str | None = None
    max_iter: int = 1000
    tol: float = 1e-8
    encoder: str = "linear"
    lr: float = 0.01
    patience: int | str | None = "auto"
    optimizer: Callable | None = None
    scheduler: Callable | None = None
    batch_size: int | None = None
    max_epochs: int | None = None

    def _module_class(self) -> type[LatentModule]:
        if self.inference not in ("exact", "amortized"):
            raise InputError(f"inference cannot be {self.inference!r}: it should be 'exact' or 'amortized'.")
        return self._modules[self.inference == "amortized"]

    def _parameters_for(self, module: LatentModule) -> dict[str, Any]:
        return {"inference": "amortized" if isinstance(module, self._modules[1]) else "exact"}

    def _fit_settings(self) -> dict[str, Any]:
        settings, usual = super()._fit_settings(), inspect.signature(type(self)).parameters["max_iter"].default
        if self.inference == "amortized" and self.max_iter != usual:
            settings["max_epochs"] = min(self.max_iter, self.max_epochs or self.max_iter)
        return settings

    def _refuse_idle_parameters(self) -> None:
        exact, defaults = self.inference == "exact", inspect.signature(type(self)).parameters
        for name in ("encoder", "lr", "patience", "optimizer", "scheduler") if exact else ("tol",):
            if getattr(self, name) != defaults[name].default:
                other = "amortized" if exact else "exact"
                raise InputError(f"{name}={getattr(self, name)} applies only to inference={other!r}; leave it out.")


@estimator
class PCA(_Linear, ImputerMethods):
    """Principal component analysis, for data with or without gaps. It has no likelihood; PPCA has one.

    Attributes
    ----------
    components_ : array (components, columns)
        The orthonormal directions of most variance.
    explained_variance_ : array (components,)
        The variance along each, with n - 1 as the divisor.
    explained_variance_ratio_ : array (components,)
        Its share of the total variance.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> PCA(2).fit(load_iris().data).explained_variance_ratio_.round(3)
    array([0.925, 0.053])
    """

    _modules = (PCAModule,)

    n_components: int | None = None
    _: KW_ONLY
    standardize: bool = False
    parameter_uncertainty: bool = True
    column_types: Mapping[str, Any] | str | None = None
    max_iter: int = 1000
    tol: float = 1e-8

    def _adopt(self, module: LatentModule) -> None:
        super()._adopt(module)
        self.components_ = self._by_column(self.module_.directions).T
        self.explained_variance_ = self.module_.variances.cpu().numpy()
        self.explained_variance_ratio_ = self.explained_variance_ / float(self.module_.total_variance)
        del self.noise_variance_


@estimator
class PPCA(_ExactOrAmortized):
    """Probabilistic PCA by maximum likelihood: x ~ N(mean_, components_.T @ components_ + noise_variance_ I).

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> model = PPCA(2).fit(load_iris().data)
    >>> model.impute([[5.0, 3.5, float("nan"), 0.2]]).round(1)
    array([[5. , 3.5, 1.5, 0.2]])
    """

    _modules = (PPCAModule, AmortizedPPCAModule)

    n_components: int | None = None
    _: KW_ONLY
    standardize: bool | str = "auto"
    max_iter: int = 1000


@estimator
class FactorAnalysis(_ExactOrAmortized):
    """Factor analysis by maximum likelihood on all observed cells: x ~ N(mu, W W' + D), with D diagonal.

    `transform` gives the regression scores of the rotated factors. With a pattern, `components_std_`, `loadings_std_`
    and `factor_correlation_std_` have standard errors. With ordinal columns, `discriminations_` (columns, factors) and
    `intercepts_` (columns, levels - 1) are the a and d of P(x > k) = sigmoid(a'z + d_k), and `thresholds_` are the
    points at which a standardized latent response passes into the next level. They are NaN where a column is real or
    has no such level. `category_scores_` has the score of each level of an unordered category, by which its logit
    moves with a'z.

    Attributes
    ----------
    loadings_ : array (columns, factors)
        The standardized loadings after rotation; for oblique factors, the pattern.
    uniquenesses_ : array (columns,)
        The share of each column's variance that the factors leave unexplained.
    factor_correlation_ : array (factors, factors)
        The factors' correlations.
    explained_variance_ratio_ : array (factors,)
        Each factor's share of the standardized columns' variance.
    fit_statistics_ : dict
        The `dof` and `bic`. Where the columns' covariance can be estimated, also `srmr` and `kmo`, and where the fit
        can be tested, `chi_square`, `p_value`, `cfi`, `tli`, and `rmsea` with `rmsea_lower` and `rmsea_upper`.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> model = FactorAnalysis(3, rotation="oblimin").fit(load_wine().data)
    >>> model.loadings_.shape, model.fit_statistics_["dof"]
    ((13, 3), 42)
    """

    _modules = (FactorAnalysisModule, AmortizedFactorAnalysisModule)

    n_components: int | None = None
    _: KW_ONLY
    rotation: str | None = None
    pattern: Mapping[str, Sequence[str]] | None = None
    orthogonal: bool = False
    likelihood: str = "gaussian"
    max_iter: int = 2000

    def _module_class(self) -> type[LatentModule]:
        if (self.pattern is not None or self.orthogonal) and self.inference == "amortized":
            raise InputError(
                f"{'pattern' if self.pattern else 'orthogonal'} needs inference='exact'; leave one of them out."
            )
        if self.likelihood != "gaussian" and self.inference == "amortized":
            raise InputError(f"likelihood={self.likelihood} needs inference='exact'; leave one of them out.")
        return super()._module_class()

    @property
    def reliability_(self) -> pd.DataFrame:
        """Each factor's `omega` and `alpha`, its `items` and `reversed` ones, and any `omega_hierarchical`."""
        check_is_fitted(self)
        return reliability_table(self.module_)

    def _adopt(self, module: LatentModule) -> None:
        super()._adopt(module)
        self.loadings_ = self._by_column(self.module_.loadings)
        self.uniquenesses_ = self._by_column(self.module_.solution.uniquenesses, 1.0)
        self.factor_correlation_ = self.module_.solution.factor_correlation.cpu().numpy()
        self.explained_variance_ratio_ = self.module_.solution.explained_variance_ratio.cpu().numpy()
        self.fit_statistics_ = dict(module.fit_statistics)
        of_errors = "components_std_", "loadings_std_", "factor_correlation_std_"
        for name in (*of_errors, "discriminations_", "intercepts_", "thresholds_", "category_scores_"):
            self.__dict__.pop(name, None)
        if isinstance(part := self.module_.gaussian, ItemFactors) and len(part.ordinal):
            slopes = part.pattern().index_fill(0, part.real, np.nan)
            tables = (self._by_column(own, np.nan) for own in (slopes, part.intercept_table(), part.thresholds()))
            self.discriminations_, self.intercepts_, self.thresholds_ = tables
            if part.unordered:
                columns = zip((module.schema.columns[j] for j in part.unordered), part.scores.tolist(), strict=True)
                self.category_scores_ = {
                    own.name: dict(zip(own.categories, scores, strict=False)) for own, scores in columns
                }
        if (mask := self.module_.solution.mask) is not None:
            self.components_ = np.where(self._by_column(mask).T > 0, self.components_, 0)
        if len(errors := getattr(module, "weight_std", ())):
            self.components_std_ = self._by_column(self.module_.gaussian.unit[:, None] * errors).T
            self.loadings_std_ = self._by_column(self.module_.loadings_std)
            self.factor_correlation_std_ = self.module_.factor_correlation_std.cpu().numpy()

    def parallel_analysis(self, X: Any) -> pd.DataFrame:
        """Return each eigenvalue of X's correlation matrix, its 95% point for noise, and whether to keep its factor."""
        rows = self._read(X)[1]
        count, observed, chance = parallel_analysis(self.module_.schema.modelled(sample_of(rows)))
        columns = {"eigenvalue": observed, "noise": chance, "keep": torch.arange(len(observed)) < count}
        return pd.DataFrame({name: values.numpy() for name, values in columns.items()}, range(1, len(observed) + 1))


@estimator
class BayesianPCA(_Linear, GenerativeMethods):
    """Bayesian PCA, which finds its own number of components by automatic relevance determination.

    Attributes
    ----------
    noise_variance_ : float or array (columns,)
        The noise variance in the data's units. It is an array where each column has its own scale.
    elbo_ : float
        The evidence lower bound, in nats per row and with all its constants.
    view_names_ : list of str
        The names of any views.
    view_variance_ratio_ : array (views, components) or None
        The mean share of a column's variance that each component explains in each view.

    Examples
    --------
    >>> import numpy as np
    >>> random = np.random.default_rng(0)
    >>> x = random.normal(size=(300, 3)) @ random.normal(size=(3, 10)) + 0.1 * random.normal(size=(300, 10))
    >>> BayesianPCA().fit(x).n_components_
    3
    """

    _modules = (BayesianPCAModule,)

    n_components: int | None = None
    _: KW_ONLY
    column_types: Mapping[str, Any] | str | None = None
    views: Mapping[str, str | Sequence[str]] | None = None
    noise: str = "auto"
    standardize: bool | str = "auto"
    prior_shape: float = 1e-3
    prior_rate: float = 1e-6
    mean_precision: float = 1e-3
    max_iter: int = 2000
    tol: float = 1e-6

    def _adopt(self, module: LatentModule) -> None:
        super()._adopt(module)
        self.elbo_ = module.fit_statistics.get("elbo", np.nan)
        self.view_names_ = self.module_.view_names
        self.view_variance_ratio_ = self.module_.view_variance_ratio.cpu().numpy() if self.view_names_ else None
