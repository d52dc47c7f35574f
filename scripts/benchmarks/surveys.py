"""Questionnaires, latent classes and multiple imputation: `python scripts/benchmarks/surveys.py <data folder>`.

With `--rscript`, R's mirt and poLCA are run in turn beside ours.
"""

import argparse
import subprocess
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from harness import print_machine
from scipy import stats

from lvm_lightning import PPCA, DPMixture, FactorAnalysis, FiniteMixture

MIRT = "f <- mirt::mirt(x[grep('^[NE][1-5]$', names(x))], 2, verbose=FALSE); answer <- mirt::extract.mirt(f, 'logLik')"
POLCA = """x[] <- lapply(x, function(v) as.integer(factor(v, exclude=c(NA, ''))))
model <- as.formula(paste('cbind(', paste(names(x), collapse=','), ') ~ 1'))
answer <- sort(poLCA::poLCA(model, x, 3, nrep=10, na.rm=FALSE, verbose=FALSE)$P, TRUE)"""


def timed(model: Any, x: Any) -> tuple[Any, float]:
    started = time.perf_counter()
    return model.fit(x), time.perf_counter() - started


def in_r(rscript: str | None, package: str, path: Path, code: str) -> None:
    if rscript:
        program = f"library({package}); set.seed(0); x <- read.csv('{path}'); t <- system.time({{{code}}})[3]"
        program += "; cat(format(answer, digits=8), 'in', t, 's')"
        print(
            f"  {package}:", subprocess.run([rscript, "-e", program], capture_output=True, text=True, check=True).stdout
        )


def ordinal(folder: Path, rscript: str | None) -> None:
    bfi = pd.read_csv(folder / "bfi.csv").filter(regex="^[ACENO][1-5]$")
    for title, x, k in (
        ("lsat7", pd.read_csv(folder / "lsat7.csv"), 1),
        ("N", bfi.filter(like="N"), 1),
        ("N and E", bfi.filter(regex="N|E"), 2),
    ):
        model, seconds = timed(FactorAnalysis(k, column_types="ordinal"), x)
        total, slopes = model.score(x) * len(x), model.discriminations_[:5, 0].round(4)
        print(f"{title}: {total:.4f} in {seconds:.2f} s; slopes {slopes}")
    in_r(rscript, "mirt", folder / "bfi.csv", MIRT)
    amortized = FactorAnalysis(2, column_types="ordinal", inference="amortized", rotation="oblimin", random_state=0)
    print(f"N and E, amortized: {amortized.fit(x).score(x) * len(x):.1f}")
    model, seconds = timed(amortized.set_params(n_components=5), bfi)
    print(f"All 25 items, five factors, in {seconds:.1f} s; each item's factor: {np.abs(model.loadings_).argmax(1)}")
    generator, slopes = np.random.default_rng(0), np.kron(np.eye(5), np.linspace(1, 2.2, 5)[:, None])
    z = generator.multivariate_normal(np.zeros(5), 0.3 + 0.7 * np.eye(5), 2800)
    x = ((z @ slopes.T + generator.logistic(size=(2800, 25)))[..., None] > [-2.5, -1, 0, 1, 2.5]).sum(2)
    found, truth = amortized.fit(x).loadings_, slopes / np.hypot(slopes.sum(1, keepdims=True), 1.702)
    congruence = (truth / np.linalg.norm(truth, axis=0)).T @ (found / np.linalg.norm(found, axis=0))
    print(f"Simulated items, each factor's congruence with the truth: {congruence.max(1).round(4)}")


def confirmatory(folder: Path) -> None:
    pattern = {name: [f"x{3 * j + k}" for k in (1, 2, 3)] for j, name in enumerate(("visual", "textual", "speed"))}
    model = FactorAnalysis(pattern=pattern).fit(x := pd.read_csv(folder / "holzinger_swineford.csv"))
    figures = {key: round(value, 6) for key, value in model.fit_statistics_.items()}
    print(
        f"holzinger_swineford: {model.score(x) * len(x):.6f} {figures}\n  {model.components_std_.sum(0)[-9:].round(6)}"
    )


def classes(folder: Path, rscript: str | None) -> None:
    fits = [timed(FiniteMixture(3, random_state=seed), pd.read_csv(folder / "election.csv")) for seed in range(5)]
    shares = np.array([model.weights_ for model, _ in fits]).round(4)
    print(
        f"election, 5 seeds: shares from {shares.min(0)} to {shares.max(0)}, in {np.median([s for _, s in fits]):.2f} s"
    )
    in_r(rscript, "poLCA", folder / "election.csv", POLCA)
    ratings = pd.read_csv(folder / "carcinoma.csv")
    print(
        "carcinoma, 5 seeds:", [DPMixture(categories=True, random_state=s).fit(ratings).n_clusters_ for s in range(5)]
    )


def pooled(tables: list[np.ndarray], j: int) -> tuple[float, float, float]:
    """Regress the first column on the others; pool column j's coefficient, its error and its degrees of freedom."""
    estimates, variances, m = [], [], len(tables)
    for table in map(np.asarray, tables):
        design = np.column_stack([np.ones(len(table)), table[:, 1:]])
        beta, squares, *_ = np.linalg.lstsq(design, table[:, 0])
        estimates.append(beta[j])
        variances.append(squares[0] / (len(table) - len(beta)) * np.linalg.inv(design.T @ design)[j, j])
    within, between = np.mean(variances), (1 + 1 / m) * np.var(estimates, ddof=1)
    return np.mean(estimates), (within + between) ** 0.5, (m - 1) * (1 + within / between) ** 2


def imputation(folder: Path, simulations: int) -> None:
    air = pd.read_csv(folder / "airquality.csv").iloc[:, :4]
    model = PPCA(3, standardize=True, random_state=0).fit(air)
    print("airquality, Wind's coefficient and error: {:.2f} {:.3f}".format(*pooled(model.impute(air, draws=100), 2)))
    inside = []
    for seed in range(simulations):
        x = (generator := np.random.default_rng(seed)).normal(size=(150, 3))
        x[:, 0] += 0.7 * x[:, 1] - 0.4 * x[:, 2]
        x[generator.random(150) < stats.logistic.cdf(x[:, 2] - 0.8), 0] = x[generator.random(150) < 0.2, 1] = np.nan
        tables = PPCA(2, standardize=True, tol=1e-5, random_state=seed).fit(x).impute(x, draws=10)
        results = ((truth, *pooled(tables, j)) for j, truth in enumerate((0, 0.7, -0.4)))
        inside.append([abs(mean - truth) < stats.t.ppf(0.95, dof) * error for truth, mean, error, dof in results])
    print(f"Pooled 90% intervals of three coefficients hold, over {simulations} tables: {np.mean(inside, 0).round(3)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rscript")
    parser.add_argument("--simulations", type=int, default=300)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print_machine()
    confirmatory(options.folder)
    ordinal(options.folder, options.rscript)
    classes(options.folder, options.rscript)
    imputation(options.folder, options.simulations)


if __name__ == "__main__":
    main()
