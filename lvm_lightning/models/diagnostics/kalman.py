"""Notes on a fitted state-space model, and its forecasts beside those of the seasonal naive rule."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from lvm_lightning.data.series.sequences import Sequences
from lvm_lightning.data.splits.parts import Part
from lvm_lightning.data.text import listed
from lvm_lightning.functional.kalman import backtest
from lvm_lightning.functional.kalman.likelihood import Steps
from lvm_lightning.nn.series_coding import Predictive, SeriesCoding

if TYPE_CHECKING:
    from lvm_lightning.models.kalman import StateSpaceModule

Z_95 = 1.959963984540054
_JUDGED_STEPS = 5000


class Record(NamedTuple):
    """Each field has the model first and the rule second, for each column: (2, columns)."""

    rmse: Tensor
    coverage: Tensor  # of the 95% intervals


def on_structure(model: "StateSpaceModule") -> Iterator[str]:
    season, given, system = model.season, model.hparams["season"], model.system
    if len(system.choice):
        logged = model.schema.quoted(model.coding.logged)
        yield (
            f"structure=auto chose a {model.structure.replace('_', ' ')} with "
            + (f"a season of {season:g} steps" if season else "no season")
            + (f", on the logarithm of {logged}." if logged else ", in the data's own units.")
        )
    if given and season != given:
        yield f"season={given:g} is taken as {season:g} steps, as the times skip some days or hours."
    if season and (system.end_covariance.diagonal(dim1=1, dim2=2) > 1e9 * system.get().initial_covariance.diag()).any():
        yield (
            f"Some steps of the season of {season:g} are never observed in a series, so their forecasts are "
            "arbitrary. Check the season against the step of the times, or lower harmonics."
        )


def on_parameters(model: "StateSpaceModule", noise_floor: Tensor | None) -> Iterator[str]:
    system = model.system.get()
    ratios = [] if noise_floor is None else (system.R.diagonal() / noise_floor.to(system.R)).tolist()
    if names := [model.schema.value_names[j] for j, ratio in enumerate(ratios) if abs(ratio - 1) < 0.5]:
        yield f"The states follow {listed(names)} exactly: the observation noise is at its floor."
    radius = float(torch.linalg.eigvals(system.A.cpu()).abs().max())
    if radius > 1.0001 and model.hparams["transition_matrix"] is None and model.structure == "dynamic_factor":
        yield (
            f"The states grow by {radius - 1:.2%} a step, and so do the forecasts; for series with a trend, try "
            "structure=local_trend, or fit their differences."
        )


def on_still_levels(model: "StateSpaceModule", steps: int) -> Iterator[str]:
    system = model.system.get()
    if model.structure == "local_level" and model.hparams["transition_covariance"] is None and steps < 200:
        is_still = steps * system.Q.diagonal().view(len(system.C), -1)[:, 0] < 1e-3 * system.R.diagonal()
        if still := model.schema.quoted(is_still):
            yield (
                f"The level of {still} is estimated not to move, which {steps} steps cannot tell from a "
                "slow drift. If it does drift, the level's band and the standard errors are too narrow."
            )


def compare_with_naive(model: "StateSpaceModule", name: str, part: Part) -> None:
    """Add a part's rolling-origin figures to the fit statistics, and a note if the rule forecasts better."""
    if (record := rolling_record(model, name, part)) is None:
        return
    pooled = zip(record.rmse.square().nanmean(1).sqrt().tolist(), record.coverage.nanmean(1).tolist(), strict=True)
    for whose, (rmse, coverage) in zip(("rolling", "naive"), pooled, strict=True):
        model.fit_statistics |= {f"{name}/{whose}_rmse": rmse, f"{name}/{whose}_coverage": coverage}
    (ours, rule), names = record.rmse, model.schema.value_names
    is_worse = ours > 1.02 * rule + 1e-6 * ours.new_tensor([column.scale for column in model.schema.columns])
    if worse := [f"{names[j]!r} ({ours[j]:.3g} against {rule[j]:.3g})" for j in is_worse.nonzero()[:, 0].tolist()]:
        season, advice = model.fit_statistics["naive_season"], "Try structure=auto."
        if model.hparams["structure"] == "auto":
            advice = "structure=auto found nothing better" + " for all columns at once" * (len(names) > 1) + "."
        model.notes.append(
            f"On the {'training' if name == 'train' else name} steps this fit forecasts worse than the seasonal "
            f"naive rule, which repeats the last {f'{season} values' if season > 1 else 'value'}: the RMSE is "
            f"higher for {listed(worse, 4)}. {advice}"
        )


def _in_own_units(coding: SeriesCoding, steps: Steps) -> Steps:
    return steps._replace(x=coding.undo(steps.x))


def naive_season(coding: SeriesCoding, series: Sequences, known: list[float]) -> int:
    """Return the season, of the known and the suggested ones, with which the rule forecasts best; 1 is none."""
    steps = _in_own_units(coding, coding(series).latest(_JUDGED_STEPS))
    seasons = sorted({1, *map(round, backtest.candidate_seasons(steps, known))})
    origins = backtest.later_half(steps.lengths, warm_up=seasons[-1])
    horizon, errors = backtest.horizon_for(seasons[-1], max(steps.lengths)), []
    for season in seasons:
        truth, mean, _ = backtest.of_seasonal_naive(steps, season, origins, horizon)
        errors.append((truth - mean).square().nanmean((0, 1)).clamp(min=1e-300).log().nanmean().nan_to_num(math.inf))
    return seasons[int(torch.stack(errors).argmin())]


def rolling_record(model: "StateSpaceModule", name: str, part: Part) -> Record | None:
    """Forecast the held-out steps, or the later half of the training series. Return None if they are too few."""
    assert part.sequences is not None
    system, coding, series = model.system.get(), model.coding, part.sequences.to(model.device)
    season, horizon = (int(model.fit_statistics[key]) for key in ("naive_season", "rolling_horizon"))
    steps, warm_up = coding(series), 2 + max(season, len(system.A) // len(system.C))
    if name != "train":
        origins = backtest.before(series.asked, steps.lengths, warm_up)
    else:
        steps = steps.latest(_JUDGED_STEPS)
        origins = backtest.later_half(steps.lengths, warm_up)
    if not len(origins):
        return None
    truth, *rule = backtest.of_seasonal_naive(_in_own_units(coding, steps), season, origins, horizon)
    _, mean, variance = backtest.of_model(system, coding.get(), steps, origins, horizon)
    both = Predictive(mean, variance, coding.logged), Predictive(rule[0], rule[1], coding.logged & False)
    is_located = variance < 1e6 * variance.amin((0, 1))  # after gaps, a part of the season may still be unknown
    truth = truth.where(is_located & (rule[0] + rule[1]).isfinite(), math.nan)
    if truth.isnan().all():
        return None
    inside = [((one.quantile(-Z_95) <= truth) & (truth <= one.quantile(Z_95))).sum((0, 1)) for one in both]
    rmse = [(truth - one.mean()).square().nanmean((0, 1)).sqrt() for one in both]
    return Record(torch.stack(rmse), torch.stack(inside).double() / (~truth.isnan()).sum((0, 1)))
