"""Priors p(z) over the latent space."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from lvm_lightning._registry import Registry
from lvm_lightning.functional import densities
from lvm_lightning.functional.densities import LOG_2PI

Encode = Callable[[Tensor], tuple[Tensor, Tensor]]

# Each is built from (latent_dim, the number of components, the shape of the encoder's input).
PRIORS: Registry[type["Prior"]] = Registry("prior")


class StandardNormal:
    """N(0, I)."""

    def __init__(self, latent_dim: int, like: Tensor) -> None:
        self.latent_dim, self.like = latent_dim, like

    def log_prob(self, z: Tensor) -> Tensor:
        return densities.standard_normal_log_prob(z).sum(-1)

    def kl(self, mean: Tensor, log_var: Tensor, z: Tensor, by_dimension: bool = True) -> Tensor:
        """Return KL(q || p) in closed form, by row and dimension."""
        return densities.kl_to_standard_normal(mean, log_var)

    def sample(self, n: int) -> Tensor:
        return torch.randn(n, self.latent_dim, dtype=self.like.dtype, device=self.like.device)


class GaussianMixture:
    """sum_m w_m N(mean_m, diag var_m), from (components, latent) tensors."""

    def __init__(self, logits: Tensor, mean: Tensor, log_var: Tensor) -> None:
        self.log_weights, self.mean, self.log_var = logits.log_softmax(0), mean, log_var

    def log_prob(self, z: Tensor) -> Tensor:
        # Expanded into products, so that no (samples, components, latent) tensor is made; float64
        # keeps the expansion from cancelling.
        point, mean, log_var = z.double(), self.mean.double(), self.log_var.double()
        precision = torch.exp(-log_var)
        constant = self.log_weights - 0.5 * (mean.square() * precision + log_var + LOG_2PI).sum(1)
        log_joint = constant + point @ (mean * precision).T - 0.5 * point.square() @ precision.T
        return log_joint.logsumexp(-1).to(z.dtype)

    def kl(self, mean: Tensor, log_var: Tensor, z: Tensor, by_dimension: bool = True) -> Tensor:
        """Estimate KL(q || p) from q's entropy and the draws z (samples, n, latent).

        Dimension j's share uses p(z_j | z_<j), so the shares add up to the whole. Without `by_dimension`
        the whole is returned as one column, which is cheaper.
        """
        entropy = 0.5 * (log_var + LOG_2PI + 1)
        if not by_dimension:
            return (-entropy.sum(-1) - self.log_prob(z).mean(0))[:, None]
        by_component = densities.normal_log_prob(z[..., None, :], self.mean, 0.5 * self.log_var).cumsum(-1)
        up_to = (by_component + self.log_weights[:, None]).logsumexp(-2)
        return -entropy - up_to.diff(prepend=torch.zeros_like(up_to[..., :1])).mean(0)

    def sample(self, n: int) -> Tensor:
        chosen = torch.multinomial(self.log_weights.exp(), n, replacement=True)
        return self.mean[chosen] + torch.exp(0.5 * self.log_var[chosen]) * torch.randn_like(self.mean[chosen])


Distribution = StandardNormal | GaussianMixture


@PRIORS.named("standard")
class Prior(nn.Module):
    """N(0, I), and the base of the learned priors. Calling one gives its current distribution."""

    anchor: Tensor

    def __init__(self, latent_dim: int, components: int = 1, input_shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.latent_dim = latent_dim
        self.register_buffer("anchor", torch.zeros(0), persistent=False)  # follows device and dtype

    def initialize(self, features: Tensor) -> None:
        """Start from a sample of the encoder's inputs."""

    def forward(self, encode: Encode) -> Distribution:
        return StandardNormal(self.latent_dim, self.anchor)


@PRIORS.named("mixture")
class MixturePrior(Prior):
    """A mixture with free weights, means and variances."""

    def __init__(self, latent_dim: int, components: int, input_shape: tuple[int, ...] = ()) -> None:
        super().__init__(latent_dim)
        self.logits = nn.Parameter(torch.zeros(components))
        self.mean = nn.Parameter(0.5 * torch.randn(components, latent_dim))
        self.log_var = nn.Parameter(torch.zeros(components, latent_dim))

    def forward(self, encode: Encode) -> Distribution:
        return GaussianMixture(self.logits, self.mean, self.log_var)


@PRIORS.named("vamp")
class VampPrior(Prior):
    """The mean of q(z | u_m) over learned pseudo-inputs u_m (Tomczak and Welling, 2018)."""

    def __init__(self, latent_dim: int, components: int, input_shape: tuple[int, ...]) -> None:
        super().__init__(latent_dim)
        self.pseudo_inputs = nn.Parameter(torch.zeros(components, *input_shape))

    def initialize(self, features: Tensor) -> None:
        self.pseudo_inputs.copy_(features[torch.randint(len(features), (len(self.pseudo_inputs),))])

    def forward(self, encode: Encode) -> Distribution:
        mean, log_var = encode(self.pseudo_inputs)
        return GaussianMixture(mean.new_zeros(len(mean)), mean, log_var)
