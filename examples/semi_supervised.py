"""A model of one's own: the semi-supervised VAE M2 (Kingma et al., 2014), on digits of which 50 have a label.

python semi_supervised.py [epochs]
lvm-train --config-dir configs experiment=semi_supervised
"""

import math
import sys

import lightning
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence
from torch.utils.data import TensorDataset

from lvm_lightning.models import GradientModule


def mlp(n_inputs: int, n_outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(n_inputs, 128), nn.SiLU(), nn.Linear(128, n_outputs))


class M2(GradientModule):
    """y is uniform, z ~ N(0, I) and x ~ N(decoder(y, z), 0.2^2 I), with q(y | x) q(z | x, y). Label -1 is unknown."""

    whole_batches = True
    log_likelihood_measure = "density"

    def __init__(self, latent_dim: int = 3, alpha: float = 300.0, generative: bool = True, lr: float = 3e-3) -> None:
        super().__init__(lr=lr, patience=None)
        self.latent_dim, self.alpha, self.generative = latent_dim, alpha, generative

    def build(self, shape: tuple[int, ...]) -> None:
        width, size = math.prod(shape), self.latent_dim
        self.classifier, self.encoder, self.decoder = mlp(width, 10), mlp(width + 10, 2 * size), mlp(size + 10, width)

    def bounds(self, x: Tensor) -> Tensor:
        """Return the ELBO of log p(x, y) for each row and each class: (n, 10)."""
        x, classes = x.flatten(1)[:, None].expand(-1, 10, -1), torch.eye(10, device=x.device).expand(len(x), -1, -1)
        mean, log_std = self.encoder(torch.cat([x, classes], 2)).chunk(2, 2)
        q = Normal(mean, log_std.exp())
        p = Normal(self.decoder(torch.cat([q.rsample(), classes], 2)), 0.2)
        return p.log_prob(x).sum(2) - kl_divergence(q, Normal(0, 1)).sum(2) - math.log(10)

    def log_likelihood(self, x: Tensor) -> Tensor:
        return self.bounds(x).logsumexp(1)

    def objective(self, batch: list[Tensor]) -> dict[str, Tensor]:
        x, y = batch
        log_q, bounds, label = self.classifier(x.flatten(1)).log_softmax(1), self.bounds(x), y.clamp(min=0)[:, None]
        elbo = torch.where(y >= 0, bounds.gather(1, label)[:, 0], (log_q.exp() * (bounds - log_q)).sum(1))
        objective = self.generative * elbo + self.alpha * (y >= 0) * log_q.gather(1, label)[:, 0]
        return {"objective": objective, "elbo": elbo, "accuracy": log_q.argmax(1) == y}


def few_labels(labels: int = 50, batch_size: int = 100) -> lightning.LightningDataModule:
    digits, order = load_digits(), torch.randperm(1797, generator=torch.Generator().manual_seed(0))
    x, y = torch.tensor(digits.images[:, None] / 16).float()[order], torch.tensor(digits.target)[order]
    is_known = nn.functional.one_hot(y[300:]).cumsum(0).gather(1, y[300:, None])[:, 0] <= labels // 10
    train, val = TensorDataset(x[300:], y[300:].where(is_known, -1)), TensorDataset(x[:300], y[:300])
    return lightning.LightningDataModule.from_datasets(train, val, batch_size=batch_size)


if __name__ == "__main__":
    for name, generative in {"the classifier alone": False, "M2": True}.items():
        torch.manual_seed(0)
        trainer = lightning.Trainer(max_epochs=int(sys.argv[1]) if sys.argv[1:] else 150, devices=1, barebones=True)
        trainer.fit(model := M2(generative=generative), few_labels())
        print(f"{name}: held-out accuracy {model.history['val/accuracy'][-1]:.3f}")
