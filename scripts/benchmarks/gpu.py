"""The VAEs beside Pythae and the Gaussian processes beside GPyTorch, all on one CUDA device.

python scripts/benchmarks/gpu.py <folder with Fashion-MNIST's four .gz files and diamonds.parquet> [part ...]
"""

import argparse
import logging
import warnings
from functools import partial
from pathlib import Path

import gp
import gp_parts
import harness
import numpy as np
import torch
import vae
import vae_conv
import vae_peers as peers

from lvm_lightning import GPRegressor
from lvm_lightning.data.batches import Batches
from lvm_lightning.data.images import split_images
from lvm_lightning.data.splits.division import Holdout
from lvm_lightning.data.splits.parts import Part
from lvm_lightning.models import VAEModule
from lvm_lightning.parts.networks import default_channels

EPOCHS, ROUNDS = 3, 3


def compare(title: str, contenders: dict, answer: str, rounds: int = ROUNDS) -> None:
    """Each contender ends by reading its answer, which waits for the device."""
    harness.print_table(title, harness.in_turns(contenders, rounds), answer)


def pythae_epochs(run: peers.PythaeRun) -> float:
    return [run.epoch() for _ in range(EPOCHS)][-1]


def dense(folder: Path) -> None:
    splits = vae.load(str(folder))
    images = splits.train.rows / 255
    pythae = peers.PythaeRun(torch.bernoulli(images), peers.encoder_layers(), peers.decoder_layers(), "bce", "cuda")
    tensors = Batches(Part(images.cuda()), splits.schema, peers.BATCH, shuffle=True)
    ours = partial(vae.our_epochs, splits=splits, epochs=EPOCHS, accelerator="cuda", seed=0)
    contenders = {
        "lvm_lightning": partial(ours, vae.our_module()),
        "with cuda_graph=false": partial(ours, vae.our_module(cuda_graph=False)),
        "Pythae": partial(pythae_epochs, pythae),
        "usual Lightning, tensors": partial(vae.usual_epochs, peers.UsualVAE(), tensors, EPOCHS, "cuda"),
    }
    compare(f"{EPOCHS} epochs of a 784-400-20 VAE on 60,000 images", contenders, "last training ELBO")


def conv(folder: Path) -> None:
    images = vae_conv.patches(25_600)
    splits = split_images("photographs", Part(images), VAEModule.needs, Holdout(0))
    pythae = peers.PythaeRun(images / 255, *peers.conv_layers(default_channels(32, 32)), "mse", "cuda")
    ours = partial(vae_conv.our_epochs, splits=splits, epochs=EPOCHS, accelerator="cuda", seed=0)
    contenders = {
        "lvm_lightning, gaussian": partial(ours, VAEModule(likelihood="gaussian", lr=peers.LR)),
        "Pythae, squared error": partial(vae_conv.their_epochs, pythae, images, EPOCHS),
        "lvm_lightning, discretized": partial(ours, VAEModule(likelihood="discretized", lr=peers.LR)),
    }
    compare(f"{EPOCHS} convolutional epochs of {len(images):,} images", contenders, "RMSE of a reconstruction")


def exact(folder: Path) -> None:
    x = np.random.default_rng(0).normal(size=(20_000, 8))
    steps = {"lvm_lightning": gp.ours, "GPyTorch": gp.gpytorch_step}
    steps = {name: make(x, np.sin(x).sum(1), "cuda") for name, make in steps.items()}
    compare("The marginal likelihood with its gradient, 20,000 rows", steps, "value", 5)


def sparse(folder: Path) -> None:
    x, y, n = gp_parts.diamonds(folder)
    contenders = {
        "lvm_lightning": lambda: gp_parts.rmse(
            GPRegressor(inducing=512, accelerator="cuda").fit(x[:n], y[:n]).predict(x[n:]), y[n:]
        ),
        "GPyTorch's SVGP, 30 epochs": lambda: gp_parts.svgp(x, y, n, 30, "cuda")[0],
    }
    compare(f"A fit of {n:,} diamonds through 512 inducing inputs", contenders, "test RMSE", 1)


def main() -> None:
    parts = {part.__name__: part for part in (dense, conv, exact, sparse)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    options = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    harness.print_machine()
    GPRegressor(accelerator="cuda").fit(np.arange(5.0)[:, None], np.arange(5.0))  # so that no timing starts CUDA
    for name in options.parts or parts:
        parts[name](options.folder)


if __name__ == "__main__":
    main()
