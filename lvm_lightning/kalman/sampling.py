"""Draws of whole paths: from the model alone, and given the data."""

import torch
from torch import Tensor

from lvm_lightning.kalman import covariances
from lvm_lightning.kalman.blocks import by_blocks
from lvm_lightning.kalman.inference import GaussianStates, end_to_end
from lvm_lightning.kalman.scan import Parts, scan
from lvm_lightning.kalman.steps import Steps
from lvm_lightning.kalman.system import System


def _noise(covariance: Tensor, n: int) -> Tensor:
    """Return n draws as columns, (n, size, 1). The covariance may be singular, and may differ between them."""
    scale = covariances.variances(covariance).clamp(min=1e-300).sqrt()[..., None]
    if covariances.is_column(covariance):
        return scale * scale.new_empty(n, scale.shape[-2], 1).normal_()
    jitter = 1e-12 * torch.eye(scale.shape[-2]).to(scale)  # of the correlations, so that no channel's unit matters
    cholesky = scale * torch.linalg.cholesky_ex(covariance / scale / scale.mT + jitter).L
    return cholesky @ scale.new_empty(n, scale.shape[-2], 1).normal_()


def simulate(system: System, lengths: list[int]) -> tuple[Tensor, Tensor]:
    """Draw the states and the observations of series that lie end to end. A matrix that varies has their steps."""

    def apply(state: Parts, step: Parts) -> Parts:
        return (step[1].baddbmm(step[0], state[0]),)

    steps, last = sum(lengths), torch.tensor(lengths, device=system.A.device).cumsum(0) - 1
    first = system.initial_mean[..., None] + _noise(system.initial_covariance, len(lengths))
    # Each step's noise stands in for Q, and none follows the end of a series.
    drawn = system._replace(Q=_noise(system.Q, steps))
    A, b, noise = end_to_end(drawn, GaussianStates(first, torch.zeros_like(first)), last, steps)
    states = scan((A[:-1], (b + noise)[:-1]), (first[0],), lambda a, b: (b[0] @ a[0], *apply(a[1:], b)), apply)[0]
    return states[..., 0], (system.C @ states + _noise(system.R, steps))[..., 0] + system.offset


def sample(system: System, steps: int) -> Tensor:
    """Draw the observations of one series."""
    return simulate(system.at(torch.arange(steps, device=system.A.device)), [steps])[1]


def draw_states(system: System, steps: Steps) -> Tensor:
    """Add to the smoothed states the errors that smoothing makes on simulated series (Durbin and Koopman, 2002)."""
    states, x = simulate(system.at(steps.entry), steps.lengths)
    centred = system._replace(offset=0 * system.offset, initial_mean=0 * system.initial_mean)
    (moved,) = by_blocks(lambda own, _: own.smoothed[:1], steps._replace(x=steps.x - x), centred, None, smooths=True)
    return states + moved
