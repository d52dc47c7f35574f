"""Bishop's variational PCA: q(Z) q(W) q(mu) q(alpha) q(tau) by coordinate ascent.

w_i ~ N(0, I / alpha_i), mu ~ N(0, I / beta), and alpha_i, tau ~ Gamma(shape, rate).
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from lvm_lightning.core.numerics.densities import LOG_2PI
from lvm_lightning.core.numerics.linalg import each_times, inverse_and_log_det
from lvm_lightning.linear import view_rotation
from lvm_lightning.linear.em_steps import Expected, Parameters

_PRUNE_BELOW = 0.02  # the share of E|w_i|^2 that its mean accounts for


class Priors(NamedTuple):
    shape: float
    rate: float
    mean_precision: float


class Update(NamedTuple):
    model: Parameters  # its noise is 1 / E[tau]
    mean_var: Tensor  # of q(mu)
    relevance: Tensor  # 1 / E[alpha]
    elbo: Tensor  # of all rows, before any component was dropped


class Layout(NamedTuple):
    """What the columns share."""

    isotropic: bool  # one noise precision
    views: Tensor | None = None  # (views, columns), with 1 where a column is in a view. Each has its own alpha_i
    is_known: Tensor | None = None  # the columns whose noise is held at 1
    weighs_costs: bool = False  # whether a component must repay what its priors cost


def update(expected: Expected, model: Parameters, relevance: Tensor, priors: Priors, layout: Layout) -> Update:
    """Take the variational M-step, given the statistics of q(Z).

    It updates q(mu), q(W) and q(tau), shifts and rotates z to the best coordinates, updates q(alpha), and drops the
    components that have been switched off. With views, `relevance` is (views, components).
    """
    width, tau, views = len(model.mean), 1 / model.noise, layout.views
    mean_var = 1 / (priors.mean_precision + tau * expected.seen)
    mean = mean_var * tau * (expected.x - (model.weight * expected.z).sum(1))

    taus = tau[:1] if layout.isotropic else tau  # columns that share tau and their rows share a covariance
    precision = (taus[:, None, None] * expected.zz).contiguous()
    precision.diagonal(dim1=1, dim2=2).add_(1 / relevance if views is None else views.T @ (1 / relevance))
    cov, log_det = inverse_and_log_det(precision)
    weight = each_times(cov, tau[:, None] * (expected.xz - mean[:, None] * expected.z))

    def noise_at(mean: Tensor, expected: Expected) -> tuple[Tensor, Tensor]:
        """Return 1 / E[tau] under the best q(tau), and the bound's terms for the cells and for tau."""
        counts, errors = expected.seen.expand(width), _squared_errors(expected, mean, mean_var, weight, cov)
        if layout.isotropic:
            counts, errors = counts.sum(0, keepdim=True), errors.sum(0, keepdim=True)
        noise = (priors.rate + errors / 2) / (priors.shape + counts / 2)
        terms = _gamma_evidence(counts, errors, priors) - 0.5 * LOG_2PI * counts
        if layout.is_known is not None:
            noise, terms = noise.where(~layout.is_known, 1), terms.where(~layout.is_known, -errors / 2)
        return noise.expand(width), terms.sum()

    shift = _best_shift(expected, mean, weight, cov, 1 / noise_at(mean, expected)[0], priors)
    expected, mean = expected.shifted(shift), mean + weight @ shift
    # The shift changed the errors, so q(tau) is brought up to date: the bound below holds only at its optimum.
    noise, of_cells = noise_at(mean, expected)

    members = weight.new_ones(1, width) if views is None else views
    sizes, spreads = (
        members.sum(1, keepdim=True),
        torch.tensordot(members, cov, 1) if len(cov) == width else width * cov,
    )
    grams = (weight.T * members[:, None]) @ weight + spreads
    if views is None:
        to_weight = _best_map(expected, grams[0], width, priors)
    else:
        to_weight = view_rotation.improving_map(expected.all_zz, expected.rows, grams, sizes, priors.shape, priors.rate)
    to_z, log_volume = torch.linalg.inv_ex(to_weight).inverse, torch.linalg.slogdet(to_weight).logabsdet
    weight, cov = weight @ to_weight, to_weight.T @ cov @ to_weight

    signal, norms = members @ weight.square(), (grams @ to_weight * to_weight).sum(1)
    of_relevance = _gamma_evidence(sizes.expand_as(norms), norms, priors).sum(0)
    scaled_var = priors.mean_precision * mean_var
    elbo = (
        of_cells
        + of_relevance.sum()
        + 0.5 * (weight.numel() - width * log_det.mean())
        + 0.5 * (expected.rows * len(to_z) + expected.log_det - (to_z @ expected.all_zz * to_z).sum())
        + 0.5 * (1 + scaled_var.log() - scaled_var - priors.mean_precision * mean.square()).sum()
        + (width - expected.rows) * log_volume
    )
    kept, relevance = (signal > _PRUNE_BELOW * norms).any(0), (priors.rate + norms / 2) / (priors.shape + sizes / 2)
    if layout.weighs_costs:  # a component that gains less than its priors cost is a local maximum, and would never fade
        strength = (expected.seen / expected.rows / noise) @ weight.square()
        cost = -of_relevance - (1 + cov.diagonal(dim1=1, dim2=2).log()).sum(0) / 2
        kept &= expected.rows / 2 * (strength - strength.log1p()) > cost
    if not kept.all():
        weight, cov, relevance = weight[:, kept], cov[:, kept][:, :, kept], relevance[:, kept]
    return Update(Parameters(mean, weight, noise, cov), mean_var, relevance[0] if views is None else relevance, elbo)


