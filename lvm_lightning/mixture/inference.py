"""The mixture's E-step and ELBO.

A row's responsibilities are r_k = softmax_k(E log pi_k + E log N(x; mu_k, Sigma_k)). The three routes below give the
same sums: for few columns, for many, and for rows with gaps.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial, reduce
from operator import add
from typing import ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lvm_lightning.core.numerics import linalg
from lvm_lightning.core.numerics.statistics import Statistics
from lvm_lightning.mixture.components import ComponentPrior, Components
from lvm_lightning.mixture.discrete import Discrete
from lvm_lightning.mixture.gaps import conditioned_for_sums
from lvm_lightning.mixture.predictive import ClusterPredictive, StudentPredictive
from lvm_lightning.mixture.weights import Dirichlet, Sticks, Weights

_WIDEST_QUADRATIC = 30  # columns; above, a row's d^2 / 2 products cost more than they save
_MEMBER_ROWS = 4096
_NEGLIGIBLE = 1e-17  # of a row: lost in rounding

# Turns the real columns' logits (clusters, n) of some rows into their responsibilities and the entropy of those.
Assign = Callable[[Tensor, slice | Tensor], tuple[Tensor, Tensor]]


@dataclass
class Sums(Statistics):
    """The sufficient statistics: each cluster's sums of r_k and of r_k u u', with u = (1, x)."""

    count: Tensor  # (clusters,)
    moments: Tensor
    entropy: Tensor  # of q(assignments, missing cells)
    tallies: Tensor = field(default_factory=lambda: torch.zeros(0))  # of any discrete columns

    def __post_init__(self) -> None:
        if self.tallies.ndim == 1:
            self.tallies = self.count.new_zeros(len(self.count), 0)

    def take(self, clusters: Tensor | list[int]) -> "Sums":
        return Sums(self.count[clusters], self.moments[clusters], self.entropy, self.tallies[clusters])

    def times(self, factor: Tensor | float) -> "Sums":
        return Sums(factor * self.count, factor * self.moments, factor * self.entropy, factor * self.tallies)


class Shapes(NamedTuple):
    """Each cluster's real columns have this mean, and the covariance `rest` + weight weight'."""

    mean: Tensor
    rest: Tensor  # (clusters, d, d), or its diagonal
    weight: Tensor  # (clusters, d, factors)

    def variances(self) -> Tensor:
        return (self.rest if self.rest.ndim == 2 else self.rest.diagonal(dim1=1, dim2=2)) + self.weight.square().sum(2)


# Gives the sums of real columns, from those, the clusters' log weights, whether there are gaps to fill, and `Assign`.
RealsStep = Callable[[Tensor, Tensor, bool, Assign], Sums]


@dataclass(frozen=True)
class Mixture:
    """The model, for standardized rows. A subclass may replace the real columns' Normal-Wishart components."""

    prior: ComponentPrior
    weight_prior: Sticks | Dirichlet
    diagonal: bool
    discrete: Discrete | None = None  # its columns keep their own values

    pools_sums: ClassVar[bool] = True  # those of two clusters add up to those of their union

    # The real columns' components

    def _log_evidence_of_reals(self, moments: Tensor) -> Tensor:
        return Components.given(moments, self.prior).log_evidence(self.prior)

    def _moments_of(self, rows: Tensor) -> Tensor:
        u = F.pad(rows.T[..., None] if self.diagonal else rows[None], (1, 0), value=1)
        return u.mT @ u

    def _reals_step(self, moments: Tensor) -> RealsStep:
        components = Components.given(moments, self.prior)
        return partial(_of_gaussians, components.mean, *components.expected_log_density())

    def _predictive_of(self, moments: Tensor) -> ClusterPredictive:
        return StudentPredictive(Components.given(moments, self.prior))

    def means(self, moments: Tensor) -> Tensor:
        return Components.given(moments, self.prior).mean.flatten(1)

    def totals(self, moments: Tensor) -> Tensor:
        """Return the sum of all real cells in each cluster."""
        return moments[:, :, 1:, 0].sum((1, 2))

    def shapes(self, moments: Tensor) -> Shapes:
        mean, full = self.means(moments), Components.given(moments, self.prior).covariance()
        return Shapes(mean, full.flatten(1) if self.diagonal else full[:, 0], mean.new_zeros(*mean.shape, 0))

    def best_prior(self, moments: Tensor) -> ComponentPrior:
        return Components.given(moments, self.prior).best_prior()

    def pruned(self, sums: Sums, cluster: int) -> Sums | None:
        """Return the sums without that cluster's weakest factor, if it has any."""
        return None

    def improved(self, sums: Sums) -> Sums:
        """Update whatever the components have beyond their conjugate posterior."""
        return sums

    def divergences(self, sums: Sums) -> Tensor:
        """Say how unlike each two clusters are, for a model that cannot pool their sums."""
        raise NotImplementedError

    # All columns

    def reals(self, x: Tensor) -> Tensor:
        return x if self.discrete is None else self.discrete.reals(x)

    def points(self, x: Tensor) -> Tensor:
        """Return rows whose real columns have no gaps as points, among which distances mean something."""
        return x if self.discrete is None else torch.cat([self.reals(x), self.discrete.embedded(x)], 1)

    def filled(self, x: Tensor, means: Tensor) -> Tensor:
        """Return the rows with these values in the gaps of their real columns."""
        if self.discrete is not None:
            means = self.discrete.in_order(means[None], means.new_full((1, x.shape[1] - len(means)), math.nan))
        return x.where(~x.isnan(), means)

    def weights(self, count: Tensor) -> Weights:
        return self.weight_prior.update(np.array(count.tolist()))  # `numpy()` fails inside torch.func

    def log_evidence(self, sums: Sums) -> Tensor:
        if self.discrete is not None and not self.discrete.real:
            return self.discrete.log_evidence(sums.tallies)
        of_reals = self._log_evidence_of_reals(sums.moments)
        return of_reals if self.discrete is None else of_reals + self.discrete.log_evidence(sums.tallies)

    def elbo(self, sums: Sums) -> float:
        """Return the ELBO at the best q(parameters) for these sums: the log evidences plus the assignments' entropy."""
        return float(self.log_evidence(sums).sum() + sums.entropy) + self.weights(sums.count).elbo_term

    def expected_log_joint(self, sums: Sums) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the log weights, and the components' means, offsets and precisions, in E log p(row, cluster)."""
        components = Components.given(sums.moments, self.prior)
        log_weight = sums.count.new_tensor(self.weights(sums.count).expected_log)
        return log_weight, components.mean, *components.expected_log_density()

    def divergence(self, sums: Sums) -> float:
        """Return KL(q(weights, components) || their prior), for the posterior that these sums give.

        It is what the expected log joint density of the rows and their clusters exceeds the log evidence by.
        """
        log_weight, mean, offset, precision = self.expected_log_joint(sums)
        centring = torch.cat([-mean[..., None], torch.eye(mean.shape[-1]).to(mean).expand_as(precision)], -1)
        squares = (precision * (centring @ sums.moments @ centring.mT)).sum()
        expected = log_weight @ sums.count + (offset * sums.moments[..., 0, 0]).sum() - squares / 2
        return float(expected + sums.entropy) - self.elbo(sums)

    def predictive(self, count: Tensor, moments: Tensor) -> tuple[Tensor, ClusterPredictive]:
        """Return the weights and the components by size. The last is the prior, for a row that opens a new cluster."""
        order = count.argsort(descending=True, stable=True)
        weights = count.new_tensor(self.weights(count).expected)[order]
        left_over = (1 - weights.sum()).clamp(min=0)[None]
        with_empty = torch.cat([moments[order], moments.new_zeros(1, *moments.shape[1:])])  # torch 2.9 cannot pad it
        return torch.cat([weights, left_over]), self._predictive_of(with_empty)

    def sums_of(self, x: Tensor, labels: Tensor) -> Sums:
        """Return the sums of complete rows that are assigned outright. There are no empty clusters among them."""
        parts = [x[labels == label] for label in labels.unique()]
        reals, count = list(map(self.reals, parts)), x.new_tensor(list(map(len, parts)))
        tallies = [x[:0, 0] if self.discrete is None else self.discrete.features(rows).sum(0) for rows in parts]
        return Sums(count, torch.stack([*map(self._moments_of, reals)]), x.new_zeros(()), torch.stack(tallies))

    def e_step(self, x: Tensor, current: Sums, labels: Tensor | None = None) -> Sums:
        """Return the sums of x under the posterior of `current`, and fill `labels` with the likeliest clusters."""
        return self.assigner(current).sums(x, self.must_fill(x), labels)

    def must_fill(self, x: Tensor) -> bool:
        """Say whether x has gaps that its other cells tell about."""
        return not self.diagonal and bool(self.reals(x).sum().isnan())

    def assigner(self, current: Sums, alpha: float | None = None) -> "Assigner":
        """With the concentration `alpha` held, the counts need not leave their device."""
        if alpha is None:
            log_weight = current.count.new_tensor(self.weights(current.count).expected_log)
        else:
            log_weight = self.weight_prior.expected_log(current.count, alpha)
        coefficients = current.tallies if self.discrete is None else self.discrete.expected_log(current.tallies)
        of_reals = self._reals_step(current.moments) if current.moments.numel() else _without_reals
        return Assigner(log_weight, of_reals, self.discrete, coefficients)


