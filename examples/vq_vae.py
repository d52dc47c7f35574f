"""A VQ-VAE (van den Oord et al., 2017) as a model of one's own, and the estimator that follows from it.

python vq_vae.py [epochs]
"""

import sys

import numpy as np
import torch
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits
from torch import Tensor, nn

from lvm_lightning import estimator_for
from lvm_lightning.models import GradientModule


class VQVAE(GradientModule):
    """A picture becomes a few `codes`, each the nearest of the codebook's `entries`."""

    def __init__(self, codes: int = 4, entries: int = 16, size: int = 4, commitment: float = 0.25) -> None:
        super().__init__(lr=3e-3)
        self.commitment, self.latent_dim = commitment, codes * size
        self.codebook = nn.Parameter(torch.zeros(codes, entries, size))

    def build(self, shape: tuple[int, ...]) -> None:
        pixels, latent = int(np.prod(shape)), self.latent_dim
        self.encoder = nn.Sequential(nn.Flatten(), nn.Linear(pixels, 128), nn.SiLU(), nn.Linear(128, latent))
        self.decoder = nn.Sequential(nn.Linear(latent, 128), nn.SiLU(), nn.Linear(128, pixels), nn.Unflatten(1, shape))

    def initialize(self, rows: Tensor) -> None:
        """Each entry starts at some picture's vector, so that all of them are used."""
        self.codebook.copy_(self.vectors(rows[torch.randint(len(rows), self.codebook.shape[1:2])]).transpose(0, 1))

    def vectors(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(self.encoder(x).unflatten(1, (len(self.codebook), -1)), dim=2)

    def nearest(self, vectors: Tensor) -> Tensor:
        chosen = (vectors[:, :, None] - self.codebook).square().sum(3).argmin(2)
        return self.codebook[range(len(self.codebook)), chosen]

    def objective(self, x: Tensor) -> dict[str, Tensor]:
        z = self.nearest(vectors := self.vectors(x))
        error = (self.decode((vectors + (z - vectors).detach()).flatten(1)) - x).square().flatten(1).sum(1)
        apart = (z - vectors.detach()).square() + self.commitment * (vectors - z.detach()).square()
        return {"objective": -error - apart.sum((1, 2)), "squared_error": error}

    def embed(self, x: Tensor) -> Tensor:
        return self.nearest(self.vectors(x)).flatten(1)

    def decode(self, z: Tensor) -> Tensor:
        return self.decoder(z)

    def reconstruct(self, x: Tensor) -> Tensor:
        return self.decode(self.embed(x))


if __name__ == "__main__":
    test, train = np.split(np.random.default_rng(0).permutation(load_digits().images / 16), [300])
    model = estimator_for(VQVAE)(max_epochs=int(sys.argv[1]) if sys.argv[1:] else 300, random_state=0).fit(train)
    clusters = KMeans(64, random_state=0).fit(train.reshape(-1, 64))  # as many centres as the codebook has entries
    centres = clusters.cluster_centers_[clusters.predict(test.reshape(-1, 64))].reshape(test.shape)
    for name, copies in {"k-means": centres, "VQ-VAE": model.reconstruct(test)}.items():
        print(f"{name}: test RMSE {np.sqrt(np.mean((copies - test) ** 2)):.3f}")
