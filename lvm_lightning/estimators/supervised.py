"""What the estimators that predict a target share."""

from collections.abc import Mapping
from dataclasses import field
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d
from torch import Tensor

from lvm_lightning.data.columns.encoding import encode
from lvm_lightning.data.columns.targets import require_inputs
from lvm_lightning.data.files.table import Table
from lvm_lightning.errors import InputError
from lvm_lightning.estimators.base import Estimator, as_data, estimator
from lvm_lightning.training import tasks
from lvm_lightning.training.base import LatentModule


@estimator
class _Predicts(Estimator):
    """The methods of a model that predicts y from X.

    Attributes
    ----------
    n_iter_ : int
        The number of iterations in the search for the hyperparameters.
    """

    column_types: Mapping[str, str] | None = field(default=None, kw_only=True)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = False
        return tags

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit to X and y. Rows whose target is NaN are set aside, with a warning. Every input must be given."""
        return self._fit(X, targets=self._targets(X, y))

    def _adopt(self, module: LatentModule) -> None:
        super()._adopt(module)
        self.n_iter_ = max(1, len(module.history.get("train/log_marginal_likelihood", ())))

    def _targets(self, X: Any, y: Any, noise_std: Any = None) -> pd.DataFrame:
        if y is None:
            raise InputError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        if not isinstance(table := as_data(X), Table):
            raise InputError("X must have two dimensions, rows and columns; flatten images first.")
        name = str(y.name) if isinstance(y, pd.Series) and y.name is not None else "y"
        if not isinstance(y, pd.Series):
            y = column_or_1d(y.detach().cpu() if isinstance(y, Tensor) else y, warn=True)
        if len(y) != len(table.frame):
            raise InputError(f"X has {len(table.frame):,} rows and y has {len(y):,}; give one target for each row.")
        if isinstance(X, pd.DataFrame) and name != "y" and name in table.frame and X[name].equals(y):
            raise InputError(f"X holds the target {name!r} itself; drop that column.")
        targets = pd.DataFrame({"y" if name in table.frame else name: pd.Series(y).infer_objects().array})
        if noise_std is not None:
            if np.ndim(noise_std) and np.shape(noise_std) != (len(y),):
                raise InputError(f"noise_std has shape {np.shape(noise_std)}; give one number, or one for each row.")
            targets["noise_std"] = np.broadcast_to(np.asarray(noise_std, float), len(y))
        return targets.set_axis(table.frame.index)

    def _inputs(self, X: Any) -> Tensor:
        table, rows = self._read(X)
        if table is not None:
            require_inputs(self.module_.schema.inputs, rows, table)
        return rows

    def _log_likelihood(self, X: Any, y: Any, noise_std: Any = None) -> np.ndarray:
        rows, schema = self._inputs(X), self.module_.schema
        if (noise_std is None) != (schema.noise_std is None):
            raise InputError("Give noise_std here if, and only if, it was given to fit.")
        targets = Table(self._targets(X, y, noise_std), "y")
        added = encode(targets, schema.columns[rows.shape[1] :], list(targets.frame)[::-1])
        return tasks.score(self.module_, torch.cat([rows.double(), added.double()], 1))

    def log_likelihood(self, X: Any, y: Any) -> np.ndarray:
        """Return log p(y | x) of each row, in nats and in the target's own units."""
        return self._log_likelihood(X, y)


class Regresses(RegressorMixin, _Predicts):
    """The methods of a regression with a predictive distribution.

    Attributes
    ----------
    log_marginal_likelihood_ : float
        The training targets' log marginal likelihood at the best hyperparameters, in nats for all rows together.
    noise_variance_ : float
        The variance of the noise, in the target's units.
    """

    def _adopt(self, module: LatentModule) -> None:
        super()._adopt(module)
        self.log_marginal_likelihood_ = module.fit_statistics["log_marginal_likelihood"]
        self.noise_variance_ = module.fit_statistics["noise_variance"]

    def predict(self, X: Any, return_std: bool = False, *, noise: bool = True) -> Any:
        """Return the mean, and on request the standard deviation of a new observation, or without `noise` of f(x)."""
        rows = self._inputs(X)
        mean, std = tasks.predict(self.module_, rows, noise)
        return (mean, std) if return_std else mean


class Classifies(ClassifierMixin, _Predicts):
    """The methods of a classifier.

    Attributes
    ----------
    classes_ : array (classes,)
        The classes, in the order of `predict_proba`'s columns.
    """

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit to X and y. Rows whose class is missing are set aside, with a warning. Every input must be given."""
        targets = self._targets(X, y)
        if (labels := targets.iloc[:, 0].dropna()).dtype.kind == "f":
            check_classification_targets(labels.to_numpy(float))
        return self._fit(X, targets=targets)

    def _adopt(self, module: LatentModule) -> None:
        super()._adopt(module)
        self.classes_ = np.array(module.schema.columns[-1].categories)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return each row's probability of each of `classes_`."""
        rows = self._inputs(X)
        return tasks.probabilities(self.module_, rows)

    def predict(self, X: Any) -> np.ndarray:
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]
