"""Choosing a level or a trend, a season and a logarithm, by how each candidate forecasts the training series."""

import math
from functools import cache
from itertools import product
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from lvm_lightning.functional.densities import normal_log_prob
from lvm_lightning.functional.kalman import backtest, starts
from lvm_lightning.functional.kalman.learning import Learnable
from lvm_lightning.functional.kalman.likelihood import Likelihood, Steps
from lvm_lightning.functional.sampling import thin

_JUDGED_STEPS = 600  # or three of the longest season
_JUDGED_COLUMNS = 6
_MARGIN = 0.02  # nats per forecast that a trend, a season or a logarithm must gain


class Choice(NamedTuple):
    trend: bool
    season: float | None
    logged: Tensor  # for each column


def choose(steps: Steps, seasons: list[float | None], harmonics: int | None) -> Choice:
    """Return the candidate whose rolling-origin forecasts have the highest mean log density, in the data's own units.

    All columns share the structure. Each that is positive throughout may take the logarithm.
    """
    positive, longest = ~(steps.x <= 0).any(0), max(season or 0 for season in seasons)
    if not steps.design.shape[1]:  # a regressor may vary only in the earlier steps
        steps = steps.latest(max(_JUDGED_STEPS, int(3 * longest)))
    kinds = [
        (trend, season, starts.components(trend, season, harmonics))
        for season, trend in product(seasons, (False, True))
    ]
    origins = backtest.later_half(steps.lengths, warm_up=2 + max(starts.states_in(parts) for *_, parts in kinds))
    horizon = backtest.horizon_for(longest, max(steps.lengths), seasons=2)
    if not len(origins):
        return Choice(False, seasons[0], positive & False)

    @cache
    def scores(kind: int, column: int) -> tuple[float, float]:
        """Score a column and its logarithm. It is fitted alone, as the cost grows with the cube of the states."""
        own, parts = steps._replace(x=steps.x[:, column, None]), kinds[kind][2]
        logged = _score(own, parts, True, origins, horizon) - _MARGIN if positive[column] else -math.inf
        return _score(own, parts, False, origins, horizon), logged

    judged = thin(torch.arange(len(positive)), _JUDGED_COLUMNS).tolist()
    totals = [
        fmean(max(scores(kind, column)) for column in judged) - _MARGIN * (trend + bool(season))
        for kind, (trend, season, _) in enumerate(kinds)
    ]
    best = totals.index(max(totals))
    logged = [bool(positive[j]) and scores(best, j)[1] > scores(best, j)[0] for j in range(len(positive))]
    return Choice(*kinds[best][:2], positive.new_tensor(logged))


def _score(steps: Steps, parts: list[starts.Component], logged: bool, origins: Tensor, horizon: int) -> float:
    """Fit one column, and return the mean log density of its forecasts."""
    if steps.x.isnan().all():
        return 0.0
    steps = steps._replace(x=steps.x.log()) if logged else steps
    data, likelihood = starts.Summary.of(*steps), Likelihood(steps)
    system, ties = starts.structural(parts, data)
    if likelihood.undetermined(system):
        return -math.inf
    noise = Learnable([], starts.NOISE_FLOOR * data.change, ties.new_zeros(1))
    learnable = [Learnable([], 1e-9 * system.Q.diag(), ties), noise, Learnable([])]
    system = likelihood.quasi_newton(system, learnable, 40, 1e-5)[0]
    truth, mean, variance = backtest.of_model(system, likelihood.coefficients(system), steps, origins, horizon)
    log_density = normal_log_prob(truth, mean, 0.5 * variance.log()) - truth * logged
    # Forecasts h steps ahead share their errors with h of their neighbours, so each counts for 1 / h.
    weight = ~truth.isnan() / torch.arange(1, horizon + 1).to(truth)[:, None]
    return float(((weight * log_density).nansum() / weight.sum()).nan_to_num(0))
