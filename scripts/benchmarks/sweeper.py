"""The GP sweeper beside random search, on experiment=tune_vae: `python scripts/benchmarks/sweeper.py`."""

import argparse
import contextlib
import io
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from harness import print_machine
from hydra import compose, initialize_config_dir

from lvm_lightning.bayesopt.space import Space
from lvm_lightning.cli.hydra_app import CONFIGS, plain
from lvm_lightning.cli.run import train
from lvm_lightning.cli.sweep_space import fixed_and_searched
from lvm_lightning.errors import DivergedError

EXAMPLE, TRIALS = "experiment=tune_vae", 20


def tuned(seed: int, folder: Path) -> float:
    options = (
        f"seed={seed}",
        "model.likelihood=gaussian",
        f"hydra.sweeper.seed={seed}",
        f"hydra.sweeper.n_trials={TRIALS}",
        f"hydra.sweep.dir={folder}",
    )
    subprocess.run(
        [sys.executable, Path(__file__).parents[1] / "train.py", "-m", EXAMPLE, *options],
        check=True,
        capture_output=True,
    )
    return pd.to_numeric(pd.read_csv(folder / "trials.csv")["value"], errors="coerce").max()


def at_random(seed: int, folder: Path) -> float:
    """Uniform draws over the same ranges, on the same scales."""
    scores = []
    with initialize_config_dir(CONFIGS, version_base="1.3"):
        ranges = compose("train", [EXAMPLE], return_hydra_config=True).hydra.sweeper.params
        space = Space(fixed_and_searched([f"{key}={value}" for key, value in ranges.items()], None)[1])
        draws = torch.tensor(np.random.default_rng(seed).random((TRIALS, len(space))))
        for number, point in enumerate(space.of_uniform(draws)):
            overrides = [f"{key}={value}" for key, value in space.params(point).items()]
            settings = plain(compose("train", [EXAMPLE, f"seed={seed}", "model.likelihood=gaussian", *overrides]))
            with contextlib.suppress(DivergedError), contextlib.redirect_stdout(io.StringIO()):
                scores.append(train(settings, folder / str(number))["val/log_likelihood"])
    return max(scores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=6)
    print_machine()
    print(f"The best validation log-likelihood of {TRIALS} trials\n{'seed':>6}{'GP':>10}{'random':>10}")
    results = []
    for seed in range(parser.parse_args().seeds):
        with tempfile.TemporaryDirectory() as folder:
            results.append([tuned(seed, Path(folder, "gp")), at_random(seed, Path(folder, "random"))])
        print("{:6}{:10.3f}{:10.3f}".format(seed, *results[-1]), flush=True)
    print("{:>6}{:10.3f}{:10.3f}".format("mean", *np.mean(results, 0)))


if __name__ == "__main__":
    main()
