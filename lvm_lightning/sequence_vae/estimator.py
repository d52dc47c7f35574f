"""The autoencoder of series as an estimator."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, replace
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import Field, PositiveFloat, PositiveInt
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from lvm_lightning._options import Fraction, checked
from lvm_lightning.core import tasks
from lvm_lightning.core.estimators.base import as_data, estimator
from lvm_lightning.core.estimators.verbs import EmbeddingMethods, GenerativeMethods
from lvm_lightning.core.training.base import LatentModule
from lvm_lightning.data.files.table import ColumnType, Table
from lvm_lightning.data.schema import Needs
from lvm_lightning.data.series.timeline import Timeline, lay_out
from lvm_lightning.data.series_arrays import SeriesArray, holds_series
from lvm_lightning.data.splits.division import Holdout
from lvm_lightning.data.splits.parts import Splits
from lvm_lightning.data.splits.screening import as_fitted
from lvm_lightning.data.tables import table_in_memory
from lvm_lightning.errors import InputError
from lvm_lightning.kalman.estimator import asked_of, indexed
from lvm_lightning.kalman.series_inputs import timed, with_index
from lvm_lightning.sequence_vae.module import SequenceVAEModule


@estimator
class SequenceVAE(EmbeddingMethods, GenerativeMethods):
    """An autoencoder of series, whose latent path has a Kalman or a Gaussian-process prior.

    X is a long table, an array (series, steps, ...) with a vector or a picture at each step, or a list with an array
    for each series. Any step or cell may be NaN. Answers have the form of X.

    Parameters
    ----------
    time : str or None
        The column of a table that holds the time. None takes an index of dates, or else the order of the rows.
    group : str or None
        The column that tells the series of a long table apart.
    time_step : float or None
        The time between two steps, in days for dates. None takes the shortest common gap, or of uneven ones the median.
    val_fraction : float or None
        The share of the steps that is held out, in pieces, to decide when to stop. None holds out a tenth, at most
        5,000 steps.

    Examples
    --------
    >>> import numpy as np
    >>> phases = np.random.default_rng(0).uniform(0, 6, (20, 1, 1))
    >>> series = np.sin(phases + np.arange(30)[:, None] / 3 + np.arange(4))
    >>> SequenceVAE(2, max_epochs=2).fit(series).forecast(5).shape
    (20, 5, 4)
    """

    _modules = (SequenceVAEModule,)
    _data_options = ("time", "group", "time_step", "val_fraction", "column_types")

    n_components: int | None = None
    _: KW_ONLY
    dynamics: str = "kalman"
    kernel: str | None = None
    likelihood: str = "auto"
    network: str = "auto"
    hidden: list[int] | None = None
    activation: str = "silu"
    window: int = 64
    eval_samples: int = 200
    lr: float | None = None
    patience: int | str | None = "auto"
    optimizer: Any = None
    scheduler: Any = None
    time: str | None = None
    group: str | None = None
    time_step: float | None = None
    column_types: Mapping[str, Any] | str | None = None
    val_fraction: float | None = None
    batch_size: int | None = None
    max_epochs: int | None = None

    def _as_data(self, X: Any) -> Table | Tensor:
        if not isinstance(X, SeriesArray):
            return as_data(X.to_frame() if isinstance(X, pd.Series) else X)
        return X.pictures(self.module_.schema) if X.has_pictures or self.module_.schema.is_image else X.table()

    @checked
    def _splits(  # type: ignore[override]
        self,
        X: Any,
        needs: Needs,
        *,
        time: str | None = None,
        group: str | None = None,
        time_step: PositiveFloat | None = None,
        val_fraction: Fraction | None = None,
        column_types: dict[str, ColumnType | list[Any]] | ColumnType | None = None,
    ) -> tuple[Splits, dict[str, Any]]:
        keys: dict[str, Any] = {"time": time, "group": group, "time_step": time_step}
        needs = needs if val_fraction is None else replace(needs, val_fraction=val_fraction)
        if holds_series(X):
            for name in (name for name, value in keys.items() if value is not None):
                raise InputError(f"{name} applies only to a table, and X is an array of series; leave it out.")
            splits = SeriesArray.of(X).splits(needs, Holdout(), column_types)
        else:
            table = self._as_data(X)
            assert isinstance(table, Table)
            keyed, timing = timed(table, **keys)
            line = lay_out(keyed, replace(timing, any_times=needs.any_times), time_step)
            splits = table_in_memory(table, needs, column_types or {}, line=line)
        return splits, keys | {"val_fraction": val_fraction, "column_types": column_types}

    def _parameters_for(self, module: LatentModule) -> dict[str, Any]:
        timing = module.schema.timing
        if timing is None or "time" in module._fitted_with or self._came_as_array(module):
            return {}
        return {"time": timing.time, "group": timing.group}

    @staticmethod
    def _came_as_array(module: LatentModule) -> bool:
        return module.schema.is_image or "array" in module.schema.reading

    def _timeline(self, X: Any, keeps_wild_cells: bool = False) -> tuple[Table | None, Tensor, Timeline]:
        check_is_fitted(self)
        schema, array = self.module_.schema, _as_array(X)
        if array is None and self._came_as_array(self.module_) and (schema.is_image or not isinstance(X, pd.DataFrame)):
            raise InputError("This model was fitted to an array (series, steps, ...); give one series as X[None].")
        table, rows = super()._read(array or X, keeps_wild_cells=True)
        if array is not None:
            line = array.timeline(schema.timing)
        else:
            assert table is not None
            line = lay_out(with_index(table, schema.timing.time, schema.timing.group), schema.timing)
        return table, rows if keeps_wild_cells else as_fitted(schema, rows, line), line

    def _read(self, X: Any, keeps_wild_cells: bool = False) -> tuple[Table | None, Any]:
        table, rows, line = self._timeline(X, keeps_wild_cells)
        return table, line.sequences(rows)

    def transform(self, X: Any, return_std: bool = False) -> Any:
        """Return the mean of each step's z given its whole series, and on request its standard deviation."""
        return _like(X := _as_array(X) or X, super().transform(X, return_std))

    def inverse_transform(self, Z: Any) -> Any:
        """Return the expected step at each latent point. Z may be (series, steps, components)."""
        array = _as_array(Z)
        return _like(array, super().inverse_transform(Z if array is None else array.steps))

    def reconstruct(self, X: Any) -> Any:
        """Return the expected step at each step's posterior mean, without the model's noise."""
        if (array := _as_array(X)) is None:
            return super().reconstruct(X)
        return array.like(self._as_given(tasks.reconstruct(self.module_, self._read(array)[1])), array.steps.shape[1:])

    def score_samples(self, X: Any) -> Any:
        """Return the log-likelihood of each step's observed cells given the steps before it. Without any, it is 0."""
        return _like(X := _as_array(X) or X, super().score_samples(X))

    def score(self, X: Any, y: Any = None) -> float:
        """Return the mean of `score_samples` over all steps. Higher is better."""
        return float(GenerativeMethods.score_samples(self, X).mean())

    def impute(self, X: Any, return_std: bool = False, *, draws: int | None = None, random_state: Any = None) -> Any:
        """Return X with its gaps filled from the whole series, and on request each cell's standard deviation.

        With `draws`, return a list of that many versions of X, in each of which the gaps follow one random path.
        """
        if (array := _as_array(X)) is None:
            return super().impute(X, return_std, draws=draws, random_state=random_state)
        results = self._imputations(array.steps, *self._read(array), return_std, draws=draws, random_state=random_state)
        return [_like(array, own) for own in results] if draws else _like(array, results)

    @checked
    def forecast(
        self,
        steps: PositiveInt,
        X: Any = None,
        *,
        return_std: bool = False,
        interval: Annotated[float, Field(gt=0, lt=1)] | None = None,
    ) -> Any:
        """Forecast the steps after the training series, or after X's.

        A table's come indexed by group and time, and an array's as (series, steps, ...). `return_std` adds the
        standard deviations, and `interval=0.9` the lower and the upper limits.
        """
        check_is_fitted(self)
        rows, line = (None, None) if X is None else self._timeline(X := _as_array(X) or X)[1:]
        if self.module_.schema.is_image:
            parts = tasks.forecast_images(self.module_, steps, rows, line, interval)
            is_grey = isinstance(X, SeriesArray) and X.steps.ndim == 3 if X else self.module_.schema.reading.get("grey")
            results = [part[:, :, 0] if is_grey else part for part in (parts[0], *parts[2 - return_std :])]
        else:
            ahead = tasks.forecast(self.module_, steps, rows, line, None, interval or 0.95)
            is_array = self._came_as_array(self.module_) if X is None else isinstance(X, SeriesArray)
            results = [
                np.reshape(self._as_given(own), (len(own) // steps, steps, -1))
                if is_array
                else indexed(self, own, ahead.keys)
                for own in asked_of(ahead, return_std, interval)
            ]
        return results[0] if len(results) == 1 else tuple(results)


def _as_array(X: Any) -> SeriesArray | None:
    return X if isinstance(X, SeriesArray) else SeriesArray.of(X) if holds_series(X) else None


def _like(X: Any, results: Any) -> Any:
    """Give one result, or a tuple of them, the form of X."""
    if not isinstance(X, SeriesArray):
        return results
    return tuple(map(X.like, results)) if isinstance(results, tuple) else X.like(results)
