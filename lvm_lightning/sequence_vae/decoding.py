"""From Gaussian beliefs about z to the distribution of a step's cells, by Monte Carlo."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lvm_lightning.core.numerics import linalg
from lvm_lightning.core.numerics.densities import log_mean_exp, standard_normal_log_prob
from lvm_lightning.core.training.global_state import seeded
from lvm_lightning.kalman.inference import GaussianStates
from lvm_lightning.vae.observation import ObservationModel

_VALUES_AT_ONCE = 2**21
_FOR_MOMENTS, _FOR_QUANTILES = 128, 512
_WIDER = 2.5  # the spread of a quarter of a score's draws, in case the message is too narrow


def _even_noise(count: int, like: Tensor) -> Tensor:
    """Return N(0, I) points (count, 1, latent) that fill the space evenly, and are the same for every step."""
    uniform = torch.quasirandom.SobolEngine(like.shape[1], scramble=True, seed=0).draw(count, dtype=torch.float64)
    return torch.special.ndtri(uniform.clamp(1e-9, 1 - 1e-9)).to(like)[:, None]


def cholesky_of(z: GaussianStates) -> Tensor:
    return torch.linalg.cholesky_ex(z.covariance + 1e-10 * torch.eye(z.mean.shape[1]).to(z.mean)).L


def points(z: GaussianStates, noise: Tensor) -> Tensor:
    """Turn N(0, I) noise (draws, steps, latent) into draws of z."""
    return z.mean + torch.einsum("tij,stj->sti", cholesky_of(z), noise.to(z.mean).expand(-1, *z.mean.shape))


def _log_density(z: GaussianStates, at: Tensor) -> Tensor:
    whitened = torch.linalg.solve_triangular(cholesky := cholesky_of(z), (at - z.mean).permute(1, 2, 0), upper=False)
    return standard_normal_log_prob(whitened).sum(1).T - linalg.log_det_from_cholesky(cholesky) / 2


@dataclass
class Decoding:
    likelihood: ObservationModel
    decode: Callable[[Tensor], Tensor]  # from z (..., latent) to the likelihood's outputs

    def chunks(self, steps: int, draws: int) -> Iterator[slice]:
        size = max(1, _VALUES_AT_ONCE // (draws * max(256, self.likelihood.n_outputs)))
        return (slice(start, start + size) for start in range(0, steps, size))

    def log_predictive(self, observed: Tensor, prior: GaussianStates, proposal: GaussianStates, draws: int) -> Tensor:
        """Estimate the log of the mean of p(x | z) under the prior, by importance sampling."""
        noise, narrow, estimates = _even_noise(draws, prior.mean), math.ceil(0.75 * draws), []
        noise[narrow:] *= _WIDER
        for at in self.chunks(len(observed), draws):
            z = points(own := _some(proposal, at), noise)
            log_q = _log_density(own, z) + math.log(narrow / draws)
            if narrow < draws:
                wide = GaussianStates(own.mean, _WIDER**2 * own.covariance)
                log_q = log_q.logaddexp(_log_density(wide, z) + math.log(1 - narrow / draws))
            log_joint = self.likelihood.log_prob(observed[at], self.decode(z)) + _log_density(_some(prior, at), z)
            estimates.append(log_mean_exp(log_joint - log_q))
        return torch.cat(estimates)

    def moments(self, observed: Tensor, z: GaussianStates) -> tuple[Tensor, Tensor]:
        """Return each cell's best value, and its standard deviation or its category's probability."""
        noise, parts = _even_noise(_FOR_MOMENTS, z.mean), []
        for at in self.chunks(len(observed), _FOR_MOMENTS):
            output = self.decode(points(_some(z, at), noise))
            parts.append(
                self.likelihood.mixture(observed[at], output, z.mean.new_full(output.shape[:2], 1 / len(noise)))
            )
        mean, spread = map(torch.cat, zip(*parts, strict=True))
        return mean, spread

    def quantile(self, z: GaussianStates, level: float) -> Tensor:
        noise, parts = _even_noise(_FOR_QUANTILES, z.mean), []
        rank = min(len(noise), max(1, round(level * (len(noise) + 1))))
        with seeded(0, z.mean.device):
            for at in self.chunks(len(z.mean), _FOR_QUANTILES):
                parts.append(self.likelihood.sample(self.decode(points(_some(z, at), noise))).kthvalue(rank, 0).values)
        return torch.cat(parts).double()


def _some(z: GaussianStates, at: slice) -> GaussianStates:
    return GaussianStates(z.mean[at], z.covariance[at])


@dataclass
class Ahead:
    """The cells of a forecast, as (series, steps, ...)."""

    decoding: Decoding
    z: GaussianStates
    shape: tuple[int, ...]

    @cached_property
    @torch.no_grad()
    def _moments(self) -> tuple[Tensor, Tensor]:
        unseen = self.z.mean.new_full((1, self.decoding.likelihood.schema.width), math.nan, dtype=torch.float32)
        return self.decoding.moments(unseen.expand(len(self.z.mean), -1), self.z)

    def mean(self) -> Tensor:
        return self._moments[0].view(self.shape)

    def std(self) -> Tensor:
        return self._moments[1].view(self.shape)

    @torch.no_grad()
    def quantile(self, z: float) -> Tensor:
        """Return the quantile at the probability that the standard normal has below z. Unordered levels have none."""
        limits = self.decoding.quantile(self.z, 0.5 * math.erfc(-z / 2**0.5))
        for j, column in enumerate(self.decoding.likelihood.schema.columns):
            if column.kind == "categorical":
                limits[:, j] = self._moments[0][:, j]
        return limits.view(self.shape)
