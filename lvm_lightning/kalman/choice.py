"""What structure=auto decides: each column's own structure, or factors that the columns share."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lvm_lightning.core.numerics.densities import normal_log_prob
from lvm_lightning.data.statistics import logarithms
from lvm_lightning.kalman import backtest, bank, candidates, starts
from lvm_lightning.kalman.bank import Settings
from lvm_lightning.kalman.candidates import Candidates, SearchSpace
from lvm_lightning.kalman.fitted import FittedSystem
from lvm_lightning.kalman.learning import Learnable
from lvm_lightning.kalman.likelihood import SeriesLikelihood
from lvm_lightning.kalman.starts import Structure
from lvm_lightning.kalman.steps import Steps
from lvm_lightning.kalman.system import System

JUDGED_STEPS = 1000  # or three of the longest season
_FOUND_SEASON = -3.0  # the log prior of a season that only the values suggest, as they suggest one by chance too
_MARGIN = 0.05  # in nats per forecast


class Seasons(NamedTuple):
    given: float | None = None
    known: tuple[float, ...] = ()  # those of the clock
    usual: tuple[float, ...] = ()  # worth a look where the clock says nothing
    is_open: bool = True


class ColumnChoice:
    """One column's posterior over structural models, which gives Kalman models of it."""

    def __init__(self, steps: Steps, ranges: Tensor, seasons: Seasons, search: SearchSpace) -> None:
        """`ranges` (2, versions) are the scales to try, as in data/statistics/logarithms.py."""
        self.ranges, self.harmonics = ranges, search.harmonics
        own = Steps(steps.x.cpu(), steps.lengths, steps.design.cpu())
        judged = _latest_observed(own, max(JUDGED_STEPS, int(3 * max((*seasons.known, seasons.given or 0)))))
        log_priors = _seasons_to_try(judged, seasons, search.harmonics)
        self.posterior: Candidates = candidates.weigh(judged, ranges.cpu(), log_priors, search)
        self.structure, self._version, self._mean = self.posterior.likeliest()
        self._likelihoods = [SeriesLikelihood(steps.on_scale(own)) for own in ranges.split(1, 1)]
        self._summaries = [starts.Summary.of(*likelihood.steps[:3]) for likelihood in self._likelihoods]

    def estimate(self) -> FittedSystem:
        """Return the likeliest candidate, at the posterior mean of its variances."""
        return self._fitted(self._version, self._system(self._version, self._mean, self.structure))

    def refined(self, max_iter: int, tol: float) -> FittedSystem:
        """Return that candidate with the variances that maximize the likelihood of all steps."""
        system, change = self._system(self._version, self._mean, self.structure), self._summaries[self._version].change
        ties = starts.ties([starts.components(self.structure, self.harmonics)]).to(change.device)
        noise = Learnable([], system.R[0].minimum(starts.NOISE_FLOOR * change), ties.new_zeros(1))
        learnable = [Learnable([], 1e-9 * system.Q.diag(), ties), noise, Learnable([])]
        system = self._likelihoods[self._version].quasi_newton(system, learnable, max_iter, tol)[0]
        return self._fitted(self._version, system)

    def draws(self, count: int) -> list[FittedSystem]:
        """Return models from the posterior, which all have every state that a candidate can have."""
        whole, drawn = Structure("damped_trend", self.structure.season, True), self.posterior.draws(count)
        return [self._fitted(version, self._system(version, settings, whole)) for version, settings in drawn]

    def _fitted(self, version: int, system: System) -> FittedSystem:
        return FittedSystem.to(system, self.ranges[:, version, None], self._likelihoods[version])

    def _system(self, version: int, settings: Settings, structure: Structure) -> System:
        data, waves = self._summaries[version], starts.waves(structure.season, self.harmonics)
        orders = bank.waves_at(torch.zeros(0), structure.season, self.harmonics)[1]
        trend = torch.cat([torch.ones(1), settings.damping, settings.persistence]).diag()
        trend[0, 1] = 1
        A = torch.block_diag(trend, *(trend.new_tensor(wave.transition) for wave in waves))
        C = trend.new_tensor([[1, 0, 1, *(j == 0 for wave in waves for j in range(len(wave.states)))]])
        mean, first = torch.zeros_like(C[0]), settings.first(orders)[:, 0]
        x = self._likelihoods[version].steps.x
        mean[0] = float(x.nanmean())
        first[0] = 100 * float((x - x.nanmean()).square().nanmean() + data.change)  # as good as flat
        noise = settings.noise.clamp(min=max(starts.NOISE_FLOOR * float(data.change), 1e-11 * float(first.max())))
        at = starts.places_in_whole(structure, self.harmonics)
        Q = settings.steps(len(orders))[at, 0].diag()
        parts = A[at][:, at], Q, C[:, at], 0 * noise, noise.diag(), mean[at], first[at].diag()
        return System(*(part.to(x) for part in parts))  # type: ignore[arg-type]


