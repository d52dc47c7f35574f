"""Draws the manual's figures, as the reports do: `python docs/figures/draw.py`. It needs the `test` extra.

Given the model.ckpt of a run of `experiment=fashion_mnist`, it draws the README's samples instead.
"""

import math
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from hydra import compose, initialize_config_dir
from sklearn.datasets import make_blobs
from statsmodels.datasets import co2

from lvm_lightning.bayesopt import Real, minimize
from lvm_lightning.bayesopt.report import _progress
from lvm_lightning.cli.hydra_app import CONFIGS, build, plain
from lvm_lightning.cli.run import train
from lvm_lightning.core.reports.contents import sections
from lvm_lightning.core.reports.images import picture_grid
from lvm_lightning.core.reports.section import rendered, style
from lvm_lightning.core.training.base import LatentModule
from lvm_lightning.core.training.global_state import seeded

HERE = Path(__file__).parent


def from_report(folder: Path, section: str, *overrides: str) -> None:
    with initialize_config_dir(CONFIGS, version_base="1.3"):
        settings = plain(compose("train", [*overrides, "report=false"]))
    train(settings, folder)
    module = LatentModule.load_from_checkpoint(folder / "model.ckpt")
    del settings["data"]["batch_size"]
    pictures = {shown.name: shown.picture for shown in sections(module, build("data", settings["data"], module.needs))}
    (HERE / f"{folder.name}.png").write_bytes(rendered(pictures[section], "png"))


def samples(checkpoint: Path) -> None:
    module = LatentModule.load_from_checkpoint(checkpoint).eval()
    with seeded(0, module.device):
        images = module.schema.as_shown(module.decode(module.sample_latent(48)))
    picture_grid(images, 16).convert("L").save(HERE / "fashion.png", optimize=True)


def comparison(folder: Path) -> None:
    sweep = "-m", "model=ppca,fa", "data=wine", "model.latent_dim=1,3", "report=false", f"hydra.sweep.dir={folder}"
    subprocess.run([sys.executable, HERE.parents[1] / "scripts/train.py", *sweep], check=True)
    subprocess.run([sys.executable, HERE.parents[1] / "scripts/compare.py", folder], check=True)
    shutil.copy(folder / "comparison.png", HERE)


def optimization() -> None:
    noise = np.random.default_rng(0)

    def simulated_yield(temperature: float, catalyst: float, solvent: str) -> float:
        distance = ((temperature - 62) / 20) ** 2 + math.log10(catalyst / 0.8) ** 2
        return {"water": 60, "ethanol": 90, "acetone": 75}[solvent] * math.exp(-distance) + abs(noise.normal(0, 2))

    space = {"temperature": (20, 80), "catalyst": Real(0.01, 10, log=True), "solvent": ["water", "ethanol", "acetone"]}
    optimizer = minimize(simulated_yield, space, 30, maximize=True, noisy=True, seed=0)
    with style():
        (HERE / "optimization.png").write_bytes(rendered(_progress(optimizer, range(2, 32), "yield").picture, "png"))


def main(folder: Path) -> None:
    co2.load_pandas().data.to_csv(folder / "co2.csv", index_label="date")
    pd.DataFrame(make_blobs(500, centers=4, random_state=1)[0], columns=["x", "y"]).to_parquet(folder / "blobs.parquet")
    from_report(folder / "vae", "embedding", "model=vae", "model.latent_dim=2")
    from_report(folder / "linear", "loadings", "model=fa", "model.latent_dim=3", "model.rotation=oblimin")
    from_report(folder / "gp", "fit", "experiment=co2", f"data.path={folder}/co2.csv")
    from_report(folder / "mixture", "clusters", "model=dp_mixture", "data=table", f"data.path={folder}/blobs.parquet")
    from_report(folder / "kalman", "forecast", "model=kalman", "model.latent_dim=3")
    comparison(folder / "sweep")
    optimization()


if __name__ == "__main__":
    if sys.argv[1:]:
        samples(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
