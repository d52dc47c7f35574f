"""What the trials so far say about the function: its value anywhere, and the chance that a trial there is usable."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor

from lvm_lightning.bayesopt.constraints import Constraints, Limits
from lvm_lightning.bayesopt.process import TrialProcess
from lvm_lightning.bayesopt.space import Space, Trial

_BASIN = 0.25  # the least correlation with a basin's best point


class Surrogate:
    """A Gaussian process for a function to be minimized. The `first` trials were spread out, and show its scale."""

    def __init__(self, space: Space, trials: Sequence[Trial], noisy: bool, first: int, limits: Constraints) -> None:
        self.successes = [trial for trial in trials if trial.succeeded]
        values = torch.tensor([trial.value for trial in self.successes], dtype=torch.float64)
        self._scale = _Scale(values, first)
        self.process = TrialProcess(space, space.points(self.successes), self._scale.forward(values), noisy)
        self.levels = self.process.marginals(self.process.x)[0] if noisy else self.process.y
        self.is_feasible = torch.tensor([limits.are_met(trial) for trial in self.successes])
        self.levels = self.levels.where(self.is_feasible, math.inf)
        self.lowest = float(self.levels.min())  # infinite until a trial has met the constraints
        measured = ((name, [trial for trial in trials if name in trial.outcomes]) for name in limits)
        self._constraints = [_Constraint(space, name, own, limits[name], noisy) for name, own in measured if own]
        self._space, self._noisy, self._barriers = space, noisy, list[Callable[[Tensor], Tensor]]()
        self._outcomes: TrialProcess | None = None
        failed = [trial for trial in trials if trial.value is not None and not trial.succeeded]
        signs = [1.0 if len(trial.outcomes) == len(limits) else -1.0 for trial in self.successes] + [-1.0] * len(failed)
        if min(signs) < 0:  # a result whose constraints are unknown is of no more use than a failure
            self._outcomes = TrialProcess(
                space, space.points([*self.successes, *failed]), values.new_tensor(signs), True
            )
        if failed:
            self.condition_on_mean(space.points(failed), may_improve=False)

    def condition_on_mean(self, points: Tensor, may_improve: bool = True) -> None:
        """Take the posterior mean at these points as observed, so that none is proposed again."""
        guesses = self.process.observe_mean(points)
        if may_improve:
            is_likely = self.log_feasible(points) > math.log(0.5)
            self.lowest = min(self.lowest, float(guesses.where(is_likely, math.inf).min()))
        for constraint in self._constraints:
            constraint.process.observe_mean(points)

    def likeness_to_best(self, points: Tensor) -> Tensor:
        """Return the function's prior correlation between these points and the best trial."""
        return self.process.correlation(points, self.process.x[self.levels.argmin()])

    def beyond_best_basin(self) -> Self | None:
        """Return a model of the trials outside the best one's basin, with a barrier around it, if there are enough."""
        other, outside = copy.copy(self), self.likeness_to_best(self.process.x) < _BASIN
        other.is_feasible = self.is_feasible[outside[: len(self.levels)]]
        if other.is_feasible.sum() < 3 or not (rest := self.process.y[outside]).std() > 0:
            return None
        other.process = TrialProcess(
            self._space, self.process.x[outside], (rest - rest.mean()) / rest.std(), self._noisy
        )
        other.levels = other.process.y[: len(other.is_feasible)].where(other.is_feasible, math.inf)
        other.lowest = float(other.levels.min())
        other._barriers = [*self._barriers, lambda points: -2 * (self.likeness_to_best(points) / _BASIN) ** 4]
        return other

    def predict(self, points: Tensor, held_mean: bool = True) -> tuple[Tensor, Tensor]:
        """Return the standardized function's mean and standard deviation.

        The search holds the prior mean, whose uncertainty would only draw it further to the corners.
        """
        mean, variance = self.process.marginals(points, held_mean)
        return mean, variance.clamp(min=1e-14).sqrt()

    def in_own_units(self, values: Tensor) -> Tensor:
        return self._scale.inverse(values)

    def log_feasible(self, points: Tensor) -> Tensor:
        return sum((each.log_probability(points) for each in self._constraints), points.new_zeros(len(points)))

    def log_usable(self, points: Tensor) -> Tensor:
        """Return the log probability that a trial succeeds and meets the constraints, less any basin's barrier.

        Success is that a regression on +1 for success and -1 for failure is positive.
        """
        total = sum((barrier(points) for barrier in self._barriers), self.log_feasible(points))
        if self._outcomes is None:
            return total
        mean, variance = self._outcomes.marginals(points)
        return total + torch.special.log_ndtr(mean / (variance + self._outcomes.noise_variance).sqrt())


class _Constraint:
    """A Gaussian process for one outcome, which gives the chance that it is within its limits.

    Distances from the limits grow only logarithmically, or a far outcome would flatten those near them.
    """

    def __init__(self, space: Space, name: str, trials: Sequence[Trial], limits: Limits, noisy: bool) -> None:
        values = torch.tensor([*limits, *(trial.outcomes[name] for trial in trials)], dtype=torch.float64)
        values -= values[:2][values[:2].isfinite()].mean()
        unit = float(values[2:].abs().where(values[2:].isfinite(), math.nan).nanmedian().nan_to_num()) or 1.0
        ends, warped = (values / unit).asinh().tensor_split([2])
        warped = warped.clamp(-(most := float(warped.nan_to_num(0, 0, 0).abs().max()) + 1), most)  # infinite ones
        center, spread = warped.mean(), float(warped.std(correction=0)) or 1.0
        self.low, self.high = ((ends - center) / spread).clamp(-1e6, 1e6).tolist()
        self.process = TrialProcess(space, space.points(trials), (warped - center) / spread, noisy)

    def log_probability(self, points: Tensor) -> Tensor:
        mean, variance = self.process.marginals(points)
        low, high = ((end - mean) / variance.clamp(min=1e-14).sqrt() for end in (self.low, self.high))
        # Of the interval and its mirror image, the one in the lower tail loses no digits.
        low, high = (torch.special.log_ndtr(z.clamp(-1e4, 1e4)) for z in (low.minimum(-high), high.minimum(-low)))
        return high + (-(low - high).clamp(max=-1e-12).expm1()).log()


class _Scale:
    """Standardizes values. Those far worse than usual grow only logarithmically, or one would flatten the rest."""

    def __init__(self, values: Tensor, first: int) -> None:
        usual = values[:first].median()
        self.unit = float(usual - values.min()) or float((values - usual).abs().max()) or 1.0
        self.fence, self.center, self.spread = float(usual) + 3 * self.unit, 0.0, 1.0
        softened = self.forward(values)
        self.center, self.spread = float(softened.mean()), float(softened.std(correction=0)) or 1.0

    def forward(self, values: Tensor) -> Tensor:
        excess = (values - self.fence) / self.unit
        return (excess.where(excess < 0, excess.log1p()) - self.center) / self.spread

    def inverse(self, values: Tensor) -> Tensor:
        excess = values * self.spread + self.center
        return self.fence + self.unit * excess.where(excess < 0, excess.expm1())
