"""Gaussian components under a Normal-Wishart prior.

The d columns form independent blocks: one of d for a full covariance, d of one for a diagonal. With u = (1, x) in a
block, a cluster's `moments` are the sums of u u': (clusters, blocks, size + 1, size + 1).
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from lvm_lightning.core.numerics import linalg

# A learned prior stays within these. Without a floor, one repeated value has unbounded likelihood.
VARIANCE_RANGE = (1e-3, 1.0)
KAPPA_RANGE = (1e-4, 0.1)


@dataclass(frozen=True)
class ComponentPrior:
    """Sigma^-1 ~ Wishart with size + 2 degrees of freedom and the mean I / variance; mu ~ N(0, Sigma / kappa)."""

    variance: float
    kappa: float


@dataclass
class Components:
    """The posterior: Sigma ~ inverse Wishart(scatter, nu), mu ~ N(mean, Sigma / kappa)."""

    mean: Tensor
    scatter: Tensor
    kappa: Tensor
    nu: Tensor

    @classmethod
    def given(cls, moments: Tensor, prior: ComponentPrior) -> Self:
        """Update q(mu, Sigma) from the clusters' moments, which is the conjugate Normal-Wishart update."""
        seen, total, size = moments[..., 0, 0], moments[..., 1:, 0], moments.shape[-1] - 1
        kappa = prior.kappa + seen
        mean = total / kappa[..., None]
        scatter = moments[..., 1:, 1:] - linalg.outer(total, mean)
        scatter.diagonal(dim1=-2, dim2=-1).add_((size + 2) * prior.variance)
        return cls(mean, scatter, kappa, size + 2 + seen)

    @property
    def size(self) -> int:
        return self.mean.shape[-1]

    def _halves(self, nu: Tensor) -> Tensor:
        return (nu[..., None] - torch.arange(self.size, device=nu.device)) / 2

    def inverse_scatter(self) -> tuple[Tensor, Tensor]:
        """Return the scatter's inverse and the scatter's log determinant."""
        if self.size == 1:
            return 1 / self.scatter, self.scatter[..., 0, 0].log()
        return linalg.inverse_and_log_det(self.scatter)

    def expected_log_density(self) -> tuple[Tensor, Tensor]:
        """Return each block's offset and precision in E log N(x) = offset - (x - mean)' precision (x - mean) / 2."""
        inverse, log_det = self.inverse_scatter()
        log_det_precision = self._halves(self.nu).digamma().sum(-1) + self.size * math.log(2) - log_det
        offset = 0.5 * (log_det_precision - self.size * (1 / self.kappa + math.log(2 * math.pi)))
        return offset, self.nu[..., None, None] * inverse

    def log_evidence(self, prior: ComponentPrior) -> Tensor:
        """Return log p(each cluster's rows), with mu and Sigma integrated out: (clusters,)."""
        size, nu = self.size, self.nu.new_tensor(self.size + 2)
        cholesky = self.scatter.sqrt() if size == 1 else torch.linalg.cholesky_ex(self.scatter).L
        gammas = (self._halves(self.nu).lgamma() - self._halves(nu).lgamma()).sum(-1)
        spreads = nu * size * math.log((size + 2) * prior.variance) - self.nu * linalg.log_det_from_cholesky(cholesky)
        rest = size * ((prior.kappa / self.kappa).log() - (self.nu - nu) * math.log(math.pi))
        return (gammas + 0.5 * (spreads + rest)).sum(-1)

    def best_prior(self) -> ComponentPrior:
        """Return the prior under which this posterior has the highest ELBO."""
        precision = self.expected_log_density()[1]
        distance = (linalg.outer(self.mean, self.mean) * precision).sum((-2, -1)) / self.size + 1 / self.kappa
        variance, kappa = 1 / precision.diagonal(dim1=-2, dim2=-1).mean(), 1 / distance.mean()
        return ComponentPrior(float(variance.clamp(*VARIANCE_RANGE)), float(kappa.clamp(*KAPPA_RANGE)))

    def covariance(self) -> Tensor:
        """Return the posterior mean of Sigma."""
        return self.scatter / (self.nu - self.size - 1)[..., None, None]
