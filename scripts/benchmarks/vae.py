"""A 784-400-20 VAE on Fashion-MNIST at batch 128, beside Pythae and the usual Lightning module.

python scripts/benchmarks/vae.py <folder with the four .gz files>
"""

import argparse
import logging
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import harness
import lightning
import torch
import vae_floors as floors
import vae_peers as peers

from lvm_lightning.core.training.fit import fit
from lvm_lightning.data.images import torchvision_images
from lvm_lightning.data.splits.parts import Splits
from lvm_lightning.models import VAEModule


def load(root: str) -> Splits:
    return torchvision_images(VAEModule.needs, name="fashion_mnist", root=root, val_fraction=0)


def our_module(**options: Any) -> VAEModule:
    return VAEModule(
        likelihood="bernoulli",
        latent_dim=peers.LATENT,
        hidden=[peers.HIDDEN],
        activation="relu",
        lr=peers.LR,
        **options,
    )


def our_epochs(module: VAEModule, splits: Splits, epochs: int, **trainer: Any) -> float:
    fit(module, splits, batch_size=peers.BATCH, max_epochs=epochs, **trainer)
    return module.history["train/elbo"][-1]


def usual_epochs(module: peers.UsualVAE, loader: Any, epochs: int, accelerator: str) -> float:
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        max_epochs=epochs, accelerator=accelerator, devices=1, enable_model_summary=False, **quiet
    )
    trainer.fit(module, loader)
    return -trainer.callback_metrics["loss"].item()


def compare(splits: Splits, rounds: int) -> None:
    images = splits.train.rows
    ours = our_module()
    pythae = peers.PythaeRun(torch.bernoulli(images / 255), peers.encoder_layers(), peers.decoder_layers(), "bce")
    contenders: dict[str, Callable[[], float]] = {
        "lvm_lightning, float32": partial(our_epochs, ours, splits, 1),
        "floor": floors.mlp_epoch(len(images), peers.BATCH, 784, peers.HIDDEN),
        "Pythae": pythae.epoch,
        "usual Lightning, DataLoader": partial(
            usual_epochs, peers.UsualVAE(), peers.torchvision_loader(images), 1, "cpu"
        ),
    }
    if torch.cpu._is_avx512_bf16_supported():
        contenders["lvm_lightning, bf16"] = partial(our_epochs, our_module(), splits, 1, precision="bf16-mixed")
    else:
        print("This CPU has no bfloat16 instructions, so bf16 is not timed.")
    harness.in_turns(contenders, 1)  # untimed: the first epoch of each also loads its libraries
    harness.print_table("One epoch of 60,000 images", harness.in_turns(contenders, rounds), "last training ELBO")

    # The same weights and images on both sides, so that the two estimates must agree.
    first, last = ours.encoder[2], ours.encoder[4]
    with torch.no_grad():
        theirs = pythae.model.encoder.layers
        theirs[1].load_state_dict({"weight": first.weight, "bias": first(-ours.encoder[0].mean.flatten()[None])[0]})
        theirs[3].load_state_dict(last.state_dict())
        pythae.model.decoder.layers.load_state_dict(ours.decoder.state_dict())
    test = torch.bernoulli(splits.parts["test"].rows[:2000] / 255)
    scorers = {
        "lvm_lightning": lambda: ours.log_likelihood(test).mean().item(),
        "floor": floors.mlp_scores(len(test) * ours.eval_samples, 784, peers.HIDDEN),
        "Pythae": partial(pythae.log_likelihood, test, ours.eval_samples),
    }
    harness.print_table("2,000 test images, 200 importance samples", harness.in_turns(scorers, 3), "log-likelihood")


def peak_memory(root: str) -> float:
    splits, module = load(root), our_module(eval_samples=5000)
    our_epochs(module, splits, 1)
    module.log_likelihood(splits.parts["test"].rows[:200])
    return harness.memory_mb()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    harness.print_machine()
    compare(load(arguments.root), arguments.rounds)
    peak = harness.in_fresh_process(peak_memory, arguments.root)
    print(f"\nPeak memory of an epoch and of scoring with 5,000 samples: {peak:,.0f} MB")


if __name__ == "__main__":
    main()
