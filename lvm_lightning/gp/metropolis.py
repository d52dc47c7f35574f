"""Draws from a density of a few dozen variables, by Metropolis chains that run side by side from its mode."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from lvm_lightning.core.numerics.ascent import value_and_gradient

_WIDEST = 3.0  # the standard deviation along a direction in which the density hardly curves at its mode
_ACCEPTED = 0.3  # the share of proposals that the steps' length is tuned to
_WIDER = 1.5  # than the density, is the proposals' reference; a narrower one is slow to reach the tails
_WINDOW, _RATE = 10, 0.3  # steps after which the reference moves towards the chains' moments, and by what share


def laplace_root(log_density: Callable[[Tensor], Tensor], mode: Tensor) -> Tensor:
    """Return the symmetric root of the Laplace approximation's covariance, from differences of the gradient."""
    gradient, rows = value_and_gradient(log_density, mode)[1], []
    for j, direction in enumerate(torch.eye(len(mode)).to(mode)):
        for step in (3e-2, 1e-3, 3e-5, 1e-6):  # a long one rises above rounding, but must stay within the peak
            value, moved = value_and_gradient(log_density, mode + step * direction)
            row = (gradient - moved) / step
            if value.isfinite() and row[j].abs() * step**2 < 0.1:
                break
        rows.append(row.nan_to_num(0, 0, 0))
    curvature = torch.stack(rows)
    # Off the diagonal, the difference along the flatter of two coordinates is the more exact.
    sharpness = curvature.diagonal().abs() + _WIDEST**-2
    share = sharpness / (sharpness + sharpness[:, None])
    values, vectors = torch.linalg.eigh(share * curvature + (share * curvature).T)
    return vectors * values.clamp(min=_WIDEST**-2).rsqrt() @ vectors.T


def sample(log_densities: Callable[[Tensor], Tensor], mode: Tensor, root: Tensor, chains: int, steps: int) -> Tensor:
    """Return the last state of each chain, as (chains, size). `log_densities` takes all their states at once.

    A proposal is the preconditioned Crank-Nicolson step that leaves a reference Student's t as it is. So only the
    density's departure from that t can reject it, however many variables there are. The t starts as the Laplace
    approximation, with the covariance root' root, and follows the chains. The draws are seeded.
    """
    generator, size = torch.Generator().manual_seed(0), len(mode)
    freedom = size + 3

    def normal(count: int) -> Tensor:
        return torch.randn(chains, count, generator=generator, dtype=torch.float64).to(mode)

    def uniform() -> Tensor:
        return torch.rand(chains, generator=generator, dtype=torch.float64).to(mode)

    def log_reference(z: Tensor) -> Tensor:
        return -0.5 * (freedom + size) * (z.square().sum(1) / freedom).log1p()

    z, center, root = mode.new_zeros(chains, size), mode, _WIDER * root  # a state is center + z root
    visited: list[Tensor] = []
    values, log_length = log_densities(mode[None]).expand(chains), 0.0
    for step in range(steps):
        if len(visited) == _WINDOW and step + _WINDOW <= steps:
            shift = _RATE * (states := torch.cat(visited)).mean(0)
            scatter = _WIDER * (states - shift).T @ (states - shift) / len(states)
            factor = torch.linalg.cholesky(torch.eye(size).to(z).lerp(scatter, _RATE), upper=True)
            z = torch.linalg.solve_triangular(factor, z - shift, upper=True, left=False)
            center, root, visited = center + shift @ root, factor @ root, []
        spread = (freedom + z.square().sum(1)) / normal(freedom + size).square().sum(1)
        length = (log_length + uniform() - 0.5).exp().clamp(max=1)[:, None]
        proposed = (1 - length.square()).sqrt() * z + length * spread.sqrt()[:, None] * normal(size)
        found = log_densities(center + proposed @ root).nan_to_num(-math.inf, -math.inf, -math.inf)
        is_taken = uniform().log() < found - values + log_reference(z) - log_reference(proposed)
        z, values = proposed.where(is_taken[:, None], z), found.where(is_taken, values)
        log_length = min(0.5, log_length + 3 * (float(is_taken.double().mean()) - _ACCEPTED) / (1 + step) ** 0.5)
        visited.append(z)
    return center + z @ root