class Assigner(NamedTuple):
    """What an E-step needs of the posterior. One serves all batches of a pass."""

    log_weight: Tensor
    of_reals: RealsStep
    discrete: Discrete | None
    coefficients: Tensor  # of the discrete columns' features

    def sums(self, x: Tensor, must_fill: bool, labels: Tensor | None = None) -> Sums:
        features = None if self.discrete is None else self.discrete.features(x)
        tallies = torch.zeros_like(self.coefficients)

        def assign(logits: Tensor, rows: slice | Tensor) -> tuple[Tensor, Tensor]:
            if features is not None:
                logits = torch.addmm(logits, self.coefficients, features[rows].T)
            responsibility, entropy = _assign(logits)
            if features is not None:
                tallies.addmm_(responsibility, features[rows])
            if labels is not None:
                labels[rows] = responsibility.max(0).indices
            return responsibility, entropy

        sums = self.of_reals(x if self.discrete is None else self.discrete.reals(x), self.log_weight, must_fill, assign)
        sums.tallies = tallies
        return sums


def _without_reals(x: Tensor, log_weight: Tensor, must_fill: bool, assign: Assign) -> Sums:
    responsibility, entropy = assign(log_weight[:, None], slice(None))
    return Sums(responsibility.sum(1), x.new_zeros(len(log_weight), 0, 2, 2), entropy)


