"""The state-space model as an estimator."""

import warnings
from collections.abc import Mapping
from dataclasses import KW_ONLY, replace
from typing import Annotated, Any, Self

import numpy as np
import pandas as pd
from pydantic import Field, PositiveFloat, PositiveInt
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from lvm_lightning._options import checked
from lvm_lightning.core import tasks
from lvm_lightning.core.estimators.base import Estimator, as_data, estimator
from lvm_lightning.core.estimators.verbs import EmbeddingMethods, GenerativeMethods
from lvm_lightning.core.training.base import LatentModule
from lvm_lightning.data.columns.choice import choose_inputs
from lvm_lightning.data.files.table import ColumnType, Table
from lvm_lightning.data.schema import Needs, Timing
from lvm_lightning.data.series.regressors import is_timed, rows_ahead
from lvm_lightning.data.series.timeline import Timeline, lay_out
from lvm_lightning.data.splits.parts import Splits
from lvm_lightning.data.splits.screening import as_fitted
from lvm_lightning.data.tables import table_in_memory
from lvm_lightning.data.text import listed
from lvm_lightning.errors import InputError
from lvm_lightning.kalman import covariances
from lvm_lightning.kalman.inference import GaussianStates
from lvm_lightning.kalman.module import StateSpaceModule
from lvm_lightning.kalman.series_inputs import beside, columns_named, for_each_row, inputs_table, timed, with_index
from lvm_lightning.kalman.submodels import joined, side_by_side
from lvm_lightning.kalman.system import OPTIONS


