"""A bank of Kalman filters: one column's likelihood under many settings of a structural model at once.

    x_t = level_t + deviation_t + waves_t + B u_t + noise
    level_t+1 = level_t + slope_t + e,   slope_t+1 = damping slope_t + e,   deviation_t+1 = persistence deviation_t + e

The filters run side by side, step by step. They keep the waves' states in a frame that turns with the season, where
those states stand still, so a step costs k^2 and not k^3.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from lvm_lightning.kalman import starts
from lvm_lightning.kalman.steps import Steps


class Settings(NamedTuple):
    """Each field has a value for each filter. All but the first two are variances."""

    damping: Tensor
    persistence: Tensor
    noise: Tensor
    level: Tensor
    slope: Tensor
    deviation: Tensor
    wave: Tensor
    first_slope: Tensor
    first_wave: Tensor

    def scaled(self, factor: Tensor) -> "Settings":
        return Settings(*self[:2], *(variance * factor for variance in self[2:]))

    def steps(self, waves: int) -> Tensor:
        """Return the diagonal of Q, (states, filters)."""
        return torch.stack([self.level, self.slope, self.deviation, *[self.wave] * waves])

    def first(self, orders: Tensor) -> Tensor:
        """Return the variances of the first states, with 0 for the level's. Shorter waves are expected to be lower."""
        stationary = self.deviation / (1 - self.persistence.square())
        shares = 2 / orders / (1 / orders).sum()
        trend = torch.stack([0 * self.level, self.first_slope, stationary])
        return torch.cat([trend, shares[:, None] * self.first_wave])


class Errors(NamedTuple):
    """With variances s times those of the settings, log p = log_constant - (freedom log(2 pi s) + squares / s) / 2."""

    log_constant: Tensor  # (filters,)
    squares: Tensor  # (versions of the column, filters)
    freedom: int


def waves_at(places: Tensor, season: float | None, harmonics: int | None) -> tuple[Tensor, Tensor]:
    """Return how each state of the season shows at these steps, and the order of the wave that it belongs to."""
    parts = starts.waves(season, harmonics)
    orders = torch.tensor([j for j, part in enumerate(parts, 1) for _ in part.states], dtype=torch.float64)
    angles = 2 * torch.pi * places[:, None] * orders / (season or 1)
    return angles.cos().where(torch.arange(len(orders)) % 2 == 0, angles.sin()), orders


def one_step_errors(settings: Settings, steps: Steps, season: float | None, harmonics: int | None) -> Errors:
    """Filter versions of one column, such as its values and their logarithms, which share their gaps.

    The level's start and the regressors' coefficients have flat priors, and are integrated out.
    """
    places, versions = steps.places(), steps.x.shape[1]
    shown, orders = waves_at(places, season, harmonics)
    loadings = torch.column_stack([shown.new_tensor([1, 0, 1]).expand(len(shown), 3), shown])
    data, is_seen = torch.column_stack([steps.x, steps.design])[..., None], ~steps.x[:, 0].isnan()
    Q, decay, size = settings.steps(len(orders)), torch.stack(settings[:2]), loadings.shape[1]
    mean, covariance = Q.new_empty(size, data.shape[1], Q.shape[1]), Q.new_empty(size, *Q.shape)
    variances, errors = [], []
    for place, seen, loading, values in zip(places.tolist(), is_seen.tolist(), loadings, data, strict=True):
        if place == 0:
            is_located = False
            mean.zero_()
            covariance.zero_().diagonal().T.copy_(settings.first(orders))
        if seen:
            cross = (loading @ covariance.view(size, -1)).view_as(Q)
            variance = (loading @ cross).clamp_(min=0).add_(settings.noise)
            error = values - (loading @ mean.view(size, -1)).view_as(mean[0])
            if is_located:
                gain = (cross / variance)[:, None]
                mean.addcmul_(gain, error)
                covariance.addcmul_(gain, cross, value=-1)
                variances.append(variance)
                errors.append(error)
            else:  # the first value goes wholly to the level
                mean[0].add_(error)
                covariance[0].sub_(cross)
                covariance[:, 0].sub_(cross)
                covariance[0, 0].add_(variance)
                is_located = True
        for moved in mean, covariance, covariance.transpose(0, 1):
            moved[0].add_(moved[1])
            moved[1:3].mul_(decay[:, None])
        covariance.diagonal().add_(Q.T)
    if not errors:
        return Errors(0 * settings.noise, Q.new_zeros(versions, Q.shape[1]), 0)
    spread = torch.stack(variances).sqrt()
    whitened = torch.stack(errors) / spread[:, None]
    return _without_regressors(whitened[:, :versions], whitened[:, versions:], -spread.log().sum(0))


def _without_regressors(errors: Tensor, regressors: Tensor, log_constant: Tensor) -> Errors:
    """Take generalized least squares on whitened errors (steps, columns, filters)."""
    squares, count = errors.square().sum(0), regressors.shape[1]
    if not count:
        return Errors(log_constant, squares, len(errors))
    by_filter = regressors.permute(2, 1, 0).contiguous()
    gram = by_filter @ by_filter.mT
    gram.diagonal(dim1=1, dim2=2).mul_(1 + 1e-10).add_(1e-12)  # a regressor may be constant in these steps
    cholesky = torch.linalg.cholesky_ex(gram).L
    explained = torch.linalg.solve_triangular(cholesky, by_filter @ errors.permute(2, 0, 1).contiguous(), upper=False)
    log_constant = log_constant - cholesky.diagonal(dim1=1, dim2=2).log().sum(1)
    return Errors(log_constant, squares - explained.square().sum(1).T, max(0, len(errors) - count))
