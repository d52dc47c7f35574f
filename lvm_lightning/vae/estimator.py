"""The variational autoencoder as an estimator."""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from pydantic import NonNegativeInt, PositiveInt
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from lvm_lightning._options import checked
from lvm_lightning.core import tasks
from lvm_lightning.core.estimators.base import as_data, estimator, seed_of
from lvm_lightning.core.estimators.pairing import require_same_rows
from lvm_lightning.core.estimators.verbs import EmbeddingMethods, GenerativeMethods
from lvm_lightning.core.numerics.memory import require_memory
from lvm_lightning.core.training.base import LatentModule
from lvm_lightning.data import sparse
from lvm_lightning.data.columns.conditions import as_condition_table, choose_conditions, conditions_from
from lvm_lightning.data.files.table import Table
from lvm_lightning.data.schema import Needs
from lvm_lightning.data.splits.division import Division, Holdout
from lvm_lightning.data.splits.new_levels import with_untrained_levels
from lvm_lightning.data.splits.parts import Part, Splits
from lvm_lightning.errors import InputError
from lvm_lightning.vae import extension
from lvm_lightning.vae.module import VAEModule


def _has_clusters(model: "VAE") -> bool:
    return model.prior == "stick_breaking"


@estimator
class VAE(EmbeddingMethods, GenerativeMethods):
    """A variational autoencoder for tables with gaps and categories, and for images (n, channels, height, width).

    With a likelihood of counts, X may be a SciPy sparse matrix. With prior="stick_breaking" it has `predict`,
    `predict_proba` and `n_clusters_`.

    `fit(X, condition=)` models X given that condition, which the other methods then take too. It is the name of a
    column of X or a list of names, or values: one for each row or for all rows, or a data frame or dictionary of them.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> x = load_iris().data
    >>> VAE(2, random_state=0).fit(x).transform(x).shape
    (150, 2)
    """

    _modules = (VAEModule,)

    n_components: int | None = None
    _: KW_ONLY
    likelihood: str | nn.Module = "auto"
    variance: str = "shared"
    parameter_uncertainty: bool = True
    network: str = "auto"
    hidden: Sequence[int] | None = None
    activation: str = "silu"
    encoder: nn.Module | None = None
    decoder: nn.Module | None = None
    prior: str | nn.Module = "standard"
    prior_components: int = 50
    beta: float = 1.0
    total_correlation: float | None = None
    warmup_epochs: int = 0
    free_bits: float = 0.0
    importance_samples: int = 1
    eval_samples: int = 200
    proposal: str = "encoder"
    lr: float = 3e-3
    patience: int | str | None = "auto"
    cuda_graph: bool = True
    optimizer: Callable | None = None
    scheduler: Callable | None = None
    batch_size: int | None = None
    max_epochs: int | None = None
    val_fraction: float | None = None
    column_types: Mapping[str, Any] | str | None = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.positive_only = self.likelihood in ("negative_binomial", "poisson")
        return tags

    def fit(self, X: Any, y: Any = None, condition: Any = None) -> Self:
        """Fit to an array, DataFrame, tensor or sparse matrix, with NaN for missing. `y` is ignored."""
        return self._fit(X, condition=condition)

    def fit_transform(self, X: Any, y: Any = None, condition: Any = None) -> Any:
        return self.fit(X, condition=condition).transform(X, condition=condition)

    def _splits(self, X: Any, needs: Needs, condition: Any = None, **options: Any) -> tuple[Splits, dict[str, Any]]:  # type: ignore[override]
        types: Any = options.get("column_types") or {}
        types, columns, values = types if isinstance(types, str) else dict(types), (), None
        chosen = {key: options.get(key) for key in ("val_fraction", "column_types")}
        if names := _columns_named(X, condition):
            X, condition = X.drop(columns=names), X[names]
        elif isinstance(condition, str):
            raise InputError(f"X has no column {condition!r}; give condition a column's name, or a value for each row.")
        if condition is not None:
            require_same_rows(X, condition, "condition")
            table = as_condition_table(condition, _length(X))
            if isinstance(X, pd.DataFrame):  # a column that is given as the condition is not modelled too
                given = (name for name in table.frame if name in X)
                X = X.drop(columns=[name for name in given if X[name].tolist() == table.frame[name].tolist()])
            own = {name: types.pop(name) for name in table.frame if isinstance(types, dict) and name in types}
            columns, values = choose_conditions(table, list(table.frame), own, _numbers_in(X))  # type: ignore[assignment]
        if not scipy.sparse.issparse(X):
            splits = super()._splits(
                X, needs, val_fraction=chosen["val_fraction"], column_types=types, conditions=values
            )[0]
        elif needs.counts:
            if types and types != "count":
                raise InputError("column_types does not apply to a sparse matrix, which holds counts; leave it out.")
            about = Part(torch.empty(X.shape[0], 0), conditions=values)
            splits = sparse.split_matrix("X", sparse.as_counts(X, "X"), about, needs, Holdout(chosen["val_fraction"]))
        else:
            raise TypeError("Sparse data needs likelihood='negative_binomial' or 'poisson'; else give X.toarray().")
        return with_untrained_levels(replace(splits, schema=replace(splits.schema, conditions=columns))), chosen

    def _adopt(self, module: LatentModule) -> None:
        super()._adopt(module)
        self.__dict__.pop("n_clusters_", None)
        if hasattr(module, "n_clusters"):
            self.n_clusters_ = module.n_clusters

    def extend(self, X: Any, condition: Any = None) -> Self:
        """Learn the condition's new levels in X, such as a later batch. Other levels' answers stay the same."""
        check_is_fitted(self)
        if not (schema := self.module_.schema).conditions:
            raise InputError("extend learns new levels of a condition, and this model has none; fit with condition=.")
        given = self._condition_for(X, condition)
        table = as_condition_table(given, _length(X), [column.name for column in schema.conditions])
        columns = extension.with_new_levels(schema.conditions, table)
        values, needs, holdout = (
            conditions_from(given, columns, _length(X)),
            self.module_.needs,
            Holdout(self.val_fraction),
        )
        if scipy.sparse.issparse(X) and needs.counts:
            about = Part(torch.empty(X.shape[0], 0), conditions=values)
            parts = sparse.split_matrix("X", sparse.as_counts(X, "X"), about, needs, holdout).parts
        else:
            whole = Part(self._read(X)[1], conditions=values)
            parts = Division(len(whole), needs, holdout, conditions=values).parts_of(whole)
        splits = Splits("X", replace(schema, conditions=columns), parts)
        was_converged, settings = self.converged_, self._fit_settings()
        self._adopt(extension.extended(self.module_, splits, seed=seed_of(self.random_state), **settings))
        if was_converged and not self.converged_:
            warnings.warn("VAE.extend did not converge; raise max_epochs.", ConvergenceWarning, stacklevel=2)
        return self

    def _conditions(self, X: Any, condition: Any, rows: int) -> Tensor | None:
        check_is_fitted(self)
        if columns := self.module_.schema.conditions:
            return conditions_from(self._condition_for(X, condition), columns, rows)
        if condition is not None:
            raise InputError("This model was fitted without a condition; leave condition out.")
        return None

    def _condition_for(self, X: Any, condition: Any) -> Any:
        """Return the values that the user gave, or the columns of X that hold them."""
        wanted = [column.name for column in self.module_.schema.conditions]
        if names := _columns_named(X, wanted if condition is None else condition):
            condition = X[names] if condition is None or set(names) == set(wanted) else X[names].to_numpy()
        if condition is None:
            raise InputError(f"This model is conditioned on {', '.join(map(repr, wanted))}; give condition=.")
        if not (isinstance(condition, pd.Series) and set(condition.index) == set(wanted)):  # one line for all rows
            require_same_rows(X, condition, "condition", wanted)
        return condition

    def _given(self, conditions: Tensor | None) -> Self:
        """Return a copy on which the methods of any estimator apply under these conditions."""
        other = copy.copy(self)
        other.module_ = tasks.given(self.module_, conditions)
        return other

    def _blocks(self, X: Any, condition: Any) -> Iterator[tuple[Self, Any]]:
        conditions = self._conditions(X, condition, _length(X))
        if not (scipy.sparse.issparse(X) and self.module_.needs.counts):
            yield self._given(conditions), X
            return
        rows = sparse.SparseRows(sparse.as_counts(X, "X"), np.arange(X.shape[0]))
        for places in rows.places():
            yield self._given(None if conditions is None else conditions[places]), rows.matrix[places].toarray()

    def _apply(self, method: Callable[..., Any], X: Any, condition: Any, *args: Any) -> Any:
        results = [method(model, block, *args) for model, block in self._blocks(X, condition)]
        if len(results) == 1:
            return results[0]
        return (
            tuple(map(np.concatenate, zip(*results, strict=True)))
            if isinstance(results[0], tuple)
            else np.concatenate(results)
        )

    def transform(self, X: Any, return_std: bool = False, condition: Any = None) -> Any:
        """Return each row's posterior mean in the latent space, and on request its standard deviation."""
        return self._apply(EmbeddingMethods.transform, X, condition, return_std)

    def inverse_transform(self, Z: Any, condition: Any = None) -> Any:
        """Return the expected row at each latent point. Under another condition than a row's own, this redraws it."""
        given = self._given(self._conditions(Z, condition, _length(Z)))
        names = _columns_named(Z, [column.name for column in self.module_.schema.conditions])
        return EmbeddingMethods.inverse_transform(given, Z.drop(columns=names) if names else Z)

    def reconstruct(self, X: Any, condition: Any = None) -> Any:  # type: ignore[override]
        """Return the expected row at each row's posterior mean, in X's units and without the model's noise."""
        return self._apply(EmbeddingMethods.reconstruct, X, condition)

    def impute(
        self,
        X: Any,
        return_std: bool = False,
        condition: Any = None,
        *,
        draws: int | None = None,
        random_state: Any = None,
    ) -> Any:
        """Return X with its gaps or holes filled, and on request each value's standard deviation or probability.

        With `draws`, return a list of that many tables whose gaps are drawn at random.
        """
        check_is_fitted(self)
        if draws is not None and scipy.sparse.issparse(X) and self.module_.needs.counts:
            # A draw of the parameters must serve all rows, and each completed table is dense anyway.
            counts = sparse.as_counts(X, "X")
            size = 8 * counts.shape[0] * counts.shape[1] * (4 + (draws if isinstance(draws, int) else 0))
            require_memory(size, torch.device("cpu"), f"draws={draws} of X", "impute fewer rows at a time")
            X = counts.toarray()
        return self._apply(
            partial(GenerativeMethods.impute, draws=draws, random_state=random_state), X, condition, return_std
        )

    def score_samples(self, X: Any, condition: Any = None) -> np.ndarray:
        """Return the log-likelihood of each row's observed values, in nats and in the data's own units."""
        return self._apply(GenerativeMethods.score_samples, X, condition)

    def score(self, X: Any, y: Any = None, condition: Any = None) -> float:
        """Return the mean of `score_samples`. Higher is better."""
        return float(self.score_samples(X, condition).mean())

    @checked
    def sample(
        self,
        n: PositiveInt = 1,
        random_state: Any = None,
        condition: Any = None,
        cluster: NonNegativeInt | None = None,
        noise: bool = True,
        calibrated: bool = True,
    ) -> Any:
        """Draw n new rows, of one `cluster` if that is given. Without a `random_state` the estimator's own is used.

        With `noise=False` each is the mean of its draw's likelihood, such as a picture without its pixels' noise. A
        table's rows are `calibrated` to the training rows; otherwise they follow the density that `score` gives.
        """
        module = self._given(self._conditions(None, condition, n)).module_
        seed = seed_of(self.random_state if random_state is None else random_state)
        options = ({} if cluster is None else {"cluster": cluster}) | ({} if noise else {"noise": False})
        return self._as_given(tasks.sample(module, n, seed, **options | ({} if calibrated else {"calibrated": False})))

    @available_if(_has_clusters)
    def predict_proba(self, X: Any, condition: Any = None) -> np.ndarray:
        """Return each row's probability of each cluster. The largest cluster comes first."""
        return self._apply(lambda m, x: tasks.as_array(m.module_.cluster_probabilities(m._read(x)[1])), X, condition)

    @available_if(_has_clusters)
    def predict(self, X: Any, condition: Any = None) -> np.ndarray:
        """Return each row's likeliest cluster."""
        return self.predict_proba(X, condition).argmax(1)


def _length(X: Any) -> int:
    return X.shape[0] if getattr(X, "shape", ()) else len(np.atleast_1d(np.asarray(X)))


def _numbers_in(X: Any) -> Any:
    """Return X's columns of numbers, or its pixels, as a matrix."""
    if scipy.sparse.issparse(X):
        return scipy.sparse.csr_array(X)
    if isinstance(data := as_data(X), Table):
        return data.frame.select_dtypes("number").to_numpy(float, na_value=np.nan)
    return data.flatten(1).numpy()


def _columns_named(X: Any, condition: Any) -> list[str]:
    """Return the columns of X that `condition` names, or none if it holds values."""
    names = [condition] if isinstance(condition, str) else condition
    if not (isinstance(X, pd.DataFrame) and isinstance(names, list | tuple | pd.Index) and len(names) < X.shape[1]):
        return []
    known = [name for name in names if isinstance(name, str) and name in X]
    if known and len(known) < len(names) != len(X):
        raise InputError(
            f"X has no column {next(name for name in names if name not in known)!r}, which condition needs."
        )
    return known if len(known) == len(names) else []
