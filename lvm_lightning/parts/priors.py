"""Priors p(z) over the latent space. Like a user's own, each is a module that returns its current distribution."""

from collections.abc import Callable
from functools import lru_cache
from inspect import signature
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, constraints

from lvm_lightning._registry import Registry
from lvm_lightning.core.numerics import densities
from lvm_lightning.core.numerics.densities import LOG_2PI
from lvm_lightning.errors import InputError
from lvm_lightning.parts import networks
from lvm_lightning.parts.posteriors import DiagonalNormal, as_posterior

_HIDDEN = 64

# Each is built from (latent_dim, the number of components, the shape of the encoder's input or of the condition).
PRIORS: Registry[type["Prior"]] = Registry("prior")


class StandardNormal(DiagonalNormal):
    """N(0, I)."""

    def __init__(self, zeros: Tensor) -> None:
        super().__init__(zeros, zeros)

    def log_prob(self, value: Tensor) -> Tensor:
        return densities.standard_normal_log_prob(value).sum(-1)

    def kl_from(self, q: DiagonalNormal, z: Tensor, by_dimension: bool = True) -> Tensor:
        """Return KL(q || p) in closed form, by row and dimension."""
        return densities.kl_to_standard_normal(q.mean, q.log_var)


class MixtureDistribution(Distribution):
    """A mixture over z. A subclass gives `log_prob`, `log_prob_up_to` and `sample_of`."""

    arg_constraints, support = {}, constraints.real_vector

    def __init__(self, log_weights: Tensor, means: Tensor) -> None:
        super().__init__(event_shape=means.shape[1:], validate_args=False)
        self.log_weights, self.means = log_weights, means

    def log_prob_up_to(self, z: Tensor) -> Tensor:
        """Return log p(z_1, ..., z_j) for each j: (..., latent) -> (..., latent)."""
        raise NotImplementedError

    def sample_of(self, components: Tensor) -> Tensor:
        """Draw a z from each of these components."""
        raise NotImplementedError

    def kl_from(self, q: DiagonalNormal, z: Tensor, by_dimension: bool = True) -> Tensor:
        """Estimate KL(q || p) from q's entropy and the draws z (samples, n, latent).

        Dimension j's share uses p(z_j | z_<j), so the shares add up to the whole. Without `by_dimension`
        the whole is returned as one column, which is cheaper.
        """
        entropy = q.entropy_by_dimension()
        if not by_dimension:
            return (-entropy.sum(-1) - self.log_prob(z).mean(0))[:, None]
        up_to = self.log_prob_up_to(z)
        return -entropy - up_to.diff(prepend=torch.zeros_like(up_to[..., :1])).mean(0)

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        shape = torch.Size(sample_shape)
        return self.sample_of(torch.multinomial(self.log_weights.exp(), shape.numel(), replacement=True).view(shape))


class GaussianMixture(MixtureDistribution):
    """sum_m w_m N(mean_m, diag var_m), from (components, latent) tensors."""

    def __init__(self, logits: Tensor, means: Tensor, log_var: Tensor) -> None:
        super().__init__(logits.log_softmax(0), means)
        self.log_var = log_var

    def log_prob(self, value: Tensor) -> Tensor:
        # Expanded into products, so that no (samples, components, latent) tensor is made; float64
        # keeps the expansion from cancelling.
        point, mean, log_var = value.double(), self.means.double(), self.log_var.double()
        precision = torch.exp(-log_var)
        constant = self.log_weights - 0.5 * (mean.square() * precision + log_var + LOG_2PI).sum(1)
        log_joint = constant + point @ (mean * precision).T - 0.5 * point.square() @ precision.T
        return log_joint.logsumexp(-1).to(value.dtype)

    def log_prob_up_to(self, z: Tensor) -> Tensor:
        by_component = densities.normal_log_prob(z[..., None, :], self.means, 0.5 * self.log_var).cumsum(-1)
        return (by_component + self.log_weights[:, None]).logsumexp(-2)

    def sample_of(self, components: Tensor) -> Tensor:
        means = self.means[components]
        return means + torch.exp(0.5 * self.log_var[components]) * torch.randn_like(means)


@PRIORS.named("standard")
class Prior(nn.Module):
    """N(0, I), and the base of the learned priors."""

    has_components: ClassVar[bool] = False
    origin: Tensor
    encode: Callable[[Tensor], Distribution]  # the model's, from the encoder's input to q(z | x)

    def __init__(self, latent_dim: int, components: int = 1, input_shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.register_buffer("origin", torch.zeros(latent_dim), persistent=False)  # follows device and dtype

    def initialize(self, features: Tensor) -> None:
        """Start from a sample of the encoder's inputs."""

    def forward(self) -> Distribution:
        return StandardNormal(self.origin)


@PRIORS.named("mixture")
class MixturePrior(Prior):
    """A mixture with free weights, means and variances."""

    has_components = True

    def __init__(self, latent_dim: int, components: int, input_shape: tuple[int, ...] = ()) -> None:
        super().__init__(latent_dim)
        self.logits = nn.Parameter(torch.zeros(components))
        self.mean = nn.Parameter(0.5 * torch.randn(components, latent_dim))
        self.log_var = nn.Parameter(torch.zeros(components, latent_dim))

    def forward(self) -> Distribution:
        return GaussianMixture(self.logits, self.mean, self.log_var)


@PRIORS.named("vamp")
class VampPrior(Prior):
    """The mean of q(z | u_m) over learned pseudo-inputs u_m (Tomczak and Welling, 2018)."""

    has_components = True

    def __init__(self, latent_dim: int, components: int, input_shape: tuple[int, ...]) -> None:
        super().__init__(latent_dim)
        self.pseudo_inputs = nn.Parameter(torch.zeros(components, *input_shape))

    def initialize(self, features: Tensor) -> None:
        self.pseudo_inputs.copy_(features[torch.randint(len(features), (len(self.pseudo_inputs),))])

    def forward(self) -> Distribution:
        if not isinstance(q := self.encode(self.pseudo_inputs), DiagonalNormal):
            raise InputError("prior=vamp needs an encoder that gives a diagonal Gaussian; use prior=mixture.")
        return GaussianMixture(q.mean.new_zeros(len(q.mean)), q.mean, q.log_var)


@PRIORS.named("conditional")
class ConditionalPrior(Prior):
    """p(z | c) = N(mu(c), diag sigma^2(c)), by a small network of the coded condition. It starts as N(0, I)."""

    def __init__(self, latent_dim: int, components: int, input_shape: tuple[int, ...]) -> None:
        super().__init__(latent_dim)
        self.network = networks.mlp([*input_shape, _HIDDEN, 2 * latent_dim], "silu")
        for weight in self.network[-1].parameters():
            nn.init.zeros_(weight)

    def forward(self, condition: Tensor) -> Distribution:  # type: ignore[override]
        return as_posterior(self.network(condition), len(condition), len(self.origin), self.origin.dtype)


def takes_condition(prior: nn.Module) -> bool:
    """Say whether a prior, such as a user's own, is called with the coded condition."""
    return _has_argument(type(prior).forward)


@lru_cache(maxsize=64)
def _has_argument(forward: Callable[..., Any]) -> bool:
    return any(each.kind <= each.POSITIONAL_OR_KEYWORD for each in [*signature(forward).parameters.values()][1:])
