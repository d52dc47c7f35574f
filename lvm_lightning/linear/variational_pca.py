"""Bishop's variational PCA: q(Z) q(W) q(mu) q(alpha) q(tau) by coordinate ascent.

w_i ~ N(0, I / alpha_i), mu ~ N(0, I / beta), and alpha_i, tau ~ Gamma(shape, rate).
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from lvm_lightning.core.numerics.densities import LOG_2PI
from lvm_lightning.core.numerics.linalg import each_times, inverse_and_log_det, outer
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


def update(expected: Expected, model: Parameters, relevance: Tensor, priors: Priors, isotropic: bool) -> Update:
    """Take the variational M-step, given the statistics of q(Z).

    It updates q(mu), q(W) and q(tau), shifts and rotates z to the best coordinates, updates q(alpha), and drops the
    components that have been switched off.
    """
    width, tau = len(model.mean), 1 / model.noise
    mean_var = 1 / (priors.mean_precision + tau * expected.seen)
    mean = mean_var * tau * (expected.x - (model.weight * expected.z).sum(1))

    taus = tau[:1] if isotropic else tau  # columns that share tau and their rows share a covariance
    cov, log_det = inverse_and_log_det(torch.diag(1 / relevance) + taus[:, None, None] * expected.zz)
    weight = each_times(cov, tau[:, None] * (expected.xz - mean[:, None] * expected.z))

    counts, errors = expected.seen.expand(width), _squared_errors(expected, mean, mean_var, weight, cov)
    if isotropic:
        counts, errors = counts.sum(0, keepdim=True), errors.sum(0, keepdim=True)
    tau = ((priors.shape + counts / 2) / (priors.rate + errors / 2)).expand(width)

    shift = _best_shift(expected, mean, weight, cov, tau, priors)
    to_z, to_weight = _best_map(expected, shift, weight.T @ weight + width * cov.mean(0), width, priors)
    expected, mean = expected.moved(shift, to_z), mean + weight @ shift
    weight, cov = weight @ to_weight, to_weight.T @ cov @ to_weight
    weight_log_det = width * (2 * torch.linalg.slogdet(to_weight).logabsdet - log_det.mean())

    # The shift changed the errors, so q(tau) is brought up to date: the bound below holds only at its optimum.
    errors = _squared_errors(expected, mean, mean_var, weight, cov)
    errors = errors.sum(0, keepdim=True) if isotropic else errors
    noise = ((priors.rate + errors / 2) / (priors.shape + counts / 2)).expand(width)
    signal = weight.square().sum(0)
    norms = signal + width * cov.mean(0).diagonal()
    relevance = (priors.rate + norms / 2) / (priors.shape + width / 2)

    scaled_var = priors.mean_precision * mean_var
    elbo = (
        (_gamma_evidence(counts, errors, priors) - 0.5 * LOG_2PI * counts).sum()
        + _gamma_evidence(torch.full_like(norms, width), norms, priors).sum()
        + 0.5 * (weight.numel() + weight_log_det)
        + 0.5 * (expected.rows * len(norms) + expected.log_det - expected.all_zz.trace())
        + 0.5 * (1 + scaled_var.log() - scaled_var - priors.mean_precision * mean.square()).sum()
    )
    kept = signal > _PRUNE_BELOW * norms
    return Update(Parameters(mean, weight[:, kept], noise, cov[:, kept][:, :, kept]), mean_var, relevance[kept], elbo)


def update_of_varying(
    varies: Tensor | None, expected: Expected, model: Parameters, relevance: Tensor, priors: Priors, isotropic: bool
) -> Update:
    """Take the `update` on the columns that vary, since a constant one would count as proof that there is no noise.

    That column keeps its value as its mean, has no weights, and gets the others' noise.
    """
    if varies is None:
        return update(expected, model, relevance, priors, isotropic)
    by_column = {name: getattr(expected, name) for name in ("seen", "x", "xx", "xz", "z", "zz")}
    own = replace(expected, **{name: sums[varies] for name, sums in by_column.items() if len(sums) == len(varies)})
    new = update(own, Parameters(*(part[varies] for part in model[:3])), relevance, priors, isotropic)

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


def _best_map(expected: Expected, shift: Tensor, gram: Tensor, width: int, priors: Priors) -> tuple[Tensor, Tensor]:
    """Return the pair (A, A^-T) that maximizes the bound under z A and W A^-T (Luttinen and Ilin, 2010).

    It whitens z and makes E[W'W] = `gram` diagonal; each component's scale then solves a quadratic.
    """
    n, center = expected.rows, expected.all_z / expected.rows
    second = expected.all_zz / n - outer(center, center) + outer(center - shift, center - shift)
    cholesky = torch.linalg.cholesky_ex(second).L
    norms, axes = (part.flip(-1) for part in torch.linalg.eigh(cholesky.T @ gram @ cholesky))
    a, b, c = norms * (n + 2 * priors.shape), 2 * priors.rate * (n - width) - n * norms, 2 * n * priors.rate
    scale = (((b.square() + 4 * a * c).sqrt() - b) / (2 * a)).sqrt()
    return torch.linalg.solve_triangular(cholesky.T, axes, upper=True) / scale, cholesky @ axes * scale
