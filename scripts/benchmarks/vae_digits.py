"""What a run adds to its steps: `train.py model=vae`, with live TensorBoard, beside as many steps in a bare loop.

python scripts/benchmarks/vae_digits.py
"""

import contextlib
import io
import statistics
import tempfile
import time
from pathlib import Path

import harness
import torch
from hydra import compose, initialize_config_dir

from lvm_lightning.cli.assembly import data_from
from lvm_lightning.cli.hydra_app import CONFIGS, plain
from lvm_lightning.cli.run import train
from lvm_lightning.core.training.private_api import bypass_adam_checks
from lvm_lightning.models import VAEModule


def whole_fit(settings: dict) -> tuple[float, VAEModule]:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        return train(settings, Path(folder))["fit_seconds"], VAEModule.load_from_checkpoint(f"{folder}/model.ckpt")


def bare_loop(module: VAEModule, rows: torch.Tensor, bypasses_checks: bool) -> float:
    """The same number of epochs, without validation, checkpoints, logs or Lightning."""
    optimizer, started = torch.optim.Adam(module.train().parameters(), lr=module.lr, fused=True), time.perf_counter()
    if bypasses_checks:
        bypass_adam_checks(optimizer)
    for _ in module.history["train/elbo"]:
        for batch in rows[torch.randperm(len(rows))].split(128):
            optimizer.zero_grad()
            (-module.objective(batch)["objective"]).backward()
            optimizer.step()
    return time.perf_counter() - started


def main() -> None:
    harness.print_machine()
    with initialize_config_dir(CONFIGS, version_base="1.3"):
        settings = plain(compose("train", ["model=vae", "model.likelihood=gaussian", "trainer=cpu"]))
    rounds = []
    for _ in range(3):
        seconds, module = whole_fit(settings)
        rows = data_from(settings["data"], module)[0].train.rows
        rounds.append((seconds, bare_loop(module, rows, False), bare_loop(module, rows, True)))
    names, epochs = ("the fit", "floor, with torch's fused Adam", "floor, with our step"), len(module.history["lr"])
    medians = [(statistics.median(own), epochs) for own in zip(*rounds, strict=True)]
    harness.print_table("The default VAE on the digits", dict(zip(names, medians, strict=True)), "epochs")


if __name__ == "__main__":
    main()