def scales_to_try(x: Tensor, given: Tensor, is_open: bool) -> Tensor:
    """Return the range `given` (2, 1) of a column's logarithm, and one more if the logarithm could suit it."""
    low, high = x[~x.isnan()].aminmax()
    if not (is_open and given[0] == given[1] and 0 < 1.2 * low < high):
        return given
    return torch.column_stack([given, torch.stack([low / 2, 100 * high])])


def _latest_observed(steps: Steps, most: int) -> Steps:
    """Return the latest steps of a column, and more of them if it has long gaps there."""
    wanted = min(int((~steps.x.isnan()).sum()), most // 2)
    while (~(latest := steps.latest(most)).x.isnan()).sum() < wanted:
        most *= 2
    return latest


def _seasons_to_try(steps: Steps, seasons: Seasons, harmonics: int | None) -> dict[float | None, float]:
    if seasons.given or not seasons.is_open:
        return {seasons.given: 0.0}
    every = backtest.candidate_seasons(steps, [*seasons.known, *seasons.usual])
    found = candidates.plausible_seasons(steps, [own for own in every if own not in seasons.known], harmonics)
    return {None: 0.0} | {own: 0.0 for own in every if own in seasons.known} | dict.fromkeys(found, _FOUND_SEASON)


def shared_factors(steps: Steps, own: dict[int, FittedSystem], log_range: Tensor, least: int) -> int | None:
    """Return a number of factors that serves better than some columns' `own` models do, if there is one.

    The factors are fitted to the first three quarters of each series. On the rest they must forecast about as well,
    and be ahead once it counts what the columns of a step then say about each other.
    """
    steps = steps.latest(JUDGED_STEPS)
    is_early = 4 * steps.places() < 3 * steps.sizes()
    origins = backtest.before((~is_early).nonzero()[:, 0], steps, warm_up=2)
    early = steps.on_scale(log_range).where(is_early)
    if len(origins) < 6 or ((~early.x.isnan()).sum(0) < 10).any():
        return None
    horizon = backtest.horizon_for(1, max(steps.lengths))
    alone = torch.cat(
        [_forecast_scores(model, steps.column(j), origins, horizon) for j, model in own.items()]
    ).nanmean()
    best, size = -math.inf, None
    for count, model in _factor_models(early, log_range, least):
        ahead = _forecast_scores(model, steps, origins, horizon)[list(own)].nanmean()
        score = float(ahead + _dependence(model, steps, origins))
        if not score > best + _MARGIN / 2:
            break
        best, size = score, count if ahead > alone - _MARGIN and score > alone + _MARGIN else size
    return size


def _factor_models(steps: Steps, log_range: Tensor, least: int) -> Iterator[tuple[int, FittedSystem]]:
    """Fit more and more factors, each briefly."""
    data, likelihood, width = starts.Summary.of(*steps[:3]), SeriesLikelihood(steps), steps.x.shape[1]
    noise = starts.NOISE_FLOOR * data.change, torch.arange(width, device=steps.x.device)
    for size in range(least, min(width, least + 3) + 1):
        learnable = [Learnable([*range(size)]), Learnable([*range(size + 1)], *noise), Learnable([])]
        system = likelihood.quasi_newton(starts.dynamic_factor(size, data, {}), learnable, 25, 1e-4)[0]
        yield size, FittedSystem.to(system, log_range, likelihood)


def _forecast_scores(model: FittedSystem, steps: Steps, origins: Tensor, horizon: int) -> Tensor:
    """Return each column's mean log density of rolling-origin forecasts, in the data's units."""
    scaled = steps.on_scale(model.log_range)
    truth, mean, variance = backtest.of_model(model.system, model.coefficients, scaled, origins, horizon)
    log_density = normal_log_prob(truth, mean, 0.5 * variance.log()) + logarithms.log_slopes(truth, model.log_range)
    # Forecasts h steps ahead share their errors with h of their neighbours, so each counts for 1 / h.
    weight = ~truth.isnan() / torch.arange(1, horizon + 1).to(truth)[:, None]
    return (weight * log_density).nansum((0, 1)) / weight.sum((0, 1))


def _dependence(model: FittedSystem, steps: Steps, origins: Tensor) -> Tensor:
    """Return by how much the steps after the origins are likelier jointly than cell by cell, per cell."""
    scaled, at = steps.on_scale(model.log_range), origins.to(steps.x.device) + 1
    truth, mean, variance = backtest.of_model(model.system, model.coefficients, scaled, origins, 1)
    apart = normal_log_prob(truth, mean, 0.5 * variance.log()).nansum()
    return (model.posterior(steps).log_densities()[at].sum() - apart) / (~truth.isnan()).sum()
