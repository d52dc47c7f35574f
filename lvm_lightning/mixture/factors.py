"""Components that are factor analysers: x = mu + W z + noise, with z ~ N(0, I) and a variance psi_j for each column.

With u = (1, z), each column is a regression on u under a conjugate prior: psi_j and mu_j as in a diagonal component,
and w_ji ~ N(0, psi_j v_i). The relevance v_i maximizes the ELBO, and is 0 for a factor that the cluster does not need.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from lvm_lightning.core.numerics import linalg
from lvm_lightning.mixture.components import KAPPA_RANGE, VARIANCE_RANGE, ComponentPrior

PRIOR_DOF = 3.0  # of a noise variance, as in a diagonal component
_WEAK = 0.3  # a factor is tried without, once its weights' mean is less than this share of their second moment


class FactorSums(NamedTuple):
    """Each cluster's sums over its rows. Factors in use come first, and only as many are here as any cluster has."""

    gram: Tensor  # (clusters, factors + 1, factors + 1), of u u'
    cross: Tensor  # (clusters, columns, factors + 1), of x u'
    squares: Tensor  # (clusters, columns)
    relevance: Tensor  # (clusters, factors)
    of_latents: Tensor  # (clusters,), the entropy of any gaps, less KL(q(z) || p(z))

    @property
    def rows(self) -> Tensor:
        return self.gram[:, 0, 0]

    def packed(self, most: int) -> Tensor:
        """Return them as a mixture's `moments`, with room for `most` factors. Those of two batches add up."""
        room, last = (
            most - self.relevance.shape[1],
            torch.cat([self.of_latents[:, None], self.rows[:, None] * self.relevance], 1),
        )
        by_column = torch.cat([self.squares[..., None], self.cross], 2)
        return F.pad(torch.cat([by_column, torch.cat([last[..., None], self.gram], 2)], 1), (0, room, 0, room))

    @classmethod
    def unpacked(cls, moments: Tensor) -> Self:
        width = moments.shape[1] - moments.shape[2] + 1
        size = 1 + int((moments[:, width + 1 :, 0] > 0).any(0).sum())
        by_column, rest = moments[:, :width, : size + 1], moments[:, width : width + size, : size + 1]
        relevance = rest[:, 1:, 0] / rest[:, :1, 1].clamp(min=1e-300)
        return cls(rest[..., 1:], by_column[..., 1:], by_column[..., 0], relevance, rest[:, 0, 0])

    def where(self, chosen: Tensor, others: "FactorSums") -> "FactorSums":
        return FactorSums(
            *(a.where(chosen.view(-1, *[1] * (a.ndim - 1)), b) for a, b in zip(self, others, strict=True))
        )