def update_of_varying(
    varies: Tensor | None, expected: Expected, model: Parameters, relevance: Tensor, priors: Priors, layout: Layout
) -> Update:
    """Take the `update` on the columns that vary, since a constant one would count as proof that there is no noise.

    That column keeps its value as its mean, has no weights, and gets the others' noise.
    """
    if varies is None:
        return update(expected, model, relevance, priors, layout)
    by_column = {name: getattr(expected, name) for name in Expected.BY_COLUMN}
    own = replace(expected, **{name: sums[varies] for name, sums in by_column.items() if len(sums) == len(varies)})
    views, is_known = (None if part is None else part[..., varies] for part in (layout.views, layout.is_known))
    of_varying = layout._replace(views=views, is_known=is_known)
    new = update(own, Parameters(*(part[varies] for part in model[:3])), relevance, priors, of_varying)

    def among_all(part: Tensor, otherwise: Tensor) -> Tensor:
        return otherwise.expand(len(varies), *part.shape[1:]).index_put((varies,), part)

    (mean, weight, noise, cov), zero = new.model, relevance.new_zeros(())
    assert cov is not None
    mean, noise = among_all(mean, expected.x / expected.seen), among_all(noise, noise.min())
    whole = Parameters(mean, among_all(weight, zero), noise, among_all(cov, zero))
    return new._replace(model=whole, mean_var=among_all(new.mean_var, zero))


def _squared_errors(expected: Expected, mean: Tensor, mean_var: Tensor, weight: Tensor, cov: Tensor) -> Tensor:
    """Return E (x_j - w_j'z - mu_j)^2, summed over the rows for each column j."""
    without_z = expected.xx - 2 * mean * expected.x + expected.seen * (mean.square() + mean_var)
    with_z = (weight * (each_times(expected.zz, weight) - 2 * (expected.xz - mean[:, None] * expected.z))).sum(1)
    return (without_z + with_z + (cov * expected.zz).sum((1, 2))).clamp(min=0)


def _gamma_evidence(counts: Tensor, squares: Tensor, priors: Priors) -> Tensor:
    """Return E[counts / 2 log t - t squares / 2] - KL(q(t) || p(t)) for a precision t, at the best q(t)."""
    shape, prior = priors.shape + counts / 2, priors.shape * math.log(priors.rate) - math.lgamma(priors.shape)
    return prior + torch.lgamma(shape) - shape * (priors.rate + squares / 2).log()


def _best_shift(expected: Expected, mean: Tensor, weight: Tensor, cov: Tensor, tau: Tensor, priors: Priors) -> Tensor:
    """Return the b that maximizes the bound under z - b and mu + W b. The bound is quadratic in b."""
    curvature = priors.mean_precision * weight.T @ weight
    curvature += torch.tensordot(tau * expected.seen, cov.expand(len(tau), -1, -1), 1)
    curvature.diagonal().add_(expected.rows)
    gradient = expected.all_z + tau @ each_times(cov, expected.z.expand_as(weight))
    gradient -= priors.mean_precision * mean @ weight
    return torch.linalg.solve_ex(curvature, gradient).result


def _best_map(expected: Expected, gram: Tensor, width: int, priors: Priors) -> Tensor:
    """Return the R that maximizes the bound under W R and R^-1 z (Luttinen and Ilin, 2010).

    It whitens z and makes E[W'W] = `gram` diagonal; each component's scale then solves a quadratic.
    """
    n, second = expected.rows, expected.all_zz / expected.rows
    cholesky = torch.linalg.cholesky_ex(second).L
    norms, axes = (part.flip(-1) for part in torch.linalg.eigh(cholesky.T @ gram @ cholesky))
    a, b, c = norms * (n + 2 * priors.shape), 2 * priors.rate * (n - width) - n * norms, 2 * n * priors.rate
    scale = (((b.square() + 4 * a * c).sqrt() - b) / (2 * a)).sqrt()
    return cholesky @ axes * scale
