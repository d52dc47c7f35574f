"""Whole runs at one size and at ten times that: `python scripts/benchmarks/growth.py`.

Each run reads its file, fits, scores and writes its report. Time and peak memory leave out the imports. The networks
train for five epochs and the iterative fits for a set number of steps at most, so that both sizes do the same work.
"""

import argparse
import contextlib
import io
import multiprocessing
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

import harness
import numpy as np
import pandas as pd
from hydra import compose, initialize_config_dir
from PIL import Image

from lvm_lightning.cli.hydra_app import CONFIGS, plain
from lvm_lightning.cli.run import train
from lvm_lightning.errors import InputError

EPOCHS, SIZE, STEPS = "trainer.max_epochs=5", "model.latent_dim=3", "model.max_iter=20"
MODELS = {
    "vae": [SIZE, EPOCHS],
    "pca": [SIZE],
    "ppca": [SIZE],
    "fa": [SIZE],
    "amortized_ppca": [SIZE, EPOCHS],
    "amortized_fa": [SIZE, EPOCHS],
    "bayesian_pca": [STEPS],
    "dp_mixture": ["model.covariance=diagonal", STEPS],
    "finite_mixture": ["model.covariance=diagonal", STEPS],
    "kde": [],
    "kalman": [SIZE, STEPS],
    "bayesian_linear": ["data.target=y"],
    "knn": ["data.target=class"],
    "gp": ["data.target=y", STEPS],
    "gp_classifier": ["data.target=class", STEPS],
}
SHAPES = {"rows": [(10_000, 20), (100_000, 20)], "columns": [(200, 2000), (200, 20_000)], "images": [1000, 10_000]}
SHAPES |= {"levels": [200, 2000], "regressors": [20, 200], "targets": [10, 100]}
FURTHER = {  # the one model that each of those is for
    "levels": {"finite_mixture": ["model.n_components=3", STEPS]},
    "regressors": {"kalman": ["model.structure=local_level", STEPS]},
    "targets": {"gp": ["model.inducing=100", "model.max_iter=2", "model.restarts=0"]},
}
EXACT_GP_ROWS = [(200, 20), (2000, 20)]


def write_table(folder: Path, rows: int, columns: int) -> list[str]:
    if not (path := folder / f"{rows}x{columns}.parquet").exists():
        generator = np.random.default_rng(0)
        z = generator.normal(size=(rows, 3)) + 4 * generator.integers(2, size=(rows, 1))
        x = z @ generator.normal(size=(3, columns - 1)) + generator.normal(size=(rows, columns - 1))
        frame = pd.DataFrame(x).add_prefix("x").rename(columns={"x0": "y"})
        frame.assign(**{"class": (z[:, 0] > 2).astype(int)}).to_parquet(path)
    return ["data=table", f"data.path={path}"]


def write_further(folder: Path, kind: str, count: int) -> list[str]:
    """Write a table with that many levels of a category, regressors or targets, and return the options for it."""
    generator, path = np.random.default_rng(0), folder / f"{kind}{count}.parquet"
    rows, width = {"levels": (10_000, 2), "regressors": (1000, count), "targets": (300, 5)}[kind]
    frame = pd.DataFrame(generator.normal(size=(rows, width))).add_prefix("x")
    y = pd.DataFrame(
        np.sin(frame[["x0"]].to_numpy()) + generator.normal(size=(rows, count if kind == "targets" else 1))
    )
    if kind == "levels":
        frame["site"] = [f"v{j}" for j in generator.integers(count, size=rows)]
    if kind == "targets":
        frame = frame.mask(generator.random(frame.shape) < 0.1)
    frame.join(y := y.add_prefix("y")).to_parquet(path)
    roles = "data.categorical=[site]" if kind == "levels" else f"data.target=[{','.join(y)}]"
    return ["data=table", f"data.path={path}", roles]


def write_images(folder: Path, count: int) -> list[str]:
    if not (root := folder / str(count)).exists():
        root.mkdir()
        places = np.mgrid[:28, :28]
        for number, center in enumerate(np.random.default_rng(0).uniform(5, 23, (count, 2, 1, 1))):
            spot = 255 * np.exp(-np.square(places - center).sum(0) / 40)
            Image.fromarray(spot.astype(np.uint8)).save(root / f"{number}.png")
    return ["data=image_folder", f"data.root={root}", "data.size=28"]


def measure(overrides: list[str], answer: Connection) -> None:
    with initialize_config_dir(CONFIGS, version_base="1.3"):
        settings = plain(compose("train", [*overrides, "trainer=cpu", "trainer.enable_progress_bar=false"]))
    harness.reset_peak_memory()
    before, started = harness.memory_mb("VmRSS"), time.perf_counter()
    try:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            train(settings, Path(folder))
        answer.send(f"{time.perf_counter() - started:6.1f} s {harness.memory_mb() - before:6.0f} MB")
    except InputError:
        answer.send("refused")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(SHAPES), default=list(SHAPES))
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--timeout", type=float, default=300)
    arguments, context = parser.parse_args(), multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["lvm_lightning.cli.run", "torchvision"])
    harness.print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        for kind in arguments.only:
            print(f"\n{kind}: {SHAPES[kind]}" + f"; Gaussian processes {EXACT_GP_ROWS}" * (kind == "rows"))
            models = FURTHER.get(kind, MODELS)
            for model in (model for model in arguments.models if model in models):
                if kind == "images" and (model == "kalman" or "data.target" in str(MODELS[model])):
                    continue
                print(f"  {model:16}", end="")
                for shape in EXACT_GP_ROWS if kind == "rows" and model.startswith("gp") else SHAPES[kind]:
                    if kind in FURTHER:
                        data = write_further(Path(scratch), kind, shape)
                    elif kind == "images":
                        data = write_images(Path(scratch), shape)
                    else:
                        data = write_table(Path(scratch), *shape)
                    data += ["model.likelihood=bernoulli"] if (model, kind) == ("vae", "images") else []
                    ours, theirs = context.Pipe()
                    process = context.Process(target=measure, args=([f"model={model}", *data, *models[model]], theirs))
                    process.start()
                    process.join(arguments.timeout)
                    print(f"{ours.recv() if ours.poll() else 'did not finish':>24}", end="", flush=True)
                    process.kill()
                print()


if __name__ == "__main__":
    main()