def _of_gaussians(
    mean: Tensor, offset: Tensor, precision: Tensor, x: Tensor, log_weight: Tensor, must_fill: bool, assign: Assign
) -> Sums:
    if mean.shape[-1] <= _WIDEST_QUADRATIC and not must_fill:
        return _by_features(x, log_weight, mean, offset, precision, assign)
    terms = log_weight + offset[:, 0], mean[:, 0], precision[:, 0]
    return reduce(add, (_by_rows if must_fill else _by_members)(x, *terms, assign))


def _assign(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the responsibilities (clusters, n) and their entropy. They are kept above the slow denormal numbers."""
    logits = (logits - logits.amax(0)).clamp_(min=-200)
    responsibility = (logits / math.log(2)).exp2_()
    whole = responsibility.sum(0)
    responsibility /= whole
    return responsibility, whole.log().sum() - responsibility.flatten() @ logits.flatten()


def _by_features(
    x: Tensor, log_weight: Tensor, mean: Tensor, offset: Tensor, precision: Tensor, assign: Assign
) -> Sums:
    """The log density is linear in u u', so a chunk of rows costs two matrix products."""
    (clusters, blocks, size), information = mean.shape, (precision @ mean[..., None])[..., 0]
    form = F.pad(-precision, (1, 0, 1, 0))
    form[..., 0, 1:], form[..., 0, 0] = information, 2 * offset - (information * mean).sum(-1)
    form.diagonal(dim1=-2, dim2=-1).div_(2)
    first, second = torch.triu_indices(size + 1, size + 1, device=x.device)
    coefficients = form[..., first, second].flatten(1)
    totals, count, entropy = torch.zeros_like(coefficients), torch.zeros_like(log_weight), x.new_zeros(())
    step = max(64, (2**18 if x.is_cpu else 2**25) // max(coefficients.shape))
    for start in range(0, len(x), step):
        features = _products(x[start : start + step].T.contiguous().view(blocks, size, -1))
        responsibility, own_entropy = assign(
            linalg.product(coefficients, features).add_(log_weight[:, None]), slice(start, start + step)
        )
        totals += linalg.product(responsibility, features.T)
        count, entropy = count + responsibility.sum(1), entropy + own_entropy
    moments = torch.empty_like(form)
    moments[..., first, second] = moments[..., second, first] = totals.view(clusters, blocks, -1)
    return Sums(count, moments, entropy)


def _products(x: Tensor) -> Tensor:
    """Return the upper triangle of u u': (blocks, size, n) -> (features, n). A missing block of one cell gives 0."""
    blocks, size, n = x.shape
    features, at = x.new_empty(blocks, (size + 1) * (size + 2) // 2, n), size + 1
    features[:, 0], x = (~x[:, 0].isnan(), x.nan_to_num()) if size == 1 else (1, x)
    features[:, 1:at] = x
    for i in range(size):
        torch.mul(x[:, i:], x[:, i : i + 1], out=features[:, at : at + size - i])
        at += size - i
    return features.view(-1, n)


def _by_members(x: Tensor, offset: Tensor, mean: Tensor, precision: Tensor, assign: Assign) -> Iterator[Sums]:
    """Among many columns a row belongs to few clusters, and only those sum its products."""
    cholesky = torch.linalg.cholesky_ex(precision).L
    whitening = torch.cat([-mean[:, None] @ cholesky, cholesky], 1).transpose(0, 1).flatten(1)
    for start in range(0, len(x), _MEMBER_ROWS):
        u = F.pad(x[start : start + _MEMBER_ROWS], (1, 0), value=1)
        white = (linalg.product(part, whitening) for part in u.split(max(256, 2**18 // mean.numel())))
        length = torch.cat([torch.linalg.vector_norm(part.view(-1, *mean.shape), dim=2) for part in white])
        responsibility, entropy = assign(
            offset[:, None] - 0.5 * length.T.contiguous().square_(), slice(start, start + len(u))
        )
        moments = u.new_empty(len(mean), 1, u.shape[1], u.shape[1])
        if x.is_cpu:
            for k, own in enumerate(responsibility):
                members = (own > _NEGLIGIBLE).nonzero()[:, 0]
                weighted = u.index_select(0, members).mul_(own[members, None].sqrt_())
                moments[k] = linalg.product(weighted.T, weighted)
        else:  # picking them out would wait for the host
            moments[:, 0] = (u.T * responsibility[:, None]) @ u
        yield Sums(responsibility.sum(1), moments, entropy)


def _by_rows(x: Tensor, offset: Tensor, mean: Tensor, precision: Tensor, assign: Assign) -> Iterator[Sums]:
    """A row's gaps get a Gaussian of their own under each cluster."""
    side = x.shape[1] + 1
    for part in conditioned_for_sums(x, mean, precision):
        log_volume = 0.5 * (part.log_det + part.lacking * math.log(2 * math.pi))
        responsibility, entropy = assign(offset[:, None] + log_volume - 0.5 * part.distance, part.rows)
        u = F.pad(part.deviation + mean[:, None], (1, 0), value=1)
        moments = (u * responsibility[..., None]).mT @ u
        cells = (side * (part.missing[:, :, None] + 1) + part.missing[:, None] + 1).flatten()
        moments.view(len(mean), -1).index_add_(1, cells, (responsibility[..., None, None] * part.covariance).flatten(1))
        entropy += (responsibility * log_volume).sum() + 0.5 * part.lacking.sum()
        yield Sums(responsibility.sum(1), moments[:, None], entropy)
