"""The predictive of clusters of factors: x = mu + W z + noise, where each column's noise is a Student-t.

The posterior of mu and W only widens that noise. A t is a Gaussian whose precision has a Gamma weight, so z is
integrated out under q(z) q(weights). That bounds the density from below, the more tightly the more rows a cluster has.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from lvm_lightning.core.numerics import linalg
from lvm_lightning.mixture.factors import Factors
from lvm_lightning.mixture.predictive import Predicted, log_t

_REWEIGHTINGS = 4
_CELLS = 2**21


class FactorPredictive:
    def __init__(self, factors: Factors) -> None:
        self.mean, self.weight, self.dof = factors.mean[:, None], factors.weight, factors.dof[..., None]
        widening = 1 + factors.spread.diagonal(dim1=1, dim2=2).sum(1)[:, None]
        self.scale = (widening / factors.precision)[:, None]  # squared

    def _given(self, x: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return cluster k's log density of the rows, and q(z) as its mean and covariance, and W z's variance."""
        weight, dof, scale = self.weight[k], self.dof[k], self.scale[k]
        seen, deviation, identity = (
            (~x.isnan()).to(x),
            (x - self.mean[k]).nan_to_num(),
            torch.eye(weight.shape[1]).to(x),
        )
        pairs = linalg.outer(weight, weight).flatten(1)
        # At first a cell counts by how usual it is alone, or one wild cell would drag z along.
        distance = (deviation.square() / (scale + weight.square().sum(1)) - 9).clamp(min=0) * dof
        for _ in range(_REWEIGHTINGS):
            precision = seen * (dof + 1) / (scale * (dof + distance))
            cov, log_det = linalg.inverse_and_log_det((precision @ pairs).view(len(x), *identity.shape) + identity)
            z = (cov @ ((precision * deviation) @ weight)[..., None])[..., 0]
            variance = cov.flatten(1) @ pairs.T
            distance = ((deviation - z @ weight.T).square() + variance) / scale
        divergence = (z.square().sum(1) + cov.diagonal(dim1=1, dim2=2).sum(1) - len(identity) + log_det) / 2
        return (seen * log_t(distance, scale.log(), dof, 1)).sum(1) - divergence, z, cov, variance

    def _chunks(self, x: Tensor) -> tuple[Tensor, ...]:
        clusters, width, size = self.weight.shape
        return torch.arange(len(x), device=x.device).split(max(16, _CELLS // max(clusters * width, size**2)))

    def predicted(self, x: Tensor) -> Iterator[Predicted]:
        for rows in self._chunks(x):
            each = (self._given(x[rows], k) for k in range(len(self.mean)))
            log_density, z, variance = map(torch.stack, zip(*((a, b, d) for a, b, _, d in each), strict=True))
            noise = self.scale * self.dof / (self.dof - 2)
            yield Predicted(rows, log_density, self.mean + z @ self.weight.mT, variance + noise)

    def sample_given(self, x: Tensor, clusters: Tensor) -> Tensor:
        drawn = torch.empty_like(x)
        for k in clusters.unique().tolist():
            for at in self._chunks(own := (clusters == k).nonzero()[:, 0]):
                _, z, cov, _ = self._given(x[own[at]], k)
                z = z + (torch.linalg.cholesky_ex(cov).L @ torch.randn_like(z)[..., None])[..., 0]
                noise = torch.distributions.StudentT(self.dof[k].expand(len(z), x.shape[1])).sample()
                drawn[own[at]] = self.mean[k] + z @ self.weight[k].T + self.scale[k].sqrt() * noise
        return drawn

    def sample(self, clusters: Tensor) -> Tensor:
        return self.sample_given(self.mean.new_full((len(clusters), self.mean.shape[2]), torch.nan), clusters)
