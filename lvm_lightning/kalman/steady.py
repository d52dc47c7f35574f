"""Smoothing a long series without gaps. Away from its ends, the covariances are the same at every step."""

import torch
from torch import Tensor

from lvm_lightning.core.numerics.linalg import outer
from lvm_lightning.core.numerics.tracing import is_concrete
from lvm_lightning.kalman.inference import GaussianStates, KalmanSmoother, Surroundings
from lvm_lightning.kalman.scan import symmetric
from lvm_lightning.kalman.steps import Steps
from lvm_lightning.kalman.system import System

_END = 512  # steps at either end, in half of which the covariances must settle


def smoothed(steps: Steps, system: System) -> GaussianStates | None:
    """Return the smoothed states, or None if this series or system has no steady state.

    With P the steady predicted covariance and G = (I + P J)^-1, the predicted mean a and the backward score r follow

        a_t+1 = A G a_t + A P G' h_t        r_t = G' (h_t - J a_t) + (A G)' r_t+1
    """
    x, is_plain = steps.x, not (system.diffuse or system.varying() or steps.design.shape[1] or len(steps.lengths) > 1)
    if not (is_plain and len(x) > 4 * _END and is_concrete(x)) or x.sum().isnan():
        return None
    predicted = KalmanSmoother(system, x[:_END], [_END]).forward
    if not _agree(P := predicted[1][-1], predicted[1][_END // 2]):
        return None
    weighted = system.C / system.R if system.has_diagonal_noise else torch.linalg.solve(system.R, system.C)
    h, J = (x[_END:-_END] - system.offset) @ weighted, system.C.T @ weighted
    G = torch.linalg.inv(torch.eye(len(P)).to(P) + P @ J)
    a = _recursion(system.A @ G, predicted[0][-1, :, 0], h @ (G @ P @ system.A.T))

    tail = KalmanSmoother(system, x[-_END:], [_END], around=Surroundings(entering=(a[-1, :, None], P)))
    if not _agree(N := tail.backward[1][0], tail.backward[1][_END // 2]):
        return None
    r = _recursion((system.A @ G).T, tail.backward[0][0, :, 0], ((h - a[:-1] @ J) @ G).flip(0)).flip(0)
    head = KalmanSmoother(
        system, x[:_END], [_END], around=Surroundings(predicted=predicted, leaving=(r[0, :, None], N))
    )
    middle = (a + r @ P)[:-1], symmetric(P - P @ N @ P).expand(len(h), -1, -1)
    return GaussianStates(*map(torch.cat, zip(head.smoothed, middle, tail.smoothed, strict=True)))


def _agree(a: Tensor, b: Tensor) -> bool:
    return bool(((a - b).abs() <= 1e-12 * outer(scale := a.diagonal().sqrt(), scale)).all())


def _recursion(matrix: Tensor, first: Tensor, shifts: Tensor) -> Tensor:
    """Return all states of s -> matrix s + shift, by doubling. It ends once the matrix's power has vanished."""
    states, span = torch.cat([first[None], shifts]), 1
    while span < len(states) and matrix.abs().max() > 1e-100:
        states = torch.cat([states[:span], torch.addmm(states[span:], states[:-span], matrix.T)])
        matrix, span = matrix @ matrix, 2 * span
    return states