@estimator
class StateSpaceModel(EmbeddingMethods, GenerativeMethods):
    """A Kalman model of the rows of X as steps in time: z_t ~ N(A z_t-1, Q), x_t ~ N(C z_t + B u_t + offset, R).

    By default it finds each column's trend, season and scale, or factors that the columns share, and its forecasts
    average the candidates. A parameter that is given, as a number, a diagonal or a matrix, is held, and the others
    are learned by maximum likelihood, as are its entries that are NaN. A given matrix may have a first axis of steps.
    Any cell may be missing.

    Parameters
    ----------
    time : str or None
        The column that holds the time. None takes an index of dates, or else the order of the rows.
    group : str or None
        The column that tells the series of a long table apart.
    time_step : float or None
        The time between two steps, in days for dates. None takes the shortest common gap.

    Attributes
    ----------
    transition_matrix_ : array (states, states)
        The matrix A.
    transition_covariance_ : array (states, states)
        The covariance Q.
    observation_matrix_ : array (columns, states)
        The matrix C.
    observation_covariance_ : array (columns, columns)
        The covariance R.
    offset_ : array (columns,)
        The offset of x.
    initial_mean_ : array (states,)
        The mean of the state at the first step.
    initial_covariance_ : array (states, states)
        The covariance of the state at the first step.
    components_ : array (states, columns)
        The transpose of C.
    noise_variance_ : array (columns,)
        The diagonal of R.
    coef_ : array (regressors,) or (columns, regressors)
        The coefficients B, in the inputs' own units.
    coef_std_ : array like `coef_`
        Their standard errors.
    coef_names_ : list of str
        The regressors' names.
    structure_ : str or list of str
        The structure that was given, or the likeliest one. Where the columns differ, each has its own.
    season_ : float, None or a list of those
        The season that was given or chosen, in steps, likewise.
    logarithm_ : array (columns,) of bool
        Whether each column is modelled on its logarithm.
    fit_statistics_ : dict
        The RMSE and coverage of rolling-origin forecasts, beside those of the seasonal naive rule.
    n_iter_ : int
        The number of iterations that the fit took.

    Examples
    --------
    >>> import numpy as np
    >>> t = np.arange(60.0)[:, None]
    >>> x = 0.5 * t + np.random.default_rng(0).normal(0, 0.1, t.shape)
    >>> StateSpaceModel().fit(x).forecast(2).round(1)
    array([[30. ],
           [30.5]])
    """

    _modules = (StateSpaceModule,)
    _data_options = ("time", "group", "time_step", "column_types")

    n_components: int | None = None
    _: KW_ONLY
    structure: str = "auto"
    season: float | None = None
    harmonics: int | None = None
    noise: str = "diagonal"
    transition_matrix: Any = None
    transition_covariance: Any = None
    observation_matrix: Any = None
    observation_covariance: Any = None
    offset: Any = None
    initial_mean: Any = None
    initial_covariance: Any = None
    time: str | None = None
    group: str | None = None
    time_step: float | None = None
    column_types: Mapping[str, Any] | str | None = None
    parameter_uncertainty: bool = True
    quasi_newton: bool = True
    max_iter: int = 2000
    tol: float = 1e-7

    def _as_data(self, X: Any) -> Table:
        if not isinstance(table := as_data(X.to_frame() if isinstance(X, pd.Series) else X), Table):
            raise InputError(
                "X must be (steps, columns); give several series as one long table, and name their `group`."
            )
        return table

    def fit(self, X: Any, y: Any = None, *, inputs: Any = None) -> Self:
        """Fit to the series X, given the regressors `inputs`, which are numbers or categories without gaps.

        They are the names of columns of X, or values. Values that have X's time and group are matched by those, and
        any others by position.
        """
        if y is not None:
            warnings.warn("y is not used. For a series y with regressors X, call fit(y, inputs=X).", stacklevel=2)
        is_vector = inputs is not None and isinstance(X, np.ndarray) and X.ndim == 1  # the one target of a regression
        return self._fit(X[:, None] if is_vector else X, inputs=inputs)

    @checked
    def _splits(  # type: ignore[override]
        self,
        X: Any,
        needs: Needs,
        *,
        time: str | None = None,
        group: str | None = None,
        time_step: PositiveFloat | None = None,
        column_types: dict[str, ColumnType] | ColumnType | None = None,
        inputs: Any = None,
    ) -> tuple[Splits, dict[str, Any]]:
        table, choices = self._as_data(X), {"time": time, "group": group, "time_step": time_step}
        keyed, timing = timed(table, time, group, time_step)
        if inputs is not None:
            if offered := columns_named(table, inputs):
                if keys := [name for name in offered if name in (timing.time, timing.group)]:
                    raise InputError(f"{keys[0]!r} is the time or the group, so it cannot be an input; leave it out.")
                given, table = table, replace(table, frame=table.frame.drop(columns=offered))
                if table.frame.columns.isin([timing.time, timing.group]).all():
                    raise InputError("inputs names every column of X; leave out the series that is to be modelled.")
            else:
                given = inputs_table(inputs, timing, is_fitted=False)
                own_keys = [given.named_like(key) for key in (timing.time, timing.group) if key is not None]
                offered = [name for name in given.frame if name not in own_keys]
                for name in (name for name in offered if name in table.frame):
                    raise InputError(f"X and inputs both have a column {name!r}; keep it in one of them.")
                given = for_each_row(keyed, lay_out(keyed, timing, time_step), given)
                keyed = beside(keyed, given, offered)
            columns, skipped = choose_inputs(given, offered, {}, (), infers=False)
            for name, why in skipped.items():
                raise InputError(f"The input {name!r} cannot be used: it is {why.partition(';')[0]}. Leave it out.")
            timing = replace(timing, inputs=columns)
        splits = table_in_memory(table, needs, column_types or {}, line=lay_out(keyed, timing, time_step))
        return splits, choices | {"column_types": column_types}

    def _parameters_for(self, module: LatentModule) -> dict[str, Any]:
        timing = module.schema.timing or Timing()
        return {} if "time" in module._fitted_with else {"time": timing.time, "group": timing.group}

    def _adopt(self, module: LatentModule) -> None:
        super()._adopt(module)
        estimates, structures = self.module_.submodels.estimates(), self.module_.structures
        system = joined([model.system for model in estimates])
        for name, (option, _) in OPTIONS.items():
            if name != "R":
                setattr(self, f"{option}_", getattr(system, name).cpu().numpy())
        self.components_, self.noise_variance_ = system.C.mT.cpu().numpy(), system.noise_variance.cpu().numpy()
        self.n_iter_ = len(module.history["train/log_likelihood"])
        self.structure_ = _one_or_each([own.trend for own in structures] or ["dynamic_factor"])
        self.season_ = _one_or_each([own.season for own in structures] or [None])
        self.logarithm_ = np.concatenate([model.logged.cpu().numpy() for model in estimates])
        self.coef_names_ = self.module_.coding.names()
        self.coef_, self.coef_std_ = (part.squeeze(0).cpu().numpy() for part in self.module_._coefficients())
        self.fit_statistics_ = dict(module.fit_statistics)

    @property
    def observation_covariance_(self) -> np.ndarray:
        """It is made when asked for, as a diagonal one of many columns would outweigh all else."""
        system = joined([model.system for model in self.module_.submodels.estimates()])
        return covariances.as_matrix(system.R).cpu().numpy()

    def _timeline(
        self, X: Any, inputs: Any = None, continues: bool = False, keeps_wild_cells: bool = False
    ) -> tuple[Table, Tensor, Timeline]:
        """Without `inputs`, a model that has regressors looks for them among X's columns."""
        rows, table, timing = super()._read(X)[1], self._as_data(X), self.module_.schema.timing
        keyed = with_index(table, timing.time, timing.group)
        if named := columns_named(table, inputs):
            known = [table.named_like(column.name) for column in timing.inputs]
            for name in (name for name in named if name not in known):
                raise InputError(f"This model was fitted without the input {name!r}; leave it out of inputs.")
        elif inputs is not None:
            given = for_each_row(keyed, self._steps_of(keyed), inputs_table(inputs, timing))
            lacking = _absent_inputs(keyed, timing)
            names = [
                given.find(c.name, "the model") for c in timing.inputs if c.name in lacking or given.named_like(c.name)
            ]
            keyed = beside(keyed, given, names)
        if absent := list(map(repr, _absent_inputs(keyed, timing))):
            raise InputError(f"This model has the inputs {listed(absent)}; give their values for X's rows as inputs=.")
        line = lay_out(keyed, timing, continues=continues)
        return table, rows if keeps_wild_cells else as_fitted(self.module_.schema, rows, line), line

    def _steps_of(self, keyed: Table) -> Timeline:
        """Place rows in time, before their inputs are known."""
        return lay_out(keyed, replace(self.module_.schema.timing, inputs=()))

    def _read(self, X: Any, keeps_wild_cells: bool = False, inputs: Any = None) -> tuple[Table, Any]:
        table, rows, line = self._timeline(X, inputs, keeps_wild_cells=keeps_wild_cells)
        return table, line.sequences(rows)

    def filter(self, X: Any, return_std: bool = False, return_cov: bool = False, *, inputs: Any = None) -> Any:
        """Return the mean of each row's state given the steps up to it, and on request its spread."""
        rows = self._read(X, inputs=inputs)[1]
        return _moments(self.module_._states(rows, False, return_std or return_cov), return_std, return_cov)

    def smooth(self, X: Any, return_std: bool = False, return_cov: bool = False, *, inputs: Any = None) -> Any:
        """Return the mean of each row's state given its whole series, and on request its spread."""
        rows = self._read(X, inputs=inputs)[1]
        return _moments(self.module_._states(rows, True, return_std or return_cov), return_std, return_cov)

    def transform(self, X: Any, return_std: bool = False, *, inputs: Any = None) -> Any:
        """Return the smoothed states, as `smooth` does."""
        return self.smooth(X, return_std, inputs=inputs)

    def fit_transform(self, X: Any, y: Any = None, *, inputs: Any = None) -> Any:
        return self.fit(X, y, inputs=inputs).transform(X, inputs=inputs)

    def impute(
        self,
        X: Any,
        return_std: bool = False,
        *,
        inputs: Any = None,
        draws: int | None = None,
        random_state: Any = None,
    ) -> Any:
        """Return X with its gaps filled from the whole series, and on request each cell's standard deviation.

        With `draws`, return a list of that many tables whose gaps are drawn at random.
        """
        return self._imputations(X, *self._read(X, inputs=inputs), return_std, draws=draws, random_state=random_state)

    def score_samples(self, X: Any, *, inputs: Any = None) -> np.ndarray:
        """Return the log-likelihood of each row's observed cells given the steps before it."""
        rows = self._read(X, keeps_wild_cells=True, inputs=inputs)[1]
        return tasks.score(self.module_, rows)

    def score(self, X: Any, y: Any = None, *, inputs: Any = None) -> float:
        """Return the mean of `score_samples`. Higher is better."""
        return float(self.score_samples(X, inputs=inputs).mean())

    def update(self, X: Any, return_std: bool = False, return_cov: bool = False, *, inputs: Any = None) -> Any:
        """Filter rows that follow the last ones seen, so that `forecast` starts after them. Parameters stay."""
        _, rows, line = self._timeline(X, inputs, continues=True)
        schema, timing = self.module_.schema, self.module_.schema.timing
        states = self.module_.update(line.sequences(rows), [timing.groups.index(group) for group in line.timing.groups])
        ends = dict(zip(timing.groups + line.timing.groups, timing.ends + line.timing.ends, strict=True))
        self.module_.schema = replace(schema, timing=replace(timing, ends=tuple(ends.values())))
        return _moments([states], return_std, return_cov)

    @checked
    def forecast(
        self,
        steps: PositiveInt,
        X: Any = None,
        *,
        return_std: bool = False,
        interval: Annotated[float, Field(gt=0, lt=1)] | None = None,
        inputs: Any = None,
    ) -> Any:
        """Forecast the steps after the training series, or after X's. Named columns come indexed by group and time.

        `return_std` adds the standard deviations, and `interval=0.95` the lower and the upper limits. `inputs` are
        the regressors at the future steps. Those at X's steps are columns of X, or earlier rows of `inputs`.
        """
        check_is_fitted(self)
        rows, line, future = self._past_and_future(X, inputs)
        ahead = tasks.forecast(self.module_, steps, rows, line, future, interval or 0.95)
        results = [indexed(self, frame, ahead.keys) for frame in asked_of(ahead, return_std, interval)]
        return results[0] if len(results) == 1 else tuple(results)

    def _past_and_future(self, X: Any, inputs: Any) -> tuple[Tensor | None, Timeline | None, Table | None]:
        """Return the rows that a forecast follows with their timeline, if X is given, and the inputs after them."""
        timing, rows, line = self.module_.schema.timing, None, None
        names = [inputs] if isinstance(inputs, str) else inputs if isinstance(inputs, list | tuple) else []
        if any(isinstance(name, str) and name == column.name for name in names for column in timing.inputs):
            raise InputError("A forecast needs the inputs' future values, not their names; give a data frame of them.")
        future = None if inputs is None else inputs_table(inputs, timing)
        if X is not None:
            keyed, past = with_index(self._as_data(X), timing.time, timing.group), None
            if future is not None and _absent_inputs(keyed, timing):
                past, size = future.frame, len(keyed.frame)
                if not is_timed(future, self._steps_of(keyed).timing):
                    if len(past) <= size:
                        raise InputError(
                            f"X lacks the inputs, so inputs needs a row for each of X's {size:,} rows, and after those "
                            f"one for each future step; it has {len(past):,}."
                        )
                    past, future = past.iloc[:size], replace(future, frame=past.iloc[size:])
            _, rows, line = self._timeline(X, past)
            timing = line.timing
        return rows, line, rows_ahead(future, timing) if future is not None and is_timed(future, timing) else future


