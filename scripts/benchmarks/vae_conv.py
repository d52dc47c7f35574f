"""The convolutional VAE on 32 x 32 colour images, beside the same networks in Pythae.

python scripts/benchmarks/vae_conv.py
"""

import logging
import warnings
from functools import partial
from typing import Any

import harness
import numpy as np
import torch
import vae_floors as floors
import vae_peers as peers
from sklearn.datasets import load_sample_images
from sklearn.feature_extraction.image import extract_patches_2d

from lvm_lightning.core.training.fit import fit
from lvm_lightning.data.images import split_images
from lvm_lightning.data.splits.division import Holdout
from lvm_lightning.data.splits.parts import Part, Splits
from lvm_lightning.models import VAEModule
from lvm_lightning.parts.networks import default_channels

IMAGES = 6400


def patches(count: int) -> torch.Tensor:
    """Cut scikit-learn's two photographs into pieces, so that nothing has to be downloaded."""
    cut = partial(extract_patches_2d, patch_size=(32, 32), max_patches=count // 2, random_state=0)
    return torch.tensor(np.concatenate(list(map(cut, load_sample_images().images)))).permute(0, 3, 1, 2).contiguous()


def our_epochs(module: VAEModule, splits: Splits, epochs: int = 1, **trainer: Any) -> float:
    fit(module, splits, batch_size=peers.BATCH, max_epochs=epochs, review=False, **trainer)
    few = splits.train.rows[:: splits.train.size // 50]
    return (module.reconstruct(few).cpu() - few / 255).square().mean().sqrt().item()


def their_epochs(run: peers.PythaeRun, images: torch.Tensor, epochs: int = 1) -> float:
    for _ in range(epochs):
        run.epoch()
    few = images[:: len(images) // 50].to(run.trainer.device) / 255
    with torch.no_grad():
        redrawn = run.model.decoder(run.model.encoder(few).embedding).reconstruction
    return (redrawn - few).square().mean().sqrt().item()


def main() -> None:
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    harness.print_machine()
    splits = split_images("photographs", Part(images := patches(IMAGES)), VAEModule.needs, Holdout(0))
    ours, default = (VAEModule(likelihood=name, lr=peers.LR) for name in ("gaussian", "discretized"))
    pythae = peers.PythaeRun(images / 255, *peers.conv_layers(default_channels(32, 32)), "mse")
    our_epochs(ours, splits), our_epochs(default, splits), pythae.epoch()  # untimed: they also load libraries
    contenders = {
        "lvm_lightning, gaussian": partial(our_epochs, ours, splits),
        "floor": floors.conv_epoch(ours, partial(ours.objective, images[: peers.BATCH]), IMAGES // peers.BATCH),
        "Pythae, squared error": partial(their_epochs, pythae, images),
        "lvm_lightning, discretized": partial(our_epochs, default, splits),
    }
    harness.print_table(f"One epoch of {IMAGES:,} images", harness.in_turns(contenders, 3), "RMSE of a reconstruction")


if __name__ == "__main__":
    main()
