"""Draws from the posterior of the parameters that a fit by maximum likelihood has learned."""

import torch

from lvm_lightning.core.numerics.ascent import value_and_gradient
from lvm_lightning.kalman import choice
from lvm_lightning.kalman.candidates import SearchSpace
from lvm_lightning.kalman.learning import Learnable
from lvm_lightning.kalman.likelihood import SeriesLikelihood
from lvm_lightning.kalman.starts import NOISE_FLOOR, Structure, places_in_whole, spectral_radius
from lvm_lightning.kalman.steps import Steps
from lvm_lightning.kalman.system import System

_MOST_COORDINATES = 120  # whose curvature is measured, at one pass of the smoother each
_PRIOR_PRECISION = 0.02  # in coordinates in which known states would give a precision of 1


def draw_count(steps: int, cells: int) -> int:
    """Return how many draws stand for the posterior: fewer as it narrows, and none where it no longer matters.

    `cells` is the size of the largest matrix that each must store.
    """
    count = 32 if steps <= 120 else 16 if steps <= choice.JUDGED_STEPS else 0
    return count if count * cells <= 2**24 else 0


def of_variances(system: System, steps: Steps, structure: Structure, harmonics: int | None, count: int) -> list[System]:
    """Draw the variances of a level or a trend, whose likelihood is often flat near 0 and so far from Gaussian."""
    search, seasons = (
        SearchSpace((structure.trend,), harmonics, may_deviate=False, is_taken_as_true=True),
        choice.Seasons(structure.season, is_open=False),
    )
    at, as_given = places_in_whole(structure, harmonics), steps.x.new_ones(2, 1)
    columns = [choice.ColumnChoice(steps.column(j), as_given, seasons, search) for j in range(steps.x.shape[1])]
    systems = []
    for drawn in zip(*(column.posterior.draws(count) for column in columns), strict=True):
        Q = torch.cat([settings.steps(system.states)[at, 0] for _, settings in drawn])
        R = torch.cat([settings.noise for _, settings in drawn]).to(system.R)
        floor = NOISE_FLOOR * system.initial_covariance.diagonal()[:: len(at)]
        systems.append(system._replace(Q=Q.to(R).diag(), R=R.maximum(floor)[:, None]))
    return systems


def by_laplace(
    system: System, start: System, likelihood: SeriesLikelihood, learnable: list[Learnable], count: int
) -> list[System]:
    """Draw from the Gaussian that matches the likelihood's curvature at its maximum, with a weak prior.

    Its coordinates are standard deviations, measured in those of the fit's `start`, so that one at 0 can leave it.
    """
    around = likelihood.around(system, learnable, start)
    axes = torch.eye(around.size).to(system.A) if around.size <= _MOST_COORDINATES else None
    z = torch.randn(count // 2, around.size, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    z = torch.cat([z, -z]).to(system.A)
    if axes is not None:
        slopes = [value_and_gradient(around.gain, 1e-3 * axis)[1] for axis in (0 * axes[0], *axes)]
        curvature = 1e3 * likelihood.rows * (slopes[0] - torch.stack(slopes[1:]))
        values, vectors = torch.linalg.eigh((curvature + curvature.T).nan_to_num() / 2)
        variances = 1 / (values.clamp(min=0) + _PRIOR_PRECISION)
        if (
            learnable[1].columns and learnable[1].in_coefficient is None
        ):  # the likelihood is flat along rotations of the states, which would only blur them
            variances *= values.clamp(min=0) * variances
        z = z @ (vectors * variances.sqrt()) @ vectors.T
    drawn = [*map(around.system, z)]
    if not learnable[0].columns or learnable[0].in_coefficient is not None:  # held entries must stay as they are
        return drawn
    largest = max(1.0, spectral_radius(system.A))
    return [own._replace(A=own.A / max(1.0, spectral_radius(own.A) / largest)) for own in drawn]
