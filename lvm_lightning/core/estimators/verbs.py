"""The methods that estimators have in common, by what their model can do."""

import copy
import warnings
from typing import Any

import numpy as np
import pandas as pd
from pydantic import PositiveInt
from sklearn.base import TransformerMixin
from sklearn.utils import check_array
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from lvm_lightning._options import checked
from lvm_lightning.core import imputations, tasks
from lvm_lightning.core.estimators.base import Estimator, seed_of
from lvm_lightning.core.training.base import LatentModule
from lvm_lightning.core.training.progress import showing_progress
from lvm_lightning.data.columns.exact import LARGEST_WHOLE, rounded_like
from lvm_lightning.data.files.table import Table
from lvm_lightning.errors import InputError


class EmbeddingMethods(TransformerMixin, Estimator):
    """The methods of a model with a latent vector.

    Attributes
    ----------
    n_components_ : int
        The number of latent dimensions.
    """

    def _adopt(self, module: LatentModule) -> None:
        super()._adopt(module)
        self.n_components_: int = getattr(module, "latent_dim", 0)

    def transform(self, X: Any, return_std: bool = False) -> Any:
        """Return each row's posterior mean in the latent space, and on request its standard deviation."""
        rows = self._read(X)[1]
        mean, std = tasks.embed(self.module_ if return_std else tasks.for_point_estimates(self.module_), rows)
        if return_std and std is None:
            raise InputError(f"{type(self).__name__} has no posterior, so no standard deviation; use PPCA.")
        mean = mean.astype(float, copy=False)
        return (mean, np.asarray(std, float)) if return_std else mean

    def inverse_transform(self, Z: Any) -> Any:
        """Return the expected row at each latent point. A categorical column gets its likeliest category."""
        check_is_fitted(self)
        with np.printoptions(threshold=6):  # scikit-learn's refusal prints the array
            z = check_array(Z, dtype=np.float64, order="C", ensure_min_features=0)
        if z.shape[1] != self.n_components_:
            raise InputError(f"Z has {z.shape[1]} columns, and the model has {self.n_components_} components.")
        rows = self._as_given(tasks.from_latent(self.module_, z))
        return rows.set_axis(Z.index) if isinstance(rows, pd.DataFrame) and isinstance(Z, pd.DataFrame) else rows

    @available_if(lambda self: all(hasattr(module, "reconstruct") for module in self._modules))
    def reconstruct(self, X: Any) -> Any:
        """Return the expected row at each row's posterior mean, in X's units and without the model's noise."""
        table, rows = self._read(X)
        result = self._as_given(tasks.reconstruct(tasks.for_point_estimates(self.module_), rows))
        if table is None:
            return result.reshape(np.shape(X))
        return result.set_axis(table.frame.index) if isinstance(result, pd.DataFrame) else result

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        check_is_fitted(self)
        return np.array(tasks.latent_names_of(self.module_), dtype=object)


class ImputerMethods(Estimator):
    """The methods of a model that can fill gaps."""

    def impute(self, X: Any, return_std: bool = False, *, draws: int | None = None, random_state: Any = None) -> Any:
        """Return X with its gaps filled, as a DataFrame if it was one.

        With `return_std`, also return each cell's standard deviation, or for a category its probability. These are 0
        and 1 for an observed cell, and NaN in a column that is not modelled.

        With `draws`, return a list of that many tables whose gaps are drawn at random, for multiple imputation.
        Without a `random_state` the estimator's own is used.
        """
        return self._imputations(X, *self._read(X), return_std, draws=draws, random_state=random_state)

    @checked
    def _imputations(
        self, X: Any, table: Any, rows: Any, return_std: Any, *, draws: PositiveInt | None, random_state: Any
    ) -> Any:
        if draws is None:
            if random_state is not None:
                raise InputError("random_state applies only beside draws; leave it out.")
            return self._imputed(X, table, rows, return_std)
        if return_std:
            raise InputError("Ask for return_std or for draws, not both.")
        seed, model, tables = seed_of(self.random_state if random_state is None else random_state), copy.copy(self), []
        for completed in imputations.completions(self.module_, rows, draws, seed):
            model.module_ = completed
            tables.append(model._imputed(X, table, rows, False))
        if caveat := imputations.caveat(self.module_, rows):
            warnings.warn(caveat, stacklevel=5)
        return tables

    def _imputed(self, X: Any, table: Table | None, rows: Any, return_std: bool) -> Any:
        module = self.module_ if return_std else tasks.for_point_estimates(self.module_)
        if table is None:
            filled, std = (part.reshape(np.shape(X)) for part in tasks.impute_images(module, rows))
            return (filled, std) if return_std else filled
        values, spreads = tasks.impute(module, table, rows)
        cells = table.frame
        results = [tasks.fill_gaps(cells, cells.isna(), values), spreads.reindex(columns=cells.columns)]
        if isinstance(X, pd.DataFrame):
            results = [frame.set_axis(X.columns, axis=1) for frame in results]
        elif not table.named:
            results = [frame.to_numpy(copy=True) for frame in results]
            results[0] = _with_large_integers(X, results[0])
        return tuple(results) if return_std else results[0]


def _with_large_integers(X: Any, filled: np.ndarray) -> np.ndarray:
    """Return the filled array in X's own type, if X holds integers that floats would round."""
    if not (filled.dtype.kind == "f" and np.abs(filled[np.isfinite(filled)]).max(initial=0) >= LARGEST_WHOLE):
        return filled
    given = np.ma.asarray(X.detach().cpu() if isinstance(X, Tensor) else X)
    if given.dtype.kind not in "iu":
        return filled
    cells, gaps = given.data.copy(), np.ma.getmaskarray(given)
    cells[gaps] = rounded_like(filled[gaps], pd.Series(cells[0]))
    return cells


class GenerativeMethods(ImputerMethods):
    """The methods of a model with a likelihood."""

    def score_samples(self, X: Any) -> np.ndarray:
        """Return the log-likelihood of each row's observed cells, in nats and in the data's own units."""
        rows = self._read(X, keeps_wild_cells=True)[1]
        with showing_progress(bool(self.verbose)):
            return tasks.score(self.module_, rows)

    def score(self, X: Any, y: Any = None) -> float:
        """Return the mean of `score_samples`. Higher is better."""
        return float(self.score_samples(X).mean())

    @checked
    def sample(self, n: PositiveInt = 1, random_state: Any = None) -> Any:
        """Draw n new rows. Without a `random_state` the estimator's own is used."""
        check_is_fitted(self)
        seed = seed_of(self.random_state if random_state is None else random_state)
        return self._as_given(tasks.sample(self.module_, n, seed))
