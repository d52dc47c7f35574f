"""What the estimators that predict a target share."""

import warnings
from collections.abc import Mapping
from dataclasses import field
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.exceptions import DataConversionWarning
from sklearn.metrics import r2_score
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, column_or_1d
from torch import Tensor

from lvm_lightning._options import checked
from lvm_lightning.core import tasks
from lvm_lightning.core.estimators.base import Estimator, as_data, estimator
from lvm_lightning.core.estimators.pairing import require_same_rows
from lvm_lightning.core.training.base import LatentModule
from lvm_lightning.data.columns.encoding import encode
from lvm_lightning.data.files.header import column_names
from lvm_lightning.data.files.table import Table
from lvm_lightning.errors import InputError
from lvm_lightning.supervised.base import BOUND, Level


@estimator
class _Predicts(Estimator):
    """The methods of a model that predicts y from X.

    Attributes
    ----------
    n_iter_ : int
        The number of iterations in the search for the hyperparameters.
    """

    column_types: Mapping[str, Any] | str | None = field(default=None, kw_only=True)

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit to X and y. Rows whose target is NaN are set aside, with a warning. Inputs may have gaps."""
        return self._fit(X, targets=self._targets(X, y))

    def _adopt(self, module: LatentModule) -> None:
        super()._adopt(module)
        self.n_iter_ = max(1, len(self.module_._curve()))

    def _targets(self, X: Any, y: Any, noise_std: Any = None) -> pd.DataFrame:
        if y is None:
            raise InputError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        data, targets = as_data(X), self._target_table(y)
        frame = data.frame if isinstance(data, Table) else pd.DataFrame(index=range(len(data)))
        if len(targets) != len(frame):
            raise InputError(f"X has {len(frame):,} rows and y has {len(targets):,}; give one target for each row.")
        require_same_rows(X, y, "y")
        require_same_rows(X, noise_std, "noise_std")
        for name in targets.columns.intersection(frame.columns) if isinstance(X, pd.DataFrame) else ():
            if name != "y" and frame[name].equals(targets[name].set_axis(frame.index)):
                raise InputError(f"X holds the target {name!r} itself; drop that column.")
        if targets.shape[1] == 1 and targets.columns[0] in (*frame, "noise_std"):
            targets.columns = pd.Index(["y"])
        targets = targets.rename(columns={"noise_std": "noise_std_"})
        if noise_std is not None:
            if np.ndim(noise_std) and np.shape(noise_std) != (len(frame),):
                raise InputError(f"noise_std has shape {np.shape(noise_std)}; give one number, or one for each row.")
            targets["noise_std"] = np.broadcast_to(np.asarray(noise_std, float), len(frame))
        return targets.set_axis(frame.index)

    def _target_table(self, y: Any) -> pd.DataFrame:
        y = y.detach().cpu() if isinstance(y, Tensor) else y
        y = y.to_pandas() if hasattr(y, "to_pandas") and hasattr(y, "columns") else y
        shape = y.shape if hasattr(y, "shape") else np.asarray(y).shape
        if self._module_class().needs.several_targets and len(shape) == 2 and shape[1] > 1:
            if isinstance(y, pd.DataFrame) and any(isinstance(name, str) for name in y.columns):
                return y.set_axis(column_names("y", list(y.columns), shape[1]), axis=1).reset_index(drop=True)
            return pd.DataFrame(np.asarray(y)).add_prefix("y")
        name = str(y.name) if isinstance(y, pd.Series) and y.name is not None else "y"
        cells = y if isinstance(y, pd.Series) else pd.Series(column_or_1d(y, warn=True))
        return pd.DataFrame({name: cells.infer_objects().array})

    def _inputs(self, X: Any) -> Tensor:
        rows = self._read(X)[1]
        if rows.ndim > 2 and not self.module_.schema.picture:
            raise InputError("X must have two dimensions, rows and columns; flatten images first.")
        return self.module_._flat(rows)

    def _log_likelihood(self, X: Any, y: Any, noise_std: Any = None) -> np.ndarray:
        rows, schema = self._inputs(X), self.module_.schema
        if (noise_std is None) != (schema.noise_std is None):
            raise InputError("Give noise_std here if, and only if, it was given to fit.")
        targets, fitted = self._targets(X, y, noise_std), [target.name for target in schema.targets]
        names = list(targets.columns[: -1 if schema.noise_std else None])
        if len(names) != len(fitted):
            raise InputError(f"y has {len(names)} column(s), and the model was fitted to {len(fitted)}.")
        names = (["noise_std"] if schema.noise_std else []) + (fitted if set(names) == set(fitted) else names)
        added = encode(Table(targets, "y"), schema.columns[rows.shape[1] :], names)
        return tasks.score(self.module_, torch.cat([rows.double(), added.double()], 1))

    def log_likelihood(self, X: Any, y: Any) -> np.ndarray:
        """Return log p(y | x) of each row, in nats and in the target's own units."""
        return self._log_likelihood(X, y)


