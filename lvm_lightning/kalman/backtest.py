"""Rolling-origin forecasts: from many steps of a series, each of the next few is forecast from the past alone."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.signal
import torch
from torch import Tensor

from lvm_lightning.data.statistics.sampling import thin
from lvm_lightning.kalman.inference import GaussianStates, KalmanSmoother, observed
from lvm_lightning.kalman.steps import Coefficients, Steps
from lvm_lightning.kalman.system import System

_ORIGINS = 400
_LONGEST_HORIZON = 60
_PADDING = 32  # frequencies of the periodogram for each cycle over the series


class RollingForecasts(NamedTuple):
    """Each is (origins, horizon, columns). The truth is NaN where it is missing, or lies beyond the series."""

    truth: Tensor
    mean: Tensor
    variance: Tensor


def horizon_for(season: float, length: int, seasons: int = 1) -> int:
    """Return a horizon of that many seasons, each of at least 12 steps, where the series are long enough."""
    return max(1, min(seasons * max(round(season), 12), _LONGEST_HORIZON, length // 4))


def later_half(steps: Steps, warm_up: int) -> Tensor:
    """Choose origins in the later half of each series, with at least `warm_up` steps behind them."""
    place, length = steps.places(), steps.sizes()
    return thin(((place + 1 >= (length // 2).clamp(min=warm_up)) & (place + 1 < length)).nonzero()[:, 0], _ORIGINS)


def before(asked: Tensor, steps: Steps, warm_up: int) -> Tensor:
    """Choose origins from which the first step ahead is one of those asked for."""
    asked = asked.cpu().sort().values
    return thin(asked[steps.places()[asked] >= warm_up] - 1, _ORIGINS)


def _ahead(steps: Steps, origins: Tensor, horizon: int) -> tuple[Tensor, Tensor]:
    """Return the positions (origins, horizon) of the steps that follow, and their values."""
    place, length, lead = steps.places(), steps.sizes(), torch.arange(1, horizon + 1)
    inside = place[origins, None] + lead < length[origins, None]
    positions = (origins[:, None] + lead * inside).to(steps.x.device)
    return positions, steps.x[positions].where(inside[..., None].to(steps.x.device), math.nan)


def of_model(system: System, found: Coefficients, steps: Steps, origins: Tensor, horizon: int) -> RollingForecasts:
    """Forecast with the model, taking the regressors as known ahead."""
    posterior = steps.posterior(system, found)
    state = GaussianStates(*(part[origins] for part in posterior.filtered_columns()))
    positions, truth = _ahead(steps, origins, horizon)
    if system.varying():
        return RollingForecasts(
            truth, *_step_by_step(posterior, state, origins, positions, steps.design @ found.mean.T)
        )
    loading, noise, means, variances = system.C, system.noise_variance, [], []
    for at in positions.T:
        noise, loading = noise + (loading @ system.Q * loading).sum(1), loading @ system.A
        signal = loading @ state.mean
        means.append(signal[..., 0] + system.offset + steps.design[at] @ found.mean.T)
        of_coefficients = (signal[..., 1:] - posterior.effects[at]).square().sum(2)
        variances.append((loading @ state.covariance * loading).sum(2).clamp(min=0) + noise + of_coefficients)
    return RollingForecasts(truth, torch.stack(means, 1), torch.stack(variances, 1))


def _step_by_step(
    posterior: KalmanSmoother, state: GaussianStates, origins: Tensor, positions: Tensor, regression: Tensor
) -> tuple[Tensor, Tensor]:
    """Matrices that vary differ between the origins, so each origin's state is moved on by its own."""
    (mean, covariance), before, means, variances = state, origins.to(positions.device), [], []
    for at in positions.T:
        (A, Q), own, before = posterior.system.at(before)[:2], posterior.system.at(at), at
        mean, covariance = A @ mean, A @ covariance @ A.mT + Q
        signal, variance = observed(own, GaussianStates(mean[..., 0], covariance))
        means.append(signal + regression[at])
        variances.append(
            variance + own.noise_variance + (own.C @ mean[..., 1:] - posterior.effects[at]).square().sum(2)
        )
    return torch.stack(means, 1), torch.stack(variances, 1)


def of_seasonal_naive(steps: Steps, season: int, origins: Tensor, horizon: int) -> RollingForecasts:
    """Forecast the last value at the same point of the season. Each season ahead adds a season's variance of change."""
    place, x = steps.places(), pd.DataFrame(steps.x.cpu().numpy())
    series = (place == 0).cumsum(0).numpy()
    phases = x.groupby([series, place.numpy() % season])
    latest, squares = steps.x.new_tensor(phases.ffill().to_numpy()), phases.diff() ** 2
    so_far = squares.fillna(0).groupby(series).cumsum() / squares.notna().groupby(series).cumsum()
    lead = torch.arange(1, horizon + 1)
    seasons_back = (lead + season - 1) // season
    offsets = lead - season * seasons_back
    is_known = (place[origins, None] + offsets >= 0)[..., None].to(latest.device)
    mean = latest[(origins[:, None] + offsets).clamp(min=0)].where(is_known, math.nan)
    variance = latest.new_tensor(so_far.to_numpy())[origins, None] * seasons_back[:, None].to(latest)
    return RollingForecasts(_ahead(steps, origins, horizon)[1], mean, variance)


def candidate_seasons(steps: Steps, known: list[float]) -> list[float]:
    """Return the `known` lengths that the longest series shows twice, and those that its values suggest."""
    x = steps.latest(5000)
    x = pd.DataFrame(x.x[: x.lengths[0], :8].cpu().numpy()).interpolate(limit_direction="both").dropna(axis=1)
    seasons = [season for season in known if 2 <= season <= max(steps.lengths) / 2]
    if len(x) < 12 or not (x := x.loc[:, x.diff().std() > 0]).shape[1]:
        return seasons
    for season in _repeats(x.to_numpy()):
        if 2 <= season <= len(x) / 3 and all(abs(season / other - 1) > 0.05 for other in seasons):
            seasons.append(season)
    return seasons


def _repeats(x: np.ndarray) -> list[float]:
    """Return the changes' autocorrelation peak, for a sharp season, and the periodogram's, for a smooth one."""
    n, changes = len(x), np.diff(x, axis=0)
    changes = (changes - changes.mean(0)) / changes.std(0)
    correlation = scipy.signal.fftconvolve(changes, changes[::-1], axes=0)[n - 2 :][: n // 3 + 2].mean(1) / (n - 1)
    lags = scipy.signal.find_peaks(correlation, height=max(0.1, 3.5 / n**0.5))[0]
    found = [float(lags[correlation[lags] >= 0.8 * correlation[lags].max()][0])] if len(lags) else []
    t = np.linspace(-1, 1, n)
    left = x[:, 0] - np.polynomial.Polynomial.fit(t, x[:, 0], 2)(t)  # a trend would pass for the longest wave
    period = _PADDING * n / (2 * _PADDING + np.abs(np.fft.rfft(left, _PADDING * n))[2 * _PADDING :].argmax())
    is_whole = abs(n / period - n / round(period)) < 0.15  # less than this part of a cycle cannot be told apart
    return [*found, float(round(period) if is_whole else round(period, 2))]
