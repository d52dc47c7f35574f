"""A network trained through the Kalman likelihood: demand is a wandering level, an effect of temperature, and noise.

python kalman_network.py [epochs]

The level is integrated out exactly, so the network learns the effect although it never sees it alone.
"""

import sys

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lvm_lightning.functional import kalman_log_likelihood
from lvm_lightning.models import GradientModule


class LevelAndEffect(GradientModule):
    """A row is a whole series (steps, 2) of temperature and demand."""

    log_likelihood_kind = "exact"

    def __init__(self, effect: nn.Module) -> None:
        super().__init__(lr=0.03)
        self.effect, self.log_variances = effect, nn.Parameter(torch.zeros(2))

    def log_likelihood(self, series: Tensor) -> Tensor:
        temperature, demand = series.split(1, 2)
        (of_level, of_noise), one = self.log_variances.exp().split(1), series.new_ones(1, 1)
        left = demand - self.effect(temperature)
        return kalman_log_likelihood(left, one, of_level, one, of_noise, initial_covariance=25 * one)

    def objective(self, series: Tensor) -> Tensor:
        return self.log_likelihood(series)


def simulate(count: int, steps: int = 100) -> Tensor:
    """Simulate series in which heating and cooling both raise demand. A tenth of the readings is missing."""
    temperature = (torch.arange(steps) / 8 + 6 * torch.rand(count, 1)).sin() + 0.5 * torch.randn(count, steps)
    level = 5 * torch.randn(count, 1) + 0.2 * torch.randn(count, steps).cumsum(1)
    effect = 2 * (-0.3 - temperature).relu() + 3 * (temperature - 0.5).relu()
    demand = (level + effect + 0.3 * torch.randn(count, steps)).masked_fill(torch.rand(count, steps) < 0.1, torch.nan)
    return torch.stack([temperature, demand], 2)


if __name__ == "__main__":
    torch.manual_seed(0)
    train, test = simulate(64), simulate(64)
    network = nn.Sequential(nn.Linear(1, 32), nn.SiLU(), nn.Linear(32, 1))
    for name, effect in {"a linear effect": nn.Linear(1, 1), "a network": network}.items():
        trainer = lightning.Trainer(max_epochs=int(sys.argv[1]) if sys.argv[1:] else 100, devices=1, barebones=True)
        trainer.fit(model := LevelAndEffect(effect), DataLoader(train, 16, shuffle=True))
        score = model.log_likelihood(test).sum() / test[..., 1].isfinite().sum()
        print(f"{name}: test log-likelihood {score:.3f} nats per reading")
