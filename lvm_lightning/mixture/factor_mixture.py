"""A mixture of factor analysers (Ghahramani and Beal, 2000): its E-step, and its proposals of moves.

Each cluster's sums are in the coordinates of its own z. So two clusters' sums cannot be added, and a merge starts anew
from their rows.
"""

import math
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import torch
import torch.nn.functional as F
from torch import Tensor

from lvm_lightning.core.numerics import linalg
from lvm_lightning.core.numerics.densities import LOG_2PI
from lvm_lightning.mixture.components import ComponentPrior
from lvm_lightning.mixture.factor_predictive import FactorPredictive
from lvm_lightning.mixture.factors import Factors, FactorSums, first_sums
from lvm_lightning.mixture.inference import Assign, Mixture, Shapes, Sums

_CELLS = 2**21


@dataclass(frozen=True)
class FactorMixture(Mixture):
    most_factors: int = 1

    pools_sums = False

    def factors(self, moments: Tensor) -> Factors:
        return Factors.given(FactorSums.unpacked(moments), self.prior)

    def _log_evidence_of_reals(self, moments: Tensor) -> Tensor:
        return self.factors(moments).log_evidence()

    def _moments_of(self, rows: Tensor) -> Tensor:
        return first_sums(rows, self.most_factors, self.prior).packed(self.most_factors)[0]

    def _reals_step(self, moments: Tensor) -> "_EStep":
        return _EStep(self.factors(moments), self.most_factors)

    def _predictive_of(self, moments: Tensor) -> FactorPredictive:
        return FactorPredictive(self.factors(moments))

    def means(self, moments: Tensor) -> Tensor:
        return self.factors(moments).mean

    def totals(self, moments: Tensor) -> Tensor:
        return FactorSums.unpacked(moments).cross[..., 0].sum(1)

    def shapes(self, moments: Tensor) -> Shapes:
        factors = self.factors(moments)
        return Shapes(factors.mean, factors.scatter / (factors.dof - 2), factors.weight)

    def best_prior(self, moments: Tensor) -> ComponentPrior:
        return self.factors(moments).best_prior()

    def improved(self, sums: Sums) -> Sums:
        return Sums(
            sums.count, self.factors(sums.moments).improved().packed(self.most_factors), sums.entropy, sums.tallies
        )

    def pruned(self, sums: Sums, cluster: int) -> Sums | None:
        own = FactorSums.unpacked(sums.moments)
        if not (rank := int(own.relevance[cluster].count_nonzero())):
            return None
        own.relevance[cluster, rank - 1] = 0
        return replace(sums, moments=own.packed(self.most_factors))

    def divergences(self, sums: Sums) -> Tensor:
        """Return how unlike each two clusters are: the mean of the KL divergences between their Gaussians."""
        mean, noise, weight = self.shapes(sums.moments)
        distances = []
        for own_mean, own_noise, own_weight in zip(mean, noise, weight, strict=True):
            scaled, columns = own_weight / own_noise[:, None], torch.cat([(mean - own_mean)[..., None], weight], 2)
            cholesky = torch.linalg.cholesky_ex(own_weight.T @ scaled + torch.eye(weight.shape[2]).to(weight)).L
            gain = torch.linalg.solve_triangular(cholesky, scaled.T, upper=False)
            removed = (gain @ columns).square().sum((1, 2)) + noise @ gain.square().sum(0)
            distances.append((columns.square().sum(2) + noise) @ (1 / own_noise) - removed - len(own_noise))
        return (torch.stack(distances) + torch.stack(distances).T) / 4


class _EStep:
    """q(z | cluster) is Gaussian. A gap is a latent variable too, so that all columns have the same sums of u u'."""

    def __init__(self, factors: Factors, most: int) -> None:
        self.factors, self.most, self.precision = factors, most, factors.precision
        self.scaled = self.precision[..., None] * factors.weight
        self.uncertain = factors.width * factors.spread  # what the coefficients' errors add to the squared residuals
        self.identity = torch.eye(factors.weight.shape[2]).to(self.scaled)
        log_precision = (factors.dof / 2).digamma() - (factors.scatter / 2).log()
        self.offset = ((log_precision - LOG_2PI).sum(1) - self.uncertain[:, 0, 0]) / 2

    def __call__(self, x: Tensor, log_weight: Tensor, must_fill: bool, assign: Assign) -> Sums:
        clusters, width, size = self.scaled.shape
        step = max(64, _CELLS // (clusters * max(size**2, width) if must_fill else max(width, clusters * size)))
        chunks = (slice(start, start + step) for start in range(0, len(x), step))
        return reduce(add, (self._sums(x[rows], rows, log_weight, must_fill, assign) for rows in chunks))

    def _sums(self, x: Tensor, rows: slice, log_weight: Tensor, must_fill: bool, assign: Assign) -> Sums:
        """Each tensor has an axis of clusters, and then one of rows, on which complete rows share their covariance."""
        factors, tau, gaps, x = self.factors, self.precision, x.isnan().to(x) if must_fill else None, x.nan_to_num()
        mean, weight, size = factors.mean, factors.weight, len(self.identity)
        precision = (self.identity + self.uncertain[:, 1:, 1:] + weight.mT @ self.scaled)[:, None]
        pull = (x @ self.scaled.transpose(0, 1).flatten(1)).unflatten(1, (len(mean), size)).transpose(0, 1)
        pull = pull - (mean[:, None] @ self.scaled + self.uncertain[:, :1, 1:])
        distance = tau @ x.square().T - 2 * (tau * mean) @ x.T + (tau * mean.square()).sum(1, keepdim=True)
        logits = (log_weight + self.offset)[:, None] - distance / 2
        if gaps is not None:
            precision = precision - (gaps @ linalg.outer(self.scaled, weight).flatten(2)).unflatten(2, (size, size))
            pull = pull + gaps @ (mean[..., None] * self.scaled)
            logits = logits + (tau * mean.square() + LOG_2PI - tau.log()) @ gaps.T / 2
        cov, log_det = linalg.inverse_and_log_det(precision)
        z = pull @ cov[:, 0] if gaps is None else (cov @ pull[..., None])[..., 0]
        share, entropy = assign(logits + ((z * pull).sum(2) - log_det) / 2, rows)

        u, count = F.pad(z, (1, 0), value=1), share.sum(1)
        weighted, squares = share[..., None] * u, share @ x.square()
        gram = weighted.mT @ u
        cross = (x.T @ weighted.transpose(0, 1).flatten(1)).unflatten(1, (len(mean), size + 1)).transpose(0, 1)
        gram[:, 1:, 1:] += (
            count[:, None, None] * cov[:, 0] if gaps is None else torch.einsum("kn,knij->kij", share, cov)
        )
        of_latents = ((share * (size - log_det)).sum(1) - gram.diagonal(dim1=1, dim2=2)[:, 1:].sum(1)) / 2
        if gaps is not None:
            second = linalg.outer(weighted, u) + F.pad(share[..., None, None] * cov, (1, 0, 1, 0))
            by_column = (gaps.T @ second.flatten(2)).unflatten(2, (size + 1, size + 1))
            filled, lacking = (by_column @ factors.coefficients[..., None])[..., 0], share @ gaps
            cross, squares = cross + filled, squares + (filled * factors.coefficients).sum(2) + lacking / tau
            of_latents = of_latents + (lacking * (2 * math.pi * math.e / tau).log()).sum(1) / 2
        return Sums(
            count, FactorSums(gram, cross, squares, factors.sums.relevance, of_latents).packed(self.most), entropy
        )
