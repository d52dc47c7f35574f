"""How often each 90% interval holds the truth, over simulated data sets: `python scripts/benchmarks/intervals.py`.

An interval reaches 1.645 of the product's standard deviations from its mean, unless the product gives limits.
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from joblib import Parallel, delayed
from numpy.random import Generator
from scipy.stats import norm
from sklearn.base import clone

import lvm_lightning as lvm
from lvm_lightning.bayesopt import Optimizer, Real
from lvm_lightning.bayesopt.report import effect
from lvm_lightning.runs.mean_limits import limits

Shares = dict[str, float]
Z = norm.ppf(0.95)


def inside(truth: Any, mean: Any, std: Any) -> float:
    truth, mean, std = (np.asarray(values, float).squeeze() for values in (truth, mean, std))
    return float(np.mean(np.abs(truth - mean) <= Z * std))


def regression(model: Any, rows: int, inputs: int, f: Callable, noise: float, g: Generator, copies: int = 0) -> Shares:
    x = g.normal(size=(rows + 50, inputs))
    y, seen = f(x) + noise * g.normal(size=len(x)), np.r_[:rows, :copies]
    model, new = clone(model).fit(x[seen], y[seen]), x[rows:]
    left_out = model.module_._left_out(torch.tensor(np.column_stack([x, y])[seen]))[1]
    shares = {
        "new row": inside(y[rows:], *model.predict(new, return_std=True)),
        "function": inside(f(new), *model.predict(new, return_std=True, noise=False)),
        "left out": inside(y[seen], *(part[:, 0] for part in left_out.mean_and_std())),
    }
    if hasattr(model, "coef_"):
        shares["coefficient"] = inside(f(np.eye(inputs)), model.coef_, model.coef_covariance_.diagonal() ** 0.5)
    return shares


def contrasts(rows: int, effects: list[float], g: Generator) -> Shares:
    site = np.arange(rows) % len(effects)
    frame = pd.DataFrame({"site": site.astype(str), "x": g.normal(size=rows)})
    y = np.take(effects, site) + 0.5 * frame["x"].to_numpy() + g.normal(size=rows)
    found = lvm.BayesianLinearRegression().fit(frame, y).contrasts_
    return {"contrast": inside(effects[1:], found["difference"], found["sd"])}


def classification(rows: int, strength: float, g: Generator) -> Shares:
    x = g.normal(size=(rows + 50, 1))
    log_odds = strength * np.sin(1.5 * x[:, 0])
    model = lvm.GPClassifier().fit(x[:rows], g.random(rows) < 1 / (1 + np.exp(-log_odds[:rows])))
    mean, variance = model.latent_mean_and_variance(x[rows:])
    return {"log-odds": inside(log_odds[rows:], mean, variance**0.5)}


def level(steps: int, drift: float, g: Generator, regressors: bool = False) -> Shares:
    states, t = drift * g.normal(size=steps + 6).cumsum(), np.arange(steps + 6)
    u, effects = np.column_stack([g.normal(size=len(t)), t > steps / 2]), np.array([0.15, 1]) * regressors
    y = (states + u @ effects + g.normal(size=len(t)))[:, None]
    past, future = ({"inputs": part} if regressors else {} for part in (u[:steps], u[steps:]))
    gaps = t[:steps] % 10 == 5
    seen = np.where(gaps[:, None], np.nan, y[:steps])
    model = lvm.StateSpaceModel(structure="local_level").fit(seen, **past)
    shares = {
        "forecast": inside(y[steps:], *model.forecast(6, return_std=True, **future)),
        "imputed": inside(y[:steps][gaps], *(part[gaps] for part in model.impute(seen, True, **past))),
    }
    if regressors:
        return shares | {
            name: inside(*own)
            for name, *own in zip(("slope", "step"), effects, model.coef_, model.coef_std_, strict=True)
        }
    return shares | {"state": inside(states[:steps], *model.smooth(seen, return_std=True))}


def growing(steps: int, g: Generator) -> Shares:
    t = np.arange(steps + 8)
    y = np.exp(
        0.03 * t + 0.03 * g.normal(size=len(t)).cumsum() + 0.2 * np.sin(np.pi * t / 2) + 0.05 * g.normal(size=len(t))
    )
    past = pd.Series(y[:steps], pd.date_range("2000", periods=steps, freq="QS"), name="y")
    _, lower, upper = lvm.StateSpaceModel().fit(past).forecast(8, interval=0.9)
    return {"forecast": float(np.mean((lower["y"] <= y[steps:]) & (y[steps:] <= upper["y"])))}


def dynamic_factor(steps: int, g: Generator) -> Shares:
    z = g.normal(size=steps + 26)
    for t in range(1, len(z)):
        z[t] += 0.7 * z[t - 1]
    x = np.outer(z[20:], [1, 0.8, -1, 0.5]) + g.normal(size=(steps + 6, 4))
    gaps = g.random((steps, 4)) < 0.1
    model = lvm.StateSpaceModel(1, tol=1e-5).fit(seen := np.where(gaps, np.nan, x[:steps]))
    return {
        "forecast": inside(x[steps:], *model.forecast(6, return_std=True)),
        "imputed": inside(x[:steps][gaps], *(part[gaps] for part in model.impute(seen, return_std=True))),
    }


def imputed(model: Any, x: np.ndarray, g: Generator) -> tuple[Any, np.ndarray, Shares]:
    gaps = g.random(x.shape) < 0.1
    gaps[0], gaps[1, 0] = False, True
    model = clone(model).set_params(random_state=0).fit(seen := np.where(gaps, np.nan, x))
    return model, seen, {"imputed": inside(x[gaps], *(part[gaps] for part in model.impute(seen, return_std=True)))}


def one_factor(model: Any, rows: int, loading: float, g: Generator) -> Shares:
    z = g.normal(size=rows)
    model, seen, shares = imputed(model, loading * z[:, None] + g.normal(size=(rows, 8)), g)
    if not isinstance(model, lvm.PCA) and model.n_components_ == 1:
        mean, std = model.transform(seen, return_std=True)
        shares["latent"] = inside(z * np.sign(z @ mean[:, 0]), mean, std)  # a factor's sign is arbitrary
    return shares


def clusters(model: Any, rows: int, g: Generator) -> Shares:
    return imputed(model, 3 * g.integers(2, size=(rows, 1)) + g.normal(size=(rows, 3)), g)[2]


def comparison(rows: int, g: Generator) -> Shares:
    """compare.py's limits, which it gives at 95% and are taken here at 90%, against the mean over very many rows."""
    x = g.normal(size=(20_200 + rows, 2)) @ g.normal(size=(2, 6)) + g.normal(size=(20_200 + rows, 6))
    first, second = (lvm.PPCA(size).fit(x[:200]).score_samples(x[200:]) for size in (2, 1))
    both = {"score": first, "behind": first - second}
    ends = {name: limits(own[:rows].mean(), own[:rows], level=0.9) for name, own in both.items()}
    return {name: float(ends[name][0] <= own[rows:].mean() <= ends[name][1]) for name, own in both.items()}


