"""Whole fits of FA, PPCA and Bayesian PCA, beside scikit-learn and BayesPy.

python scripts/benchmarks/linear.py <folder with Fashion-MNIST's four .gz files> [--against <another checkout>]
"""

import argparse
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import harness
import numpy as np
import scipy.linalg
import torch
from scipy.stats import multivariate_normal
from sklearn import decomposition

from lvm_lightning import PPCA, BayesianPCA, FactorAnalysis
from lvm_lightning.core.numerics import threads

Gaussian = tuple[np.ndarray, np.ndarray]


def implied(model: Any) -> Gaussian:
    if hasattr(model, "get_covariance"):
        return model.mean_, model.get_covariance()
    return model.mean_, model.components_.T @ model.components_ + model.noise_variance_ * np.eye(len(model.mean_))


def compare(title: str, fits: dict[str, Callable[[], Any]], scored: np.ndarray, rounds: int) -> None:
    """Every answer is scored by SciPy's dense Gaussian."""
    results = {}
    for name, (seconds, model) in harness.in_turns(fits, rounds).items():
        gaussian = model if isinstance(model, tuple) or name == "floor" else implied(model)
        results[name] = seconds, gaussian and multivariate_normal(*gaussian).logpdf(scored).mean()
    harness.print_table(title, results, "log-likelihood")


def floor(x: np.ndarray, components: int) -> None:
    """X'X, with a share of the rows for each thread, which is the fastest way that we know, and its top eigenpairs."""
    products = threads.sum_of(lambda part: part.T @ part, np.array_split(x, torch.get_num_threads()))
    with threads.only("none"):
        scipy.linalg.eigh(products, subset_by_index=(len(products) - components, len(products) - 1), check_finite=False)


def bayespy(x: np.ndarray, components: int) -> Gaussian:
    """Its variational PCA with ARD and with rotations, to its default tolerance."""
    from bayespy import nodes
    from bayespy.inference import VB
    from bayespy.inference.vmp import transformations

    np.random.seed(0)
    z = nodes.GaussianARD(0, 1, plates=(len(x), 1), shape=(components,))
    alpha, tau = nodes.Gamma(1e-5, 1e-5, plates=(components,)), nodes.Gamma(1e-5, 1e-5)
    weight = nodes.GaussianARD(0, alpha, plates=(1, x.shape[1]), shape=(components,))
    cells, center = nodes.GaussianARD(nodes.Dot(weight, z), tau), np.nanmean(x, 0)
    cells.observe(np.nan_to_num(x - center), mask=~np.isnan(x) if np.isnan(x).any() else True)
    weight.initialize_from_random()
    engine = VB(cells, z, weight, alpha, tau)
    blocks = transformations.RotateGaussianARD(z), transformations.RotateGaussianARD(weight, alpha)
    engine.set_callback(transformations.RotationOptimizer(*blocks, components).rotate)
    engine.update(repeat=1000, verbose=False)
    w = weight.get_moments()[0][0]
    return center, w @ w.T + np.eye(len(w)) / tau.get_moments()[0]


def low_rank(rows: int, missing: float = 0.0) -> np.ndarray:
    """50 columns from 10 components, with noise."""
    generator = np.random.default_rng(0)
    weight = generator.normal(size=(10, 50))
    x = generator.normal(size=(rows, 10)) @ weight + generator.normal(size=(rows, 50))
    return np.where(generator.random(x.shape) < missing, np.nan, x)


def gappy_fit() -> tuple[float, float, int]:
    warnings.simplefilter("ignore")
    x = low_rank(100_000, 0.1)
    PPCA(10).fit(x[:1000])
    seconds, model = harness.in_turns({"": partial(PPCA(10).fit, x)}, 3)[""]
    return seconds, model.score(x), model.n_iter_


def gaps(against: Path | None) -> None:
    """No peer fits PPCA with gaps by exact EM, so the other contender is another version of this package."""
    runs: dict[str, list[tuple[float, float, int]]] = {}
    for _ in range(3):  # in turns, as the machine's speed drifts
        runs.setdefault("lvm_lightning", []).append(harness.in_fresh_process(gappy_fit))
        if against is not None:
            sys.path.insert(0, str(against))  # a fresh process inherits the path
            runs.setdefault(against.name, []).append(harness.in_fresh_process(gappy_fit))
            del sys.path[0]
    results, passes = {name: sorted(own)[1][:2] for name, own in runs.items()}, runs["lvm_lightning"][0][2]
    results |= harness.in_turns({f"floor, {passes} passes": partial(gappy_floor, low_rank(100_000), 10, passes)}, 5)
    harness.print_table("ppca, 100,000 x 50, 10 components, 10% missing", results, "log-likelihood")


