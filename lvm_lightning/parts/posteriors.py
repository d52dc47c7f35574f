"""The approximate posterior q(z | x) that an encoder gives: its draws, its moments and its divergence from a prior."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, MultivariateNormal, Normal, kl_divergence

from lvm_lightning.core.numerics.densities import LOG_2PI, log_mean_exp, standard_normal_log_prob
from lvm_lightning.core.numerics.distributions import (
    Flat,
    base_and_transforms,
    described,
    factors,
    flattened,
    transformed,
)
from lvm_lightning.core.numerics.noise import keyed_normal
from lvm_lightning.core.training.global_state import seeded
from lvm_lightning.errors import InputError
from lvm_lightning.parts.levels import Levels

ACTIVE_VARIANCE = 0.01  # of a unit's posterior mean over rows (Burda et al., 2016)
LOG_VAR_RANGE = -30, 20  # of an encoder's output, whose exponential float32 must hold
_NEGLIGIBLE = -40  # a log density; far lower ones would make slow denormal numbers
_DRAWS_FOR_MOMENTS = 256
_REFINING_STEPS, _REFINING_RATE = 100, 0.1


class DiagonalNormal(Independent):
    """N(mean, diag exp(log_var)) over the last axis. It skips torch's checks, which would make a GPU wait."""

    def __init__(self, mean: Tensor, log_var: Tensor) -> None:
        super().__init__(Normal(mean, torch.exp(0.5 * log_var), validate_args=False), 1, validate_args=False)
        self.log_var = log_var

    def expand(self, batch_shape: Any, _instance: Any = None) -> Independent:
        return Independent(self.base_dist, 1).expand(batch_shape)

    def entropy_by_dimension(self) -> Tensor:
        return 0.5 * (self.log_var + LOG_2PI + 1)


def as_posterior(output: Any, rows: int, latent_dim: int, dtype: torch.dtype) -> Distribution:
    """Turn an encoder's output into q(z | x). It is a distribution, or the means and log variances of a Gaussian."""
    if not isinstance(output, Distribution | Tensor | tuple | list):
        raise InputError(
            f"The encoder gives {described(output)}; it must give a distribution, or (means, log variances)."
        )
    if not isinstance(output, Distribution):
        output = output if isinstance(output, Tensor) else torch.cat([part.flatten(1) for part in output], 1)
        if output.shape[1:] != (2 * latent_dim,):
            raise InputError(
                f"The encoder gives {output[0].numel()} values a row, and latent_dim={latent_dim} needs "
                f"{2 * latent_dim}: the means, then the log variances."
            )
        mean, log_var = output.to(dtype).chunk(2, -1)
        return DiagonalNormal(mean, log_var.clamp(*LOG_VAR_RANGE))
    if output.batch_shape != (rows,) or not output.event_shape or output.event_shape.numel() != latent_dim:
        raise InputError(
            f"The encoder gives {described(output)}. With latent_dim={latent_dim} it must have batch_shape ({rows},), "
            f"the number of rows, and event_shape ({latent_dim},), as Independent(Normal(mean, std), 1) has."
        )
    if type(single := factors(output := flattened(output))) is Normal:
        return DiagonalNormal(single.loc.to(dtype), 2 * single.scale.to(dtype).log())
    return output


def draw(q: Distribution, noise: Tensor) -> Tensor:
    """Return reparameterized draws (samples, n, latent) that N(0, 1) noise of that shape fixes.

    A Gaussian, or a flow that starts from one, transforms each row's own noise. For any other q the noise is a seed.
    """
    base, transforms = (q.base_dist, []) if isinstance(q, DiagonalNormal) else base_and_transforms(q)
    if base.batch_shape + base.event_shape == noise.shape[1:]:
        if type(base) is Normal:
            return transformed(torch.addcmul(base.loc, base.scale, noise), transforms)
        if type(base) is MultivariateNormal:
            return transformed(base.loc + (base.scale_tril @ noise.to(base.loc)[..., None])[..., 0], transforms)
    with seeded(int(noise[0, 0, 0].abs() * 2**24), noise.device):
        if isinstance(q, Levels):
            return q.from_noise(noise)
        return q.rsample(noise.shape[:1]) if q.has_rsample else q.sample(noise.shape[:1]).to(noise)


def log_density(q: Distribution, z: Tensor, noise: Tensor) -> Tensor:
    """Return log q(z | x) for z = draw(q, noise). A Gaussian's comes from the noise, where nothing cancels."""
    return (
        (standard_normal_log_prob(noise) - 0.5 * q.log_var).sum(-1) if isinstance(q, DiagonalNormal) else q.log_prob(z)
    )


