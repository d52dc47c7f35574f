"""What deciding about the columns costs: default fits of clean tables, beside those of another checkout.

python scripts/benchmarks/defaults.py <checkout>
"""

import argparse
import json
import os
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import datasets


def seconds() -> dict[str, float]:
    """The least time of each fit, with whichever lvm_lightning this process imports."""
    import lvm_lightning as lvm

    random = np.random.default_rng(0)
    wine, (x, y) = datasets.load_wine(as_frame=True).data, datasets.load_diabetes(return_X_y=True)
    large = random.normal(size=(50_000, 5)) @ random.normal(size=(5, 100)) + random.normal(size=(50_000, 100))
    pixels = (random.normal(size=(20_000, 20)) @ random.normal(0, 20, (20, 784)) + 60).clip(0, 255).round()
    jobs = {
        "ppca, wine": (lvm.PPCA(), wine),
        "fa, wine": (lvm.FactorAnalysis(), wine),
        "bayesian_pca, wine": (lvm.BayesianPCA(), wine),
        "dp_mixture, wine": (lvm.DPMixture(random_state=0), wine),
        "vae, wine, 30 epochs": (lvm.VAE(max_epochs=30, random_state=0), wine),
        "kde, wine": (lvm.KernelDensity(), wine),
        "bayesian_linear, diabetes": (lvm.BayesianLinearRegression(), x, y),
        "gp, 150 rows of diabetes": (lvm.GPRegressor(random_state=0), x[:150], y[:150]),
        "kalman, 2,000 steps": (lvm.StateSpaceModel(), large[:2000, :1].cumsum(0) + 5 * large[:2000, 1:2]),
        "ppca, 50,000 x 100": (lvm.PPCA(), large),
        "fa, 50,000 x 100": (lvm.FactorAnalysis(), large),
        "bayesian_linear, 50,000 x 100": (lvm.BayesianLinearRegression(), large[:, 1:], large[:, 0]),
        "pca of 20 components, 20,000 x 784": (lvm.PCA(20), pixels),
    }
    least = dict.fromkeys(jobs, np.inf)
    for name, (model, *data) in jobs.items():
        first, count = time.perf_counter(), 0
        while count < 3 or time.perf_counter() - first < 1:
            started, count = time.perf_counter(), count + 1
            model.fit(*data)
            least[name] = min(least[name], time.perf_counter() - started)
    return least


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, nargs="?")
    warnings.simplefilter("ignore")
    if (checkout := parser.parse_args().checkout) is None:
        print(json.dumps(seconds()))
        return
    found: dict[str, list[dict[str, float]]] = {"ours": [], "theirs": []}
    for name, root in [("ours", Path(__file__).parents[2]), ("theirs", checkout)] * 2:
        environment = os.environ | {"PYTHONPATH": str(root.resolve())}
        found[name].append(json.loads(subprocess.check_output([sys.executable, __file__], env=environment)))
    table = pd.DataFrame({name: pd.DataFrame(own).min() for name, own in found.items()})
    print(table.assign(ratio=table["ours"] / table["theirs"]).round(3).to_string())


if __name__ == "__main__":
    main()
