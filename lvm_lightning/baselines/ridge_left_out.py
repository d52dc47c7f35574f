"""Cross-validation of ridge.py's model, in which a unit is left out of the weights and of both variances.

At a ratio r = tau^2 / sigma^2, the targets have the precision P / sigma^2, once the weights and the intercept are
integrated out. Without a unit B, their sum of squares y' P y falls by a' P_BB^-1 a, where a = (P y)_B, and the log
determinant of P by that of P_BB. So one decomposition gives every unit's own posterior of r and sigma.
"""

import math

import numpy as np
import torch
from torch import Tensor

from lvm_lightning.baselines.ridge import FLOOR, NEGLIGIBLE, around
from lvm_lightning.supervised.left_out import members

_RATIOS, _NOISES = 64, 32  # points of the grid
_HIGHEST_NOISE = 1e4


def has_few_rows(rows: int, features: int) -> bool:
    """Say whether one row moves the variances by enough to pay for `given_others`."""
    return rows <= min(100 + 2 * features, 1000)


def given_others(
    x: Tensor,
    y: Tensor,
    weights: Tensor,
    units: np.ndarray,
    weight_variance: float | None,
    noise_variance: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each row's residual, noise variance and function's variance, given the other units.

    A row's noise has the variance sigma^2 / its weight. At most one of the two variances is given.
    """
    root = weights.sqrt()
    contrasts = torch.linalg.qr(root[:, None], mode="complete").Q[:, 1:]  # what a flat prior on the intercept leaves
    features = contrasts.T @ (root[:, None] * x)
    spectrum, axes = torch.linalg.eigh(features @ features.T)
    spectrum, axes = spectrum.where(spectrum > 1e-14 * spectrum[-1], 0), contrasts @ axes
    along, natural = axes.T @ (root * y), len(y) / float(spectrum.sum() or len(y))
    box = math.log(FLOOR * min(1, natural)), -2 * math.log(FLOOR) - math.log(noise_variance or 1)
    if weight_variance:
        box = math.log(weight_variance / _HIGHEST_NOISE), math.log(weight_variance / FLOOR)
    for _ in range(20):
        ratio = (logs := torch.linspace(*box, _RATIOS, dtype=torch.float64).to(y)).exp()[:, None]
        residual, spread, squares, log_det, count = _without_each(axes, 1 / (1 + ratio * spectrum), along, units)
        if not weight_variance:  # its prior counts as one more observation of sigma^2
            squares, log_det, count = squares + natural / ratio, log_det - ratio.log(), count + 1
        held = None if noise_variance is None else torch.full_like(ratio, noise_variance)
        density, noise = _over_noise(squares, count, weight_variance / ratio if weight_variance else held)
        density = density + log_det / 2
        narrower = around(logs, (density > density.amax(0) - NEGLIGIBLE / 2).any(1))
        if narrower[1] - narrower[0] >= 0.7 * (box[1] - box[0]):
            break
        box = narrower
    chance = density.softmax(0)
    mean = (chance * residual).sum(0)
    variance = (chance * (noise * (spread - 1).clamp(min=0) + (residual - mean).square())).sum(0)
    return mean / root, (chance * noise).sum(0) / weights, variance / weights


def _without_each(axes: Tensor, values: Tensor, along: Tensor, units: np.ndarray) -> tuple[Tensor, ...]:
    """For P = axes diag(values) axes' at each ratio, leave out each row's unit. All results are (ratios, rows).

    They are the row's residual and its variance over sigma^2, and the others' sum of squares, log determinant of the
    precision and number of contrasts.
    """
    alpha = values * along @ axes.T
    residual, spread, squares, log_det, count = alpha.new_empty(5, *alpha.shape)
    for rows in members(units, axes.device):
        if rows.shape[1] == 1:
            own, vectors = (values @ axes[rows[:, 0]].square().T)[..., None], alpha.new_ones(1, 1)
        else:
            blocks = torch.stack([axes[rows] * each @ axes[rows].mT for each in values])
            own, vectors = torch.linalg.eigh(blocks)
            own = own.maximum(1e-15 * own[..., -1:])
        turned = (vectors * alpha[:, rows, None]).sum(2)
        residual[:, rows] = (vectors * (turned / own)[:, :, None]).sum(3)
        spread[:, rows] = (vectors.square() / own[:, :, None]).sum(3)
        squares[:, rows] = (turned.square() / own).sum(2, keepdim=True)
        log_det[:, rows], count[:, rows] = own.log().sum(2, keepdim=True), len(along) - rows.shape[1]
    total = (values @ along.square())[:, None]
    return residual, spread, (total - squares).maximum(1e-15 * total), values.log().sum(1)[:, None] - log_det, count


def _over_noise(squares: Tensor, count: Tensor, held: Tensor | None) -> tuple[Tensor, Tensor]:
    """Integrate over log sigma^2 under its half-Cauchy prior. Return the log integral and the mean of sigma^2."""

    def log_density(noise: Tensor) -> Tensor:
        return -0.5 * (squares / noise + (count - 1) * noise.log()) - noise.log1p()

    if held is not None:
        return log_density(held), held.expand_as(squares)
    # The points crowd around the mode, and reach far into the heavy upper tail that few rows leave.
    linear = squares - count + 1
    mode = (linear + (linear.square() + 4 * (count + 1) * squares).sqrt()) / (2 * count + 2)
    steps = torch.linspace(-2.2, 3.2, _NOISES, dtype=torch.float64).to(squares)[:, None, None]
    noise = mode.clamp(min=FLOOR) * (1.5 * (2 / count).sqrt() * steps.sinh()).exp()
    density = (log_density(noise) + steps.cosh().log()).where((noise < _HIGHEST_NOISE) | (steps < 0), -math.inf)
    return density.logsumexp(0), (density.softmax(0) * noise).sum(0).clamp(min=FLOOR)