def mean_and_std(q: Distribution, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Return q's moments in closed form, or else from draws that the rows' keys fix."""
    if isinstance(q, DiagonalNormal):
        return q.mean, q.base_dist.scale
    with suppress(NotImplementedError):
        if not q.mean.isnan().any():  # as that of a category's number is
            return q.mean, q.stddev
    noise = keyed_normal(keys, _DRAWS_FOR_MOMENTS // 2, q.event_shape[0])
    std, mean = torch.std_mean(draw(q, torch.cat([noise, -noise])), 0)
    return mean, std


def divergence(q: Distribution, prior: Distribution, z: Tensor, by_dimension: bool = True) -> Tensor:
    """Return KL(q || prior) in closed form where there is one, and else from the draws z (samples, n, latent).

    The result is (n, latent) where it is a sum over the dimensions, and else (n, 1).
    """
    if isinstance(q, DiagonalNormal) and hasattr(prior, "kl_from"):
        return prior.kl_from(q, z, by_dimension)
    q_factors, prior_factors = factors(q), factors(prior)
    if q_factors is not None and prior_factors is not None:
        q = q_factors
        prior = prior_factors if prior_factors.batch_shape == q.batch_shape else _expanded(prior_factors, q.batch_shape)
    try:
        kl = kl_divergence(*(part.shaped if isinstance(part, Flat) else part for part in (q, prior)))
    except NotImplementedError:
        try:
            entropy = q.entropy()
        except NotImplementedError:
            entropy = -q.log_prob(z).mean(0)
        kl = -entropy - prior.log_prob(z).mean(0)
    return kl.reshape(z.shape[1], -1)


def _expanded(prior: Distribution, shape: torch.Size) -> Distribution:
    """Some of torch's closed forms, such as the Bernoulli's, do not broadcast."""
    try:
        return prior.expand(shape)
    except NotImplementedError:
        return prior


def total_correlation(q: Distribution, z: Tensor, rows: int) -> Tensor:
    """Estimate KL(q(z) || prod_j q(z_j)) of the posterior averaged over all `rows`, from a batch's draws (n, latent).

    A draw's own row has the weight 1 / rows in that average, and the batch's others stand for the rest (Chen et al.,
    2018).
    """
    if (single := factors(q)) is None:
        raise InputError("total_correlation needs a posterior that is Independent over the dimensions; leave it out.")
    n, rows = len(z), max(rows, len(z))
    log_weights = z.new_full((n, n), max(1, rows - 1) / (rows * max(1, n - 1))).fill_diagonal_(1 / rows).log()
    by_dimension = single.log_prob(z[:, None]).clamp(min=_NEGLIGIBLE)  # (draws, rows, latent)
    joint = (by_dimension.sum(2) + log_weights).logsumexp(1)
    return (joint - (by_dimension + log_weights[..., None]).logsumexp(1).sum(1)).mean() * (n > 1)


def score_function_term(values: Tensor, log_q: Tensor) -> Tensor:
    """Return 0, with the gradient in q of the mean of `values` at draws (samples, n) that have no gradient themselves.

    Each draw is judged against the others of its row, which leaves the estimate unbiased (Kool et al., 2019).
    """
    advantage = (values - values.mean(0)).detach() / (len(values) - 1)
    return (advantage * (log_q - log_q.detach())).sum(0).mean()


def defensive_draws(q: Distribution, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Return draws for importance sampling, and their log density.

    Every other draw of a Gaussian comes from a copy twice as wide. That bounds the weights where q is too narrow.
    """
    if not isinstance(q, DiagonalNormal):
        return (z := draw(q, noise)), q.log_prob(z)
    widths = torch.tensor([1, 2]).to(q.mean)[:, None, None]
    noise = noise * widths.repeat(len(noise) // 2, 1, 1)
    by_width = standard_normal_log_prob(noise / widths[..., None]) - widths[..., None].log()
    return draw(q, noise), log_mean_exp(by_width.sum(-1)) - 0.5 * q.log_var.sum(-1)


def refined(
    mean: Tensor, log_var: Tensor, log_joint: Callable[[Tensor], Tensor], keys: Tensor
) -> tuple[Tensor, Tensor]:
    """Raise each row's own ELBO in the mean and log variance of its q, by Adam on draws that its key fixes."""
    noise = keyed_normal(keys, _REFINING_STEPS, mean.shape[1], stream=1)
    point = torch.stack([mean, log_var]).detach().requires_grad_()
    optimizer = torch.optim.Adam([point], betas=(0.8, 0.99), maximize=True)
    for step, own in enumerate(noise):
        optimizer.param_groups[0]["lr"] = _REFINING_RATE * (1 + math.cos(math.pi * step / _REFINING_STEPS)) / 2
        z = point[0] + torch.exp(0.5 * point[1]) * torch.stack([own, -own])
        (point.grad,) = torch.autograd.grad(log_joint(z).mean(0).sum() + 0.5 * point[1].sum(), point)
        optimizer.step()
    return point[0].detach(), point[1].detach()
