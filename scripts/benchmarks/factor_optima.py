"""Factor analysis against the best of 50 random starts: `python scripts/benchmarks/factor_optima.py <data folder>`.

The other route shares no code with ours. It runs SciPy's L-BFGS-B on the logarithms of the uniquenesses, with the
loadings from a full eigendecomposition, and has the same floor of 1e-6.
"""

import argparse
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.optimize
from sklearn import datasets
from threadpoolctl import threadpool_limits

from lvm_lightning import FactorAnalysis

PUBLIC = [
    *("airquality", "bfi", "carcinoma", "concrete", "energy", "holzinger_swineford", "ionosphere", "kin8nm", "lsat7"),
    *("macrodata", "metabolite_complete", "oilflow_train", "penguins", "pima_train", "tobamovirus"),
    *("wine_quality_red", "yacht"),
]
STARTS = 50


def tables(root: Path, simulated: int) -> Iterator[tuple[str, np.ndarray]]:
    for name in PUBLIC:
        yield name, pd.read_csv(root / f"{name}.csv").select_dtypes("number").dropna().to_numpy(float)
    yield "diamonds", pd.read_parquet(root / "diamonds.parquet").select_dtypes("number").to_numpy(float)
    yield "gasoline_nir, every fifth column", pd.read_csv(root / "gasoline_nir.csv").to_numpy()[:, ::5]
    for name in ("iris", "wine", "diabetes", "breast_cancer", "digits"):
        yield name, getattr(datasets, f"load_{name}")().data
    for seed in range(simulated):  # few rows, and some uniquenesses near 0
        generator = np.random.default_rng(seed)
        rows, width, factors = generator.integers([25, 6, 1], [120, 21, 7])
        noise = generator.uniform(0.03, 1, width) * generator.normal(size=(rows, width))
        weight = generator.normal(size=(factors, width)) * (generator.random((factors, width)) < 0.6)
        yield f"simulated {seed}", generator.normal(size=(rows, factors)) @ weight + noise


def best_of_random_starts(x: np.ndarray, factors: int) -> float:
    correlation, width = np.corrcoef(x.T), x.shape[1]

    def deviance(log_noise: np.ndarray) -> tuple[float, np.ndarray]:
        scale = np.exp(-log_noise / 2)
        values, vectors = np.linalg.eigh(correlation * np.outer(scale, scale))
        kept = (np.arange(width) >= width - factors) & (values > 1)
        total = log_noise.sum() + np.log(values[kept]).sum() + kept.sum() + values[~kept].sum()
        return total, vectors[:, ~kept] ** 2 @ (1 - values[~kept])

    starts = np.log(np.random.default_rng(1).uniform(0.02, 1, (STARTS, width)))
    options = {"jac": True, "method": "L-BFGS-B", "bounds": [(np.log(1e-6), 0)] * width, "tol": 1e-11}
    least = min(scipy.optimize.minimize(deviance, start, **options).fun for start in starts)
    return -0.5 * (least + width * np.log(2 * np.pi)) - np.log(x.std(0)).sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--simulated", type=int, default=36)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print(f"{'nats per row by which ours is ahead':40}{'rows x columns':>14}   1 to 5 factors")
    leads, seconds = [], []
    for name, x in tables(arguments.root, arguments.simulated):
        x, own = x[:, x.std(0) > 0], []
        for factors in range(1, min(6, x.shape[1])):
            started = time.perf_counter()
            model = FactorAnalysis(factors).fit(x)
            seconds.append(time.perf_counter() - started)
            with threadpool_limits(1):
                own.append(model.score(x) - best_of_random_starts(x, factors))
        leads += own
        print(f"{name:40}{len(x):8} x {x.shape[1]:3}", *(f"{lead:8.4f}" for lead in own), flush=True)
    behind, ahead = (int((sign * np.array(leads) > 0.001).sum()) for sign in (-1, 1))
    print(
        f"\nOf {len(leads)} fits, {behind} are behind by over 0.001 and {ahead} ahead; the worst is {min(leads):.5f}."
    )
    print(f"A fit takes {np.median(seconds):.2f} s at the median, and {max(seconds):.2f} s at most.")


if __name__ == "__main__":
    main()