class RegressorMethods(RegressorMixin, _Predicts):
    """The methods of a regression with a predictive distribution.

    Attributes
    ----------
    log_marginal_likelihood_ : float
        The training targets' log marginal likelihood at the best hyperparameters, in nats for all rows together and
        in the targets' own units. For a variational fit it is a lower bound.
    noise_variance_ : float or array (targets,)
        The variance of the noise, in the units of the target or of its logarithm. Counts have none.
    target_transform_ : "log" or None
        Whether the model is of the target's logarithm, as given or chosen.
    """

    def _adopt(self, module: LatentModule) -> None:
        super()._adopt(module)
        self.log_marginal_likelihood_ = marginal_likelihood_of(module)
        self.target_transform_ = "log" if self.module_._takes_logs else None
        noise = [value for key, value in module.fit_statistics.items() if key.startswith("noise_variance")]
        self.__dict__.pop("noise_variance_", None)
        if noise:
            self.noise_variance_ = noise[0] if len(noise) == 1 else np.array(noise)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R^2 over the targets that are observed. With several targets, it is the mean of theirs."""
        require_same_rows(X, y, "y")
        require_same_rows(X, sample_weight, "sample_weight")
        predicted = self.predict(X)
        with warnings.catch_warnings(action="ignore", category=DataConversionWarning):  # one column is fine here
            targets = self._target_table(y)
        names = [target.name for target in self.module_.schema.targets]
        truth = (targets[names] if set(targets) == set(names) else targets).to_numpy(float, na_value=np.nan)
        check_consistent_length(predicted, truth, sample_weight)
        weights = np.ones(len(truth)) if sample_weight is None else np.asarray(sample_weight)
        columns = zip(truth.T, predicted.reshape(len(truth), -1).T, ~np.isnan(truth.T), strict=True)
        return float(
            np.mean([r2_score(a[seen], b[seen], sample_weight=weights[seen]) for a, b, seen in columns if seen.any()])
        )

    @checked
    def predict_interval(self, X: Any, level: Level = 0.95) -> tuple[np.ndarray, ...]:
        """Return the lower and upper limits that hold a new observation with the probability `level`.

        Their tails are equal, so they are skewed as the target is. A count's are whole, and hold at least that much.
        """
        rows = self._inputs(X)
        return tuple(map(tasks.as_array, self.module_.predict_interval(rows, level)))

    def predict(self, X: Any, return_std: bool = False, *, noise: bool = True) -> Any:
        """Return the mean, and on request the standard deviation of a new observation, or without `noise` of f(x)."""
        rows = self._inputs(X)
        mean, std = tasks.predict(self.module_, rows, noise)
        return (mean, std) if return_std else mean


class ClassifierMethods(ClassifierMixin, _Predicts):
    """The methods of a classifier.

    Attributes
    ----------
    classes_ : array (classes,)
        The classes, in the order of `predict_proba`'s columns.
    """

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit to X and y. Rows whose class is missing are set aside, with a warning. Inputs may have gaps."""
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

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the share of the rows whose class is predicted rightly."""
        require_same_rows(X, y, "y")
        require_same_rows(X, sample_weight, "sample_weight")
        return float(super().score(X, y, sample_weight))


def marginal_likelihood_of(module: LatentModule) -> float:
    return module.fit_statistics[BOUND if BOUND in module.fit_statistics else "log_marginal_likelihood"]
