"""The convolutional VAE on 32 x 32 colour images, beside the same networks in Pythae.

python scripts/benchmarks/vae_conv.py
"""

import logging
import warnings
from functools import partial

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


def patches() -> torch.Tensor:
    """Cut scikit-learn's two photographs into pieces, so that nothing has to be downloaded."""
    cut = partial(extract_patches_2d, patch_size=(32, 32), max_patches=IMAGES // 2, random_state=0)
    return torch.tensor(np.concatenate(list(map(cut, load_sample_images().images)))).permute(0, 3, 1, 2).contiguous()


def our_epoch(module: VAEModule, splits: Splits) -> float:
    fit(module, splits, batch_size=peers.BATCH, max_epochs=1, review=False)
    return (module.reconstruct(few := splits.train.rows[:: IMAGES // 50]) - few / 255).square().mean().sqrt().item()


def their_epoch(run: peers.PythaeRun, images: torch.Tensor) -> float:
    run.epoch()
    with torch.no_grad():
        redrawn = run.model.decoder(run.model.encoder(few := images[:: IMAGES // 50] / 255).embedding).reconstruction
    return (redrawn - few).square().mean().sqrt().item()


def main() -> None:
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    harness.print_machine()
    splits = split_images("photographs", Part(images := patches()), VAEModule.needs, Holdout(0))
    ours, default = (VAEModule(likelihood=name, lr=peers.LR) for name in ("gaussian", "discretized"))
    pythae = peers.PythaeRun(images / 255, *peers.conv_layers(default_channels(32, 32)), "mse")
    our_epoch(ours, splits), our_epoch(default, splits), pythae.epoch()  # untimed: they also load libraries
    contenders = {
        "lvm_lightning, gaussian": partial(our_epoch, ours, splits),
        "floor": floors.conv_epoch(ours, partial(ours.objective, images[: peers.BATCH]), IMAGES // peers.BATCH),
        "Pythae, squared error": partial(their_epoch, pythae, images),
        "lvm_lightning, discretized": partial(our_epoch, default, splits),
    }
    harness.print_table(f"One epoch of {IMAGES:,} images", harness.in_turns(contenders, 3), "RMSE of a reconstruction")


if __name__ == "__main__":
    main()
