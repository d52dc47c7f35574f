"""Default fits on public data, beside scikit-learn's: `python scripts/benchmarks/accuracy.py <data folder>`."""

import argparse
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import norm
from sklearn.gaussian_process import GaussianProcessClassifier, GaussianProcessRegressor, kernels
from sklearn.impute import KNNImputer
from sklearn.metrics import adjusted_rand_score, log_loss
from sklearn.mixture import BayesianGaussianMixture
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from lvm_lightning import VAE, BayesianPCA, DPMixture, GPClassifier, GPRegressor


def show(title: str, ours: Any, theirs: Any = ()) -> None:
    cells = (" ".join(f"{value:.4f}" for value in np.atleast_1d(values)) for values in (ours, theirs))
    print("{:44}{:40}{}".format(title, *cells), flush=True)


def rmse(guess: np.ndarray, truth: np.ndarray, where: Any = slice(None)) -> float:
    return np.sqrt(np.square(guess - truth)[where].mean())


def oilflow(root: Path) -> None:
    truth = pd.read_csv(root / "oilflow_train.csv").filter(regex=r"x\d").to_numpy()
    hidden = np.random.default_rng(0).random(truth.shape) < 0.2
    x = np.where(hidden, np.nan, truth)
    answers = [
        VAE(parameter_uncertainty=False, random_state=seed).fit(x).impute(x, return_std=True) for seed in range(3)
    ]
    theirs = KNNImputer().fit_transform(x)
    show("oil flow, RMSE", [rmse(mean, truth, hidden) for mean, _ in answers], rmse(theirs, truth, hidden))
    show("  inside 90% intervals", [(abs(mean - truth) < norm.ppf(0.95) * std)[hidden].mean() for mean, std in answers])


def metabolite(root: Path) -> None:
    x, truth = (
        pd.read_csv(root / f"metabolite_{name}.csv", index_col=0).to_numpy() for name in ("missing", "complete")
    )
    guesses = BayesianPCA().fit(x).impute(x), KNNImputer().fit_transform(x)
    show("metabolite, RMSE", *(rmse(guess, truth, np.isnan(x)) for guess in guesses))


def regression(root: Path, name: str) -> None:
    table, scores = pd.read_csv(root / f"{name}.csv").to_numpy(), []
    kernel = kernels.ConstantKernel() * kernels.Matern([1.0] * (table.shape[1] - 1), nu=2.5) + kernels.WhiteKernel()
    ours = GPRegressor(hyperparameters="maximum_likelihood")
    models = ours, make_pipeline(StandardScaler(), GaussianProcessRegressor(kernel, normalize_y=True))
    for held_out in pd.read_csv(root / "splits" / f"{name}_test_rows.csv").to_numpy().T[:5]:
        train, test = np.delete(table, held_out, 0), table[held_out]
        for model in models:
            mean, std = model.fit(train[:, :-1], train[:, -1]).predict(test[:, :-1], return_std=True)
            scores.append([rmse(mean, test[:, -1]), norm.logpdf(test[:, -1], mean, std).mean()])
    show(f"{name}, RMSE and log-likelihood", *np.reshape(scores, (5, 2, 2)).mean(0))


def pima(root: Path) -> None:
    train, test = (pd.read_csv(root / f"pima_{name}.csv") for name in ("train", "test"))
    known, truth = train.pop("type"), test.pop("type")
    kernel = kernels.ConstantKernel() * kernels.RBF([1.0] * train.shape[1])
    ours = GPClassifier(hyperparameters="maximum_likelihood")
    models = ours, make_pipeline(StandardScaler(), GaussianProcessClassifier(kernel))
    show("Pima, log loss", *(log_loss(truth, model.fit(train, known).predict_proba(test)) for model in models))


def penguins(root: Path) -> None:
    table = pd.read_csv(root / "penguins.csv", index_col="species").filter(regex="_mm|_g").dropna()

    def scores(make: Any) -> list[float]:
        return [adjusted_rand_score(table.index, make(seed).fit(table).predict(table)) for seed in range(5)]

    show(
        "penguins, adjusted Rand index",
        scores(lambda seed: DPMixture(random_state=seed)),
        scores(lambda seed: BayesianGaussianMixture(n_components=10, max_iter=1000, random_state=seed)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    root = parser.parse_args().root
    warnings.simplefilter("ignore")
    print(f"{'':44}{'lvm_lightning':40}scikit-learn")
    for run in (oilflow, metabolite, pima, penguins):
        run(root)
    for name in ("yacht", "energy", "concrete"):
        regression(root, name)


if __name__ == "__main__":
    main()