def gappy_floor(x: np.ndarray, components: int, passes: int) -> None:
    """The products that give each row's precision and each column's moments. The rows' inversions are left out."""
    weight = x[:components].T.copy()
    squares = (weight[:, :, None] * weight[:, None]).reshape(len(weight), -1)
    for block in np.array_split(x, len(x) // 2000) * passes:
        block.T @ (block @ squares), block.T @ (block @ weight)


def added_memory(estimator: type, rows: int, missing: float) -> float:
    warnings.simplefilter("ignore")
    x = low_rank(rows, missing)
    estimator(10).fit(x[:1000])
    harness.reset_peak_memory()
    before = harness.memory_mb("VmRSS")
    estimator(10).fit(x)
    return harness.memory_mb() - before


def scaling() -> None:
    print(f"\n50 columns, 10 components{'':13}100,000 rows      1,000,000 rows   ratio")
    for estimator, missing in ((PPCA, 0), (FactorAnalysis, 0), (BayesianPCA, 0), (PPCA, 0.1)):
        sizes = (100_000, 1_000_000)
        fits = {str(rows): partial(estimator(10).fit, low_rank(rows, missing)) for rows in sizes}
        seconds = [time for time, _ in harness.in_turns(fits, 1 if missing else 3).values()]
        memory = [harness.in_fresh_process(added_memory, estimator, rows, missing) for rows in sizes]
        cells = "".join(f"{time:10.2f} s{megabytes:5.0f} MB" for time, megabytes in zip(seconds, memory, strict=True))
        print(f"  {f'{estimator.__name__}, {missing:.0%} missing':28}{cells}{seconds[1] / seconds[0]:8.1f}", flush=True)


def main() -> None:
    # Fresh processes import this file with the other checkout's package, where these two may lie elsewhere.
    from lvm_lightning.data.images import torchvision_images
    from lvm_lightning.data.schema import Needs

    parts = ["fa", "ppca", "gaps", "bayesian_pca", "scaling"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root")
    parser.add_argument("--only", choices=parts, nargs="+", default=parts)
    parser.add_argument("--against", type=Path, help="a checkout whose PPCA with gaps is timed too")
    parser.add_argument("--accelerator", default="cpu")
    arguments = parser.parse_args()
    wanted, ours = arguments.only, {"accelerator": arguments.accelerator}
    warnings.simplefilter("ignore")
    harness.print_machine()
    images = torchvision_images(Needs(), name="fashion_mnist", root=arguments.root, val_fraction=0).train.rows
    pixels = images.flatten(1).numpy() / 255
    FactorAnalysis(2, **ours).fit(low_rank(100))  # untimed: the first fit loads libraries
    for name, x, contenders in (
        ("fa", pixels[:20_000], (FactorAnalysis(20, **ours), decomposition.FactorAnalysis(20))),
        ("ppca", pixels, (PPCA(20, **ours), decomposition.PCA(20))),
    ):
        if name in wanted:
            fits = dict(zip(("lvm_lightning", "scikit-learn"), (partial(c.fit, x) for c in contenders), strict=True))
            compare(f"{name}, {len(x):,} x 784, 20 components", {**fits, "floor": partial(floor, x, 20)}, x, 7)
    if "gaps" in wanted:
        gaps(arguments.against)
    for missing in (0, 0.2) if "bayesian_pca" in wanted else ():
        x, held_out = low_rank(11_000, missing)[:1000], low_rank(11_000)[1000:]
        fits = {"lvm_lightning": partial(BayesianPCA(20, **ours).fit, x), "BayesPy": partial(bayespy, x, 20)}
        compare(f"bayesian_pca, 1,000 x 50, 20 components, {missing:.0%} missing; held-out rows", fits, held_out, 3)
    if "scaling" in wanted:
        scaling()


if __name__ == "__main__":
    main()