def asked_of(ahead: tasks.Forecast, return_std: bool, interval: float | None) -> list[pd.DataFrame]:
    return [ahead.mean, *([ahead.std] if return_std else []), *([ahead.lower, ahead.upper] if interval else [])]


def indexed(model: Estimator, frame: pd.DataFrame, keys: pd.DataFrame) -> Any:
    """Return a part of a forecast indexed by its group and time, or as an array if the model knows no names."""
    if not (model.module_.schema.named or model.module_.schema.keys):
        return model._as_given(frame)
    return frame.set_axis(pd.MultiIndex.from_frame(keys) if keys.shape[1] > 1 else pd.Index(keys.iloc[:, 0]))


def _absent_inputs(table: Table, timing: Timing) -> list[str]:
    return [column.name for column in timing.inputs if table.named_like(column.name) is None]


def _one_or_each(values: list[Any]) -> Any:
    return values[0] if len(set(values)) == 1 else values


def _moments(states: list[GaussianStates], return_std: bool, return_cov: bool) -> Any:
    if return_std and return_cov:
        raise InputError("Ask for return_std or for return_cov, not both.")
    mean = np.hstack([tasks.as_array(own.mean) for own in states])
    if return_cov:
        return mean, tasks.as_array(side_by_side(states).covariance)
    return (mean, np.hstack([tasks.as_array(own.std()) for own in states])) if return_std else mean
