"""A posterior that is a normalizing flow: affine couplings of a Gaussian, conditioned on the row.

Separate clusters must share a Gaussian prior's space, and a flow can take the shape of its cluster's share.

python flow.py [epochs]
lvm-train --config-dir configs experiment=flow
"""

import sys

import torch
from sklearn.datasets import make_blobs
from torch import Tensor, nn
from torch.distributions import Distribution, Independent, Normal, Transform, TransformedDistribution, constraints

from lvm_lightning import VAE


class Coupling(Transform):
    """Scales and shifts the dimensions that `kept` leaves out, by amounts that depend on the others and on the row."""

    domain = codomain = constraints.real_vector
    bijective = True

    def __init__(self, network: nn.Module, kept: Tensor, context: Tensor) -> None:
        super().__init__(cache_size=1)
        self.network, self.kept, self.context = network, kept, context

    def shift_and_log_scale(self, z: Tensor) -> tuple[Tensor, Tensor]:
        inputs = torch.cat([z * self.kept, self.context.expand(*z.shape[:-1], -1)], -1)
        shift, raw = self.network(inputs).chunk(2, -1)
        return shift * ~self.kept, raw.tanh() * ~self.kept

    def _call(self, z: Tensor) -> Tensor:
        shift, log_scale = self.shift_and_log_scale(z)
        return z * log_scale.exp() + shift

    def _inverse(self, z: Tensor) -> Tensor:
        shift, log_scale = self.shift_and_log_scale(z)
        return (z - shift) / log_scale.exp()

    def log_abs_det_jacobian(self, before: Tensor, after: Tensor) -> Tensor:
        return self.shift_and_log_scale(before)[1].sum(-1)


class FlowEncoder(nn.Module):
    def __init__(self, n_inputs: int, latent_dim: int, couplings: int = 4, width: int = 64) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Flatten(), nn.Linear(n_inputs, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()
        )
        self.head = nn.Linear(width, 2 * latent_dim)
        self.steps = nn.ModuleList(
            nn.Sequential(nn.Linear(latent_dim + width, 64), nn.SiLU(), nn.Linear(64, 2 * latent_dim))
            for _ in range(couplings)
        )

    def forward(self, x: Tensor) -> Distribution:
        context = self.body(x)
        mean, log_std = self.head(context).chunk(2, -1)
        places = torch.arange(mean.shape[1], device=x.device)
        flow = [Coupling(step, places % 2 == j % 2, context) for j, step in enumerate(self.steps)]
        return TransformedDistribution(Independent(Normal(mean, log_std.exp()), 1), flow)


if __name__ == "__main__":
    torch.manual_seed(0)
    test, train = torch.tensor(make_blobs(4000, centers=8, cluster_std=0.3, random_state=0)[0]).tensor_split([1000])
    epochs = int(sys.argv[1]) if sys.argv[1:] else 100
    # A table's encoder sees each standardized cell, and a flag for each gap.
    for name, encoder in {"Gaussian posterior": None, "flow posterior": FlowEncoder(4, 2)}.items():
        model = VAE(2, encoder=encoder, max_epochs=epochs, random_state=0).fit(train)
        with torch.no_grad():
            elbo, score = model.module_.elbo(test).mean(), model.score(test)
        print(f"{name}: test ELBO {elbo:.2f}, log-likelihood {score:.2f}")
