"""Choosing a level or a trend, a season and a logarithm, by how each candidate forecasts the training series."""

from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from lvm_lightning.functional.densities import normal_log_prob
from lvm_lightning.functional.kalman import backtest, starts
from lvm_lightning.functional.kalman.learning import Freedom
from lvm_lightning.functional.kalman.likelihood import Likelihood, Steps

_JUDGED_STEPS = 600  # or three of the longest season
_MARGIN = 0.02  # nats a forecast that a trend, a season or a logarithm must gain


class Choice(NamedTuple):
    trend: bool
    season: float | None
    logged: Tensor  # for each column


def choose(steps: Steps, seasons: list[float | None], harmonics: int | None) -> Choice:
    """The best of the candidates by the mean log density of their rolling-origin forecasts, in the data's own units.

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
    best, highest = Choice(False, seasons[0], positive & False), -torch.inf
    for trend, season, parts in kinds if len(origins) else ():
        plain = _score(steps, parts, positive & False, origins, horizon)
        logged = _score(steps, parts, positive, origins, horizon) - _MARGIN if positive.any() else plain
        total = plain.maximum(logged).mean() - _MARGIN * (trend + bool(season))
        if total > highest:
            best, highest = Choice(trend, season, positive & (logged > plain)), float(total)
    return best


def _score(steps: Steps, parts: list[tuple[str, Tensor]], logged: Tensor, origins: Tensor, horizon: int) -> Tensor:
    """Of each column."""
    steps = steps._replace(x=steps.x.log().where(logged, steps.x))
    data, likelihood = starts.Series.of(steps.x, steps.lengths, steps.design), Likelihood(steps)
    system, ties = starts.structural(parts, data)
    if likelihood.undetermined(system):
        return torch.full_like(data.change, -torch.inf)
    own_noise = torch.arange(len(logged), device=logged.device)
    freedom = [
        Freedom([], 1e-9 * system.Q.diag(), ties),
        Freedom([], starts.NOISE_FLOOR * data.change, own_noise),
        Freedom([]),
    ]
    system = likelihood.quasi_newton(system, freedom, max_iter=40, tol=1e-5)[0]
    truth, mean, variance = backtest.of_model(system, likelihood.coefficients(system), steps, origins, horizon)
    return (normal_log_prob(truth, mean, 0.5 * variance.log()) - truth * logged).nanmean((0, 1)).nan_to_num(0)
