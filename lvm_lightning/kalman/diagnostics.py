"""Notes on a fitted state-space model, and its forecasts beside those of the seasonal naive rule."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lvm_lightning.data.splits.parts import Part
from lvm_lightning.data.text import counted, listed
from lvm_lightning.kalman import backtest
from lvm_lightning.kalman.fitted import FittedSystem
from lvm_lightning.kalman.starts import spectral_radius
from lvm_lightning.kalman.steps import Steps

StateSpace = Any  # the fitted module, which imports this file

Z_95 = 1.959963984540054
_JUDGED_STEPS = 5000


class ForecastRecord(NamedTuple):
    """Each field has the model first and the rule second, for each column: (2, columns)."""

    rmse: Tensor
    coverage: Tensor  # of the 95% intervals


def choices(model: StateSpace) -> Iterator[str]:
    """Say what structure=auto chose, in a line for each group of columns that came out alike."""
    logged = torch.cat([own.logged for own in model.submodels.estimates()])
    if not model.structures:
        scale = f", with the logarithm of {model.schema.quoted(logged)}" if logged.any() else ""
        yield f"Structure: {counted(model.latent_dim, 'factor')} that all columns share{scale}"
    alike = defaultdict(list)
    for name, structure, is_logged in zip(model.schema.value_names, model.structures, logged.tolist(), strict=False):
        alike[f"{structure}, on the logarithm" if is_logged else str(structure)].append(repr(name))
    yield from (f"Likeliest structure of {listed(names)}: {words}" for words, names in alike.items())


def on_seasons(model: StateSpace) -> Iterator[str]:
    season, given, first = model._given_season, model.hparams["season"], model.submodels.first.estimate
    if given and season != given:
        yield f"season={given:g} is taken as {season:g} steps, as the times skip some days or hours."
    if (
        season
        and (first.ends.covariance.diagonal(dim1=1, dim2=2) > 1e9 * first.system.initial_covariance.diag()).any()
        and first.system.diffuse
    ):
        yield (
            f"Some steps of the season of {season:g} are never observed in a series, so their forecasts are "
            "arbitrary. Check the season against the step of the times, or lower harmonics."
        )


def on_parameters(model: StateSpace, noise_floor: Tensor | None) -> Iterator[str]:
    system = model.submodels.first.estimate.system.typical()
    ratios = [] if noise_floor is None else (system.noise_variance / noise_floor.to(system.R)).tolist()
    if names := [name for name, ratio in zip(model.schema.value_names, ratios, strict=False) if abs(ratio - 1) < 0.5]:
        yield f"The states follow {listed(names)} exactly: the observation noise is at its floor."
    radius = spectral_radius(system.A)
    if radius > 1.0001 and model.hparams["transition_matrix"] is None and not model.structures:
        yield f"The factors grow by {radius - 1:.2%} a step, and so do the forecasts."


def compare_with_naive(model: StateSpace, name: str, part: Part) -> None:
    """Add a part's rolling-origin figures to the fit statistics, and a note if the rule forecasts better."""
    if (record := rolling_record(model, name, part)) is None:
        return
    pooled = zip(record.rmse.square().nanmean(1).sqrt().tolist(), record.coverage.nanmean(1).tolist(), strict=True)
    for whose, (rmse, coverage) in zip(("rolling", "naive"), pooled, strict=True):
        model.fit_statistics |= {f"{name}/{whose}_rmse": rmse, f"{name}/{whose}_coverage": coverage}
    if model._searches and name == "train":  # these figures are not those of the average that it forecasts with
        return
    (ours, rule), names = record.rmse, model.schema.value_names
    is_worse = ours > 1.02 * rule + 1e-6 * ours.new_tensor([column.scale for column in model.schema.columns])
    if worse := [f"{names[j]!r} ({ours[j]:.3g} against {rule[j]:.3g})" for j in is_worse.nonzero()[:, 0].tolist()]:
        season = model.fit_statistics["naive_season"]
        model.notes.append(
            f"On the {'training' if name == 'train' else name} steps this fit forecasts worse than the seasonal "
            f"naive rule, which repeats the last {f'{season} values' if season > 1 else 'value'}: the RMSE is "
            f"higher for {listed(worse, 4)}." + ("" if model._searches else " The default structure may do better.")
        )


def naive_season(steps: Steps, known: list[float]) -> int:
    """Return the season, of the known and the suggested ones, with which the rule forecasts best; 1 is none."""
    steps = steps.latest(_JUDGED_STEPS)
    seasons = sorted({1, *map(round, backtest.candidate_seasons(steps, known))})
    origins = backtest.later_half(steps, warm_up=seasons[-1])
    horizon, errors = backtest.horizon_for(seasons[-1], max(steps.lengths)), []
    for season in seasons:
        truth, mean, _ = backtest.of_seasonal_naive(steps, season, origins, horizon)
        errors.append((truth - mean).square().nanmean((0, 1)).clamp(min=1e-300).log().nanmean().nan_to_num(math.inf))
    return seasons[int(torch.stack(errors).argmin())]


def rolling_record(model: StateSpace, name: str, part: Part) -> ForecastRecord | None:
    """Forecast the held-out steps, or the later half of the training series. Return None if they are too few."""
    assert part.sequences is not None
    season, horizon = (int(model.fit_statistics[key]) for key in ("naive_season", "rolling_horizon"))
    steps, warm_up = (
        model._coded(part.sequences.to(model.device)),
        2 + max(season, model.latent_dim // model.schema.width),
    )
    if name != "train":
        origins = backtest.before(part.sequences.asked, steps, warm_up)
    else:
        steps = steps.latest(_JUDGED_STEPS)
        origins = backtest.later_half(steps, warm_up)
    if not len(origins):
        return None

    def forecasts(fitted: FittedSystem, steps: Steps) -> tuple[Tensor, ...]:
        return backtest.of_model(
            fitted.system, fitted.coefficients, steps.on_scale(fitted.log_range), origins, horizon
        )[1:]

    truth, rule, rule_variance = backtest.of_seasonal_naive(steps, season, origins, horizon)
    ours = model.submodels.predictive(forecasts, steps, with_draws=name != "train")
    variance = ours.variance[..., 0, :]
    is_located = variance < 1e6 * variance.amin((0, 1))  # after gaps, a part of the season may still be unknown
    truth = truth.where(is_located & (rule + rule_variance).isfinite(), math.nan)
    if truth.isnan().all():
        return None
    inside = (
        (ours.cdf(truth) - 0.5).abs() <= 0.475,
        (truth - rule).square() <= Z_95**2 * rule_variance,
    )
    rmse = (truth - torch.stack([ours.mean(), rule])).square().nanmean((1, 2)).sqrt()
    return ForecastRecord(rmse, torch.stack(inside).sum((1, 2)).double() / (~truth.isnan()).sum((0, 1)))
