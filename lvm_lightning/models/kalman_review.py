"""How a fitted state-space model forecasts, beside the seasonal naive rule."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lvm_lightning.data.series.sequences import Sequences
from lvm_lightning.functional.kalman import backtest
from lvm_lightning.functional.kalman.inference import System
from lvm_lightning.functional.kalman.likelihood import Steps
from lvm_lightning.nn.series_coding import Predictive, SeriesCoding

Z_95 = 1.959963984540054
_JUDGED_STEPS = 5000


class Record(NamedTuple):
    """Each field has the model first and the rule second, for each column: (2, columns)."""

    rmse: Tensor
    coverage: Tensor  # of the 95% intervals


def _in_own_units(coding: SeriesCoding, steps: Steps) -> Steps:
    return steps._replace(x=coding.undo(steps.x))


def naive_season(coding: SeriesCoding, series: Sequences, known: list[float]) -> int:
    """The season, of those that the clock and the values suggest, with which the rule forecasts best; 1 is none."""
    steps = _in_own_units(coding, coding(series).latest(_JUDGED_STEPS))
    seasons = sorted({1, *map(round, backtest.candidate_seasons(steps, known))})
    origins = backtest.later_half(steps.lengths, warm_up=seasons[-1])
    horizon, errors = backtest.horizon_for(seasons[-1], max(steps.lengths)), []
    for season in seasons:
        truth, mean, _ = backtest.of_seasonal_naive(steps, season, origins, horizon)
        errors.append((truth - mean).square().nanmean((0, 1)).clamp(min=1e-300).log().nanmean().nan_to_num(math.inf))
    return seasons[int(torch.stack(errors).argmin())]


def rolling_record(
    system: System, coding: SeriesCoding, series: Sequences, held_out: bool, season: int, horizon: int
) -> Record | None:
    """Over the held-out steps, or else over the later half of the series. None where they are too few."""
    steps, warm_up = coding(series), 2 + max(season, len(system.A) // len(system.C))
    if held_out:
        origins = backtest.before(series.asked, steps.lengths, warm_up)
    else:
        steps = steps.latest(_JUDGED_STEPS)
        origins = backtest.later_half(steps.lengths, warm_up)
    if not len(origins):
        return None
    truth, *rule = backtest.of_seasonal_naive(_in_own_units(coding, steps), season, origins, horizon)
    model = backtest.of_model(system, coding.get(), steps, origins, horizon)[1:]
    both = Predictive(*model, coding.logged), Predictive(*rule, coding.logged & False)  # type: ignore[call-arg]
    is_located = model[1] < 1e6 * model[1].amin((0, 1))  # after gaps, a part of the season may still be unknown
    truth = truth.where(is_located & (rule[0] + rule[1]).isfinite(), math.nan)
    if truth.isnan().all():
        return None
    inside = [((one.quantile(-Z_95) <= truth) & (truth <= one.quantile(Z_95))).sum((0, 1)) for one in both]
    rmse = [(truth - one.mean()).square().nanmean((0, 1)).sqrt() for one in both]
    return Record(torch.stack(rmse), torch.stack(inside).double() / (~truth.isnan()).sum((0, 1)))
