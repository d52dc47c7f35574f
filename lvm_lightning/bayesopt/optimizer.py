"""Ask and tell. A proposal depends only on the seed and the trials so far, so their list is the whole state."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from lvm_lightning._options import Seed, checked
from lvm_lightning.bayesopt.acquisition import ENUMERATED, Acquisition, next_points
from lvm_lightning.bayesopt.constraints import Constraints
from lvm_lightning.bayesopt.journal import Journal
from lvm_lightning.bayesopt.space import Params, Space, Trial
from lvm_lightning.bayesopt.surrogate import Surrogate
from lvm_lightning.core.numerics import threads
from lvm_lightning.errors import InputError, brief, shortened


class ExhaustedError(InputError):
    """Every point of a finite space has been tried or is pending."""


class Optimizer:
    """Bayesian optimization by ask and tell: a Gaussian process proposes where to evaluate a costly function next.

    Parameters
    ----------
    space : dict
        Each name with a `Real`, `Integer` or `Categorical`, a (low, high) or a list of choices.
    maximize : bool, default=False
        Whether higher values are better.
    noisy : bool, default=False
        Whether the function's values vary at one point. Otherwise no point is proposed twice.
    acquisition : {"ei", "ucb", "thompson"}, default='ei'
        Expected improvement, a confidence bound, or Thompson sampling.
    n_initial : int or None, default=None
        The number of first trials, which are spread over the space. None chooses it from the number of dimensions.
    seed : int, default=0
        The seed of all proposals.
    log : path or None, default=None
        A CSV file of trials, which is read now and gains a row with each result.
    constraints : dict or None, default=None
        Limits on outcomes that are measured with each value, such as {"impurity": {"high": 2.5}}.

    Attributes
    ----------
    trials : list of Trial
        The trials so far, each with its `params`, any `outcomes`, and its `value`, which is None while it is pending.

    Examples
    --------
    >>> optimizer = Optimizer({"x": (-2.0, 2.0)})
    >>> for _ in range(12):
    ...     params = optimizer.ask()
    ...     optimizer.tell(params, (params["x"] - 1) ** 2)
    >>> round(optimizer.best.params["x"], 1)
    1.0
    """

    @checked
    def __init__(
        self,
        space: Any,
        *,
        maximize: bool = False,
        noisy: bool = False,
        acquisition: Acquisition = "ei",
        n_initial: PositiveInt | None = None,
        seed: Seed = 0,
        log: Path | None = None,
        constraints: dict[str, Any] | None = None,
    ) -> None:
        self._space, self._sign = Space(space), -1 if maximize else 1
        self._noisy, self._acquisition, self._seed = noisy, acquisition, seed
        self._n_initial = n_initial or max(5, min(2 * len(self._space), 8 + len(self._space)))
        self._constraints = Constraints(constraints)
        self._journal = None if log is None else Journal(log.expanduser(), self._space, outcomes=self._constraints)
        self.trials: list[Trial] = [] if self._journal is None else self._journal.read()

    @overload
    def ask(self) -> Params: ...
    @overload
    def ask(self, n: int) -> list[Params]: ...
    @checked
    def ask(self, n: PositiveInt | None = None) -> Params | list[Params]:
        """Return the next parameters, or a list of `n` or as many as a finite space has left. They become pending."""
        asked: list[Params] = []
        with threads.only("none"):
            model = self._model() if len(self.trials) + (n or 1) > self._n_initial else None
            if model is not None and (pending := [trial for trial in self.trials if trial.value is None]):
                model.condition_on_mean(self._space.points(pending))
            while len(asked) < (n or 1) and (params := self._proposal(model)) is not None:
                self.trials.append(Trial(params))
                asked.append(dict(params))
                if model is not None:
                    model.condition_on_mean(self._space.points(self.trials[-1:]))
        if not asked:
            raise ExhaustedError(f"All {self._space.size:,} points of the space have been tried; widen it.")
        return asked[0] if n is None else asked

    def tell(self, params: Mapping[str, Any], value: float | None, outcomes: Mapping[str, Any] | None = None) -> None:
        """Record a result, asked for or not. None, NaN and infinity mean that the trial failed.

        `outcomes` has a measurement for each constraint, or None where that is unknown.
        """
        self._tell_all([(params, value)], outcomes)

    def _tell_all(self, results: Iterable[tuple[Mapping[str, Any], float | None]], outcomes: Any = None) -> None:
        told = [Trial(self._space.checked(params), _as_value(value)) for params, value in results]
        told = [replace(trial, outcomes=self._constraints.checked(outcomes, trial.succeeded)) for trial in told]
        if self._journal is not None:
            self._journal.append(told)
        for trial in told:
            if Trial(trial.params) in self.trials:
                self.trials.remove(Trial(trial.params))
            self.trials.append(trial)

    @property
    def best(self) -> Trial:
        """Of the trials that met the constraints, that with the best value or, with noise, the best expected one."""
        successes = [trial for trial in self.trials if trial.succeeded]
        if not successes:
            raise InputError("No trial has succeeded yet, so none is the best.")
        if not any(met := [self._constraints.are_met(trial) for trial in successes]):
            raise InputError("No trial has met the constraints yet, so none is the best; try more, or widen them.")
        with threads.only("none"):
            model = self._model() if self._noisy else None
        values = [self._sign * (t.value or 0) if is_met else math.inf for t, is_met in zip(successes, met, strict=True)]
        levels = values if model is None else model.levels
        return successes[int(torch.as_tensor(levels, dtype=torch.float64).argmin())]

    def _model(self) -> Surrogate | None:
        signed = [replace(t, value=self._sign * t.value) for t in self.trials if t.value is not None]
        if len({(trial.value, *trial.outcomes.values()) for trial in signed if trial.succeeded}) < 2:
            return None
        return Surrogate(self._space, signed, self._noisy, self._n_initial, self._constraints)

    def _proposal(self, model: Surrogate | None) -> Params | None:
        number, space = len(self.trials), self._space
        if model is None or number < self._n_initial:
            points, may_repeat = self._spread(number), False
        else:
            generator = torch.Generator().manual_seed(int(np.random.default_rng([self._seed, number]).integers(2**32)))
            points = next_points(space, self._acquisition, model, generator, number)
            may_repeat = self._noisy
        taken = {tuple(t.params.values()) for t in self.trials if not (may_repeat and t.succeeded)}
        fresh = (params for params in map(space.params, points) if tuple(params.values()) not in taken)
        return next(fresh, space.params(points[0]) if self._noisy else None)

    def _spread(self, number: int) -> Tensor:
        """Return a scrambled Sobol sequence from its point `number` on, and in a small space the points it misses."""
        sobol = torch.quasirandom.SobolEngine(len(self._space), scramble=True, seed=self._seed)
        points = self._space.of_uniform(sobol.draw(number + 1024, dtype=torch.float64)[number:])
        return torch.cat([points, self._space.grid()]) if self._space.size <= ENUMERATED else points


def _as_value(value: Any) -> float:
    try:
        number = math.nan if value is None else float(value)
    except (TypeError, ValueError):
        raise InputError(f"A trial's value must be one number, or None for a failure, not {brief(value)}.") from None
    return number if math.isfinite(number) else math.nan


@checked
def minimize(f: Callable[..., Any], space: Any, n_calls: PositiveInt, **options: Any) -> Optimizer:
    """Call `f(**params)` until `n_calls` trials have ended, counting those in a `log`, and return the `Optimizer`.

    `space` and `options` go to `Optimizer`. A call that raises an exception is a failed trial, and gives a warning.
    With `constraints`, `f` returns the value and a dict of the outcomes.

    Examples
    --------
    >>> minimize(lambda k: abs(k - 3), {"k": [1, 2, 3, 4]}, n_calls=4).best.params
    {'k': 3}
    """
    optimizer, failure = Optimizer(space, **options), None
    for _ in range(n_calls - sum(trial.value is not None for trial in optimizer.trials)):
        try:
            params = optimizer.ask()
        except ExhaustedError:
            break
        try:
            value = f(**params)
        except Exception as error:
            warnings.warn(f"The trial {params} failed: {shortened(repr(error), 500)}", stacklevel=4)
            value, failure = None, error
        is_pair = optimizer._constraints and isinstance(value, tuple) and len(value) == 2
        optimizer.tell(params, *value if is_pair else (value,))
    if not any(trial.succeeded for trial in optimizer.trials):
        raise InputError(f"All {len(optimizer.trials)} trials failed; check the function and its ranges.") from failure
    return optimizer