@dataclass
class Factors:
    """The posterior: 1 / psi_j ~ Gamma(dof / 2, scatter_j / 2), and (mu_j, w_j) ~ N(coefficients_j, psi_j spread)."""

    sums: FactorSums
    prior: ComponentPrior
    coefficients: Tensor  # (clusters, columns, factors + 1)
    spread: Tensor
    scatter: Tensor
    log_det: Tensor  # of the prior's spread over the posterior's

    @classmethod
    def given(cls, sums: FactorSums, prior: ComponentPrior) -> Self:
        scale = F.pad(sums.relevance, (1, 0), value=1 / prior.kappa).sqrt()
        scales = linalg.outer(scale, scale)
        inverse, log_det = linalg.inverse_and_log_det(scales * sums.gram + torch.eye(scale.shape[1]).to(scale))
        coefficients = sums.cross @ (spread := scales * inverse)
        left = (sums.squares - (coefficients * sums.cross).sum(2)).clamp(min=0)
        return cls(sums, prior, coefficients, spread, left + PRIOR_DOF * prior.variance, log_det)

    @property
    def width(self) -> int:
        return self.scatter.shape[1]

    @property
    def dof(self) -> Tensor:
        return PRIOR_DOF + self.sums.rows[:, None]

    @property
    def precision(self) -> Tensor:
        return self.dof / self.scatter

    @property
    def mean(self) -> Tensor:
        return self.coefficients[..., 0]

    @property
    def weight(self) -> Tensor:
        return self.coefficients[..., 1:]

    def log_evidence(self) -> Tensor:
        """Return each cluster's part of the ELBO, with mu, W and the noise integrated out."""
        half, first = self.dof[:, 0] / 2, PRIOR_DOF / 2
        of_prior = first * math.log(PRIOR_DOF * self.prior.variance) - math.lgamma(first)
        each = half.lgamma() + of_prior - (self.sums.rows * math.log(math.pi) + self.log_det) / 2
        return self.width * each - half * self.scatter.log().sum(1) + self.sums.of_latents

    def _second_moment(self) -> Tensor:
        """Return the sum over the columns of E[c c' / psi], for their coefficients c."""
        return self.coefficients.mT @ (self.precision[..., None] * self.coefficients) + self.width * self.spread

    def best_prior(self) -> ComponentPrior:
        variance, kappa = 1 / self.precision.mean(), self.width / self._second_moment()[:, 0, 0].mean()
        return ComponentPrior(float(variance.clamp(*VARIANCE_RANGE)), float(kappa.clamp(*KAPPA_RANGE)))

    def improved(self) -> FactorSums:
        """Return the sums in the best coordinates of z, with the best relevances, and without needless factors."""
        if not self.sums.relevance.numel():
            return self.sums
        turned = Factors.given(self._in_best_coordinates(), self.prior)
        relevance = turned.sums.relevance
        signal = (turned.precision[..., None] * turned.weight.square()).mean(1)
        is_kept = (signal > _WEAK * relevance).flip(1).cumsum(1).flip(1) > 0
        fewer = Factors.given(turned.sums._replace(relevance=relevance * is_kept), self.prior)
        return fewer.sums.where(fewer.log_evidence() >= turned.log_evidence(), turned.sums)

    def _in_best_coordinates(self) -> FactorSums:
        """Shift and whiten z, and turn it so that the weights are orthogonal (Luttinen and Ilin, 2010)."""
        (gram, cross, squares, relevance, of_latents), second = self.sums, self._second_moment()
        count, kappa, in_use = self.sums.rows[:, None, None].clamp(min=1e-300), self.prior.kappa, relevance > 0
        identity, both = torch.eye(relevance.shape[1]).to(gram), linalg.outer(in_use, in_use)
        pull = (gram[:, 1:, :1] - kappa * second[:, 1:, :1]) * in_use[..., None]
        shift = torch.linalg.solve_ex(count * identity + kappa * second[:, 1:, 1:], pull).result
        centring = torch.cat([-shift, identity.expand_as(both)], 2)
        spread = (centring @ gram @ centring.mT / count).where(both, identity)
        cholesky = torch.linalg.cholesky_ex(spread).L
        norms, axes = (part.flip(-1) for part in torch.linalg.eigh(cholesky.mT @ second[:, 1:, 1:] @ cholesky))
        to_z = axes.mT @ torch.linalg.solve_triangular(cholesky, centring, upper=False)
        to_u = torch.cat([F.pad(torch.ones_like(count), (0, len(identity))), to_z], 1)
        moved = to_u @ gram @ to_u.mT
        squared = (gram - moved).diagonal(dim1=1, dim2=2)[:, 1:].sum(1)
        gain = (squared - count[:, 0, 0] * linalg.log_det_from_cholesky(cholesky)) / 2
        return FactorSums(
            moved, cross @ to_u.mT, squares, (norms / self.width).clamp(min=0) * in_use, of_latents + gain
        )


def first_sums(rows: Tensor, most: int, prior: ComponentPrior) -> FactorSums:
    """Start one cluster from its rows' principal components, as many as stand above the spectrum of noise."""
    (n, width), centred = rows.shape, rows - rows.mean(0)
    centred = centred / (centred.square().mean(0) + PRIOR_DOF * prior.variance / n).sqrt()
    size, total = min(most, n // 3), centred.square().sum()
    values, vectors = linalg.top_eigenpairs(centred @ centred.T if n < width else centred.T @ centred, max(size, 1))
    ranks = torch.arange(1, len(values) + 1).to(values)
    noise = (total - values.cumsum(0)) / ((width - ranks) * (n - 1 - ranks)).clamp(min=1)
    stands_out = (values > 0.8 * noise * (n**0.5 + width**0.5) ** 2) & (values > 1e-9 * n)
    size = min(size, int((ranks * stands_out).max()) + int(values[0] > 1e-9 * n))
    z = F.normalize(vectors[:, :size] if n < width else centred @ vectors[:, :size], dim=0) * n**0.5
    u, relevance = F.pad(z, (1, 0), value=1), values[:size] / (n * width * noise[max(0, size - 1)].clamp(min=1e-3))
    parts = u.T @ u, rows.T @ u, rows.square().sum(0), relevance, rows.new_zeros(())
    return FactorSums(*(part[None] for part in parts))