def optimization(trials: int, noise: float, g: Generator) -> Shares:
    """The band of optimize.py's report, which is drawn at 95%, and is narrowed here to 90%."""

    def f(a: Any, b: Any) -> Any:
        return np.sin(5 * a) + 2 * (b - 0.4) ** 2

    optimizer = Optimizer({"a": Real(0, 1), "b": Real(0, 1)}, noisy=noise > 0, seed=0)
    for a, b in g.random((trials, 2)):
        optimizer.tell({"a": a, "b": b}, f(a, b) + noise * g.normal())
    band = effect(optimizer, optimizer._model(), optimizer.best, 0)
    truth = f(band.index.to_numpy(float), optimizer.best.params["b"])
    reach = np.where(truth > band["expected"], band["high"] - band["expected"], band["expected"] - band["low"])
    return {"function": inside(truth, band["expected"], reach / 1.96)}


def slopes(*values: float) -> Callable:
    return lambda x: x @ np.resize(values, x.shape[1])


def wave(x: np.ndarray) -> np.ndarray:
    return np.sin(2 * x[:, 0]) + 0.3 * x[:, 1:].sum(1)


LINEAR, GP = lvm.BayesianLinearRegression(), lvm.GPRegressor()
CASES: dict[str, Callable[[Generator], Shares]] = {
    "bayesian_linear, 32 rows, slope 0.15": partial(regression, LINEAR, 32, 1, slopes(0.15), 1),
    "bayesian_linear, 32 rows, slope 0": partial(regression, LINEAR, 32, 1, slopes(0), 1),
    "bayesian_linear, 8 rows, slope 0.5": partial(regression, LINEAR, 8, 1, slopes(0.5), 1),
    "bayesian_linear, 32 rows, 5 slopes of 0.15": partial(regression, LINEAR, 32, 5, slopes(0.15), 1),
    "bayesian_linear, 200 rows, 1 of 10 inputs matters": partial(regression, LINEAR, 200, 10, slopes(2, *[0] * 9), 1),
    "bayesian_linear, 20 rows, 30 inputs": partial(regression, LINEAR, 20, 30, slopes(0.5, -0.2, 0), 1),
    "bayesian_linear, 30 rows, weak categories": partial(contrasts, 30, [0, 0.2, -0.3]),
    "bayesian_linear, 120 rows, strong categories": partial(contrasts, 120, [0, 1, -2, 0.5]),
    "gp, 100 rows of a wave": partial(regression, GP, 100, 2, wave, 0.3),
    "gp, 80 rows of a wave and 30 copies": partial(regression, GP, 80, 2, wave, 0.5, copies=30),
    "gp, 32 rows, slope 0.15": partial(regression, GP, 32, 1, slopes(0.15), 1),
    "gp, 12 rows of a wave": partial(regression, GP, 12, 1, wave, 0.3),
    "gp, 25 rows, 5 inputs": partial(regression, GP, 25, 5, wave, 0.3),
    "gp_classifier, 150 rows": partial(classification, 150, 2),
    "gp_classifier, 40 rows, weak": partial(classification, 40, 0.5),
    "kalman, level, 200 steps": partial(level, 200, 0.5),
    "kalman, level, 30 steps": partial(level, 30, 0.5),
    "kalman, level that hardly moves, 60 steps": partial(level, 60, 0.1),
    "kalman, regressors, 200 steps": partial(level, 200, 0.3, regressors=True),
    "kalman, regressors, 40 steps": partial(level, 40, 0.3, regressors=True),
    "kalman, auto, 60 growing quarters": partial(growing, 60),
    "kalman, dynamic factor, 80 steps": partial(dynamic_factor, 80),
    "kalman, dynamic factor, 30 steps": partial(dynamic_factor, 30),
    "pca, 200 rows": partial(one_factor, lvm.PCA(1), 200, 1),
    "ppca, 200 rows": partial(one_factor, lvm.PPCA(1), 200, 1),
    "ppca, 30 rows, weak": partial(one_factor, lvm.PPCA(1), 30, 0.5),
    "fa, 200 rows": partial(one_factor, lvm.FactorAnalysis(1), 200, 1),
    "fa, 30 rows, weak": partial(one_factor, lvm.FactorAnalysis(1), 30, 0.5),
    "bayesian_pca, 200 rows": partial(one_factor, lvm.BayesianPCA(), 200, 1),
    "bayesian_pca, 30 rows, weak": partial(one_factor, lvm.BayesianPCA(), 30, 0.5),
    "amortized_fa, 200 rows": partial(one_factor, lvm.FactorAnalysis(1, inference="amortized"), 200, 1),
    "vae, 200 rows": partial(one_factor, lvm.VAE(1), 200, 1),
    "vae, 40 rows, weak": partial(one_factor, lvm.VAE(1), 40, 0.5),
    "dp_mixture, 200 rows": partial(clusters, lvm.DPMixture(), 200),
    "dp_mixture, 30 rows": partial(clusters, lvm.DPMixture(), 30),
    "finite_mixture, 100 rows": partial(clusters, lvm.FiniteMixture(2), 100),
    "kde, 200 rows": partial(clusters, lvm.KernelDensity(), 200),
    "kde, 30 rows": partial(clusters, lvm.KernelDensity(), 30),
    "compare.py, 200 rows": partial(comparison, 200),
    "compare.py, 15 rows": partial(comparison, 15),
    "optimize.py, 25 noisy trials": partial(optimization, 25, 0.2),
    "optimize.py, 8 exact trials": partial(optimization, 8, 0),
}


def simulate(case: Callable[[Generator], Shares], seed: int) -> Shares:
    warnings.simplefilter("ignore")
    return case(np.random.default_rng(seed))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="the beginnings of the cases' names")
    parser.add_argument("--sets", type=int, default=200)
    parser.add_argument("--jobs", type=int, default=-1)
    arguments = parser.parse_args()
    print("Percent inside; * marks a share outside 85 to 95.")
    with Parallel(arguments.jobs) as parallel:
        for name, case in CASES.items():
            if name.startswith(tuple(arguments.only)):
                shares = pd.DataFrame(parallel(delayed(simulate)(case, seed) for seed in range(arguments.sets))).mean()
                cells = (
                    f"{kind} {100 * s:.1f}{'' if 0.85 <= round(s, 3) <= 0.95 else '*'}" for kind, s in shares.items()
                )
                print(f"{name:52}{', '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
