"""A ladder VAE (Sønderby et al., 2016): two levels of z, whose posterior corrects the prior's own way down.

python ladder.py [epochs]
"""

import sys

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.distributions import Distribution, Independent, Normal

from lvm_lightning import VAE
from lvm_lightning.distributions import Levels

TOP, BOTTOM = 4, 8


def gaussian(mean: Tensor, log_var: Tensor) -> Distribution:
    return Independent(Normal(mean, torch.exp(0.5 * log_var)), 1)


class TopDown(nn.Module):
    """p(top) p(bottom | top)."""

    def __init__(self) -> None:
        super().__init__()
        self.down = nn.Sequential(nn.Linear(TOP, 64), nn.SiLU(), nn.Linear(64, 2 * BOTTOM))
        self.zeros = nn.Buffer(torch.zeros(TOP))

    def forward(self) -> Distribution:
        return Levels(gaussian(self.zeros, self.zeros), lambda top: gaussian(*self.down(top).chunk(2, -1)))


class Ladder(nn.Module):
    """q(top | x) q(bottom | top, x). The second weighs the prior's guess and the picture's by their precisions."""

    def __init__(self, prior: TopDown, pixels: int, width: int = 128) -> None:
        super().__init__()
        self.prior = prior
        self.lower = nn.Sequential(
            nn.Flatten(), nn.Linear(pixels, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()
        )
        self.to_bottom = nn.Linear(width, 2 * BOTTOM)
        self.to_top = nn.Sequential(nn.Linear(width, 64), nn.SiLU(), nn.Linear(64, 2 * TOP))

    def forward(self, x: Tensor) -> Distribution:
        mean, log_var = self.to_bottom(features := self.lower(x)).chunk(2, -1)

        def bottom(top: Tensor) -> Distribution:
            prior_mean, prior_log_var = self.prior.down(top).chunk(2, -1)
            share = torch.sigmoid(prior_log_var - log_var)  # of the picture's guess
            return gaussian(prior_mean.lerp(mean, share), -torch.logaddexp(-log_var, -prior_log_var))

        return Levels(gaussian(*self.to_top(features).chunk(2, -1)), bottom)


if __name__ == "__main__":
    torch.manual_seed(0)
    images = torch.tensor(load_digits().images / 16)[torch.randperm(1797)]
    epochs, prior = int(sys.argv[1]) if sys.argv[1:] else 300, TopDown()
    for name, parts in {"one level": {}, "ladder": {"encoder": Ladder(prior, 64), "prior": prior}}.items():
        model = VAE(TOP + BOTTOM, **parts, warmup_epochs=min(20, epochs - 1), max_epochs=epochs, random_state=0).fit(
            images[300:]
        )
        print(f"{name}: test log-likelihood {model.score(images[:300]):.2f}")
