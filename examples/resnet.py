"""A residual encoder, and a data module that augments patches of two photographs. The config joins them.

lvm-train --config-dir configs -m experiment=resnet,plain_patches hydra.sweep.dir=patches
lvm-compare patches
"""

from collections.abc import Callable

import lightning
import torch
from sklearn.datasets import load_sample_images
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        layers = [nn.SiLU(), nn.Conv2d(channels, channels, 3, padding=1), nn.GroupNorm(4, channels)]
        self.layers = nn.Sequential(*layers, nn.SiLU(), nn.Conv2d(channels, channels, 1))

    def forward(self, x: Tensor) -> Tensor:
        return x + 0.1 * self.layers(x)


class ResNetEncoder(nn.Module):
    """Takes images (n, 3, 8, 8), and gives the means and log variances of q(z | x)."""

    def __init__(self, latent_dim: int, channels: int = 16) -> None:
        super().__init__()
        stem, halving = nn.Conv2d(3, channels, 3, padding=1), nn.Conv2d(channels, channels, 2, stride=2)
        self.body = nn.Sequential(stem, Residual(channels), halving, Residual(channels), nn.Flatten())
        self.mean, self.log_var = nn.Linear(16 * channels, latent_dim), nn.Linear(16 * channels, latent_dim)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.body(4 * (images - 0.5))
        return self.mean(features), self.log_var(features) - 4  # a narrow q at first lets the decoder learn to use z


class Patches(Dataset):
    def __init__(self, images: Tensor, photographs: Tensor, transform: Callable | None = None) -> None:
        self.images, self.photographs, self.transform = images, photographs, transform or nn.Identity()

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {"image": self.transform(self.images[index]), "label": self.photographs[index]}


class PatchData(lightning.LightningDataModule):
    """Patches of 8 x 8 pixels that do not overlap, from scikit-learn's two photographs."""

    def __init__(self, transform: Callable | None = None, train_size: int = 300, batch_size: int = 50) -> None:
        super().__init__()
        self.transform, self.train_size, self.batch_size = transform, train_size, batch_size

    def setup(self, stage: str) -> None:
        photographs = torch.stack([torch.tensor(image) for image in load_sample_images().images])
        patches = photographs.unfold(1, 8, 8).unfold(2, 8, 8).flatten(0, 2)
        sources = torch.arange(len(patches)) // (len(patches) // 2)
        val, test, train = torch.randperm(len(patches))[: 1000 + self.train_size].tensor_split([500, 1000])
        self.train = Patches(patches[train], sources[train], self.transform)
        self.val, self.test = (Patches(patches[part], sources[part]) for part in (val, test))

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.train, self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.val, 500)

    def test_dataloader(self) -> DataLoader:
        return DataLoader(self.test, 500)
