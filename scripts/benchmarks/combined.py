"""Linear models that combine: `python scripts/benchmarks/combined.py <data folder> [parts]`.

With `--rscript`, R's mirt and lavaan are run in turn beside ours.
"""

import argparse
import contextlib
import io
import subprocess
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from harness import in_turns, print_machine, print_table
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score

from lvm_lightning import BayesianPCA, DPMixture, FactorAnalysis

VIEWS = "fou", "fac", "kar", "zer"
ACTIVE = np.array([[1, 1, 1, 0, 0], [1, 1, 0, 1, 0], [1, 0, 0, 0, 1]])  # each factor in each view
BIFACTOR = np.column_stack([np.linspace(1, 1.8, 12), np.kron(np.eye(3), [[1.4], [1.0], [1.2], [0.9]])])
ITEMS = [f"{scale}{j}" for scale in "ABC" for j in range(1, 5)]

# Each leaves a matrix with a row for each item in `answer`.
MIRT_BIFACTOR = """f <- mirt::bfactor(x, as.integer(factor(substr(names(x), 1, 1))), verbose=FALSE)
answer <- mirt::coef(f, simplify=TRUE)$items[, 1:4]"""
MIRT_SCALES = """q <- model.matrix(~ factor(substr(names(x), 1, 1)) - 1); colnames(q) <- paste0('F', 1:ncol(q))
model <- mirt::mirt.model(q, COV=1 - diag(ncol(q)))
f <- mirt::mirt(x, model, method=if (ncol(q) > 3) 'QMCEM' else 'EM', verbose=FALSE)
answer <- mirt::coef(f, simplify=TRUE)$items[, 1:ncol(q)]"""
LAVAAN = """scales <- c(list(g=names(x)), split(names(x), substr(names(x), 1, 1)))
model <- paste(names(scales), '=~', sapply(scales, paste, collapse='+'), collapse='\\n')
f <- lavaan::cfa(model, x, orthogonal=TRUE, std.lv=TRUE, missing='ml')
answer <- cbind(lavaan::lavInspect(f, 'est')$lambda, lavaan::lavInspect(f, 'se')$lambda)"""


def timed(model: Any, x: Any) -> tuple[Any, float]:
    started = time.perf_counter()
    return model.fit(x), time.perf_counter() - started


def ranks(options: argparse.Namespace) -> None:
    for seed in range(10, 13):
        labels = (generator := np.random.default_rng(seed)).integers(0, 4, 1200)
        x = np.einsum("nk,nkd->nd", generator.normal(size=(1200, 3)), generator.normal(size=(4, 3, 80))[labels])
        x += generator.normal(0, 0.5, (4, 80))[labels] + generator.normal(size=x.shape) * generator.uniform(0.5, 1, 80)
        model, seconds = timed(DPMixture(random_state=0), x)
        agreement = adjusted_rand_score(labels, model.predict(x))
        print(f"Four clusters of rank 3: ranks {model.ranks_}, ARI {agreement:.3f}, {seconds:.0f} s", flush=True)


def _features(folder: Path) -> pd.DataFrame:
    return pd.read_parquet(folder / "multiple_features.parquet").drop(columns="digit").astype(float)


def covariances(options: argparse.Namespace) -> None:
    digits = pd.DataFrame(np.random.default_rng(0).permutation(load_digits().data))
    for name, x in ("digits", digits), ("multiple_features", _features(options.folder)):
        for covariance in options.covariances:
            model, seconds = timed(DPMixture(covariance=covariance, random_state=0), x[: (n := len(x) * 4 // 5)])
            print(
                f"{name}, {covariance}: {model.score(x[n:]):.1f}, {model.n_clusters_} clusters, {seconds:.0f} s",
                flush=True,
            )


def _mofa(x: pd.DataFrame) -> np.ndarray:
    """Return the first view as mofapy2 fills it, with 30 factors and ARD."""
    from mofapy2.run.entry_point import entry_point

    with contextlib.redirect_stdout(io.StringIO()):
        (run := entry_point()).set_data_options()
        views = [[((x - x.mean()) / x.std()).filter(regex=f"^{view}").to_numpy(copy=True)] for view in VIEWS]
        run.set_data_matrix(views, likelihoods=["gaussian"] * len(views))
        run.set_model_options(factors=30, spikeslab_weights=False, ard_weights=True)
        run.set_train_options(seed=0)
        run.build()
        run.run()
    first, nodes = x.filter(regex="^fou"), run.model.nodes
    return (
        nodes["Z"].getExpectation() @ nodes["W"].getExpectation()[0].T * first.std().to_numpy()
        + first.mean().to_numpy()
    )


def views(options: argparse.Namespace) -> None:
    x, hidden = (whole := _features(options.folder)).copy(), whole.filter(regex="^fou")
    x.loc[x.index[-500:], hidden.columns] = np.nan

    def error(filled: Any) -> float:
        return float(np.sqrt((((hidden - filled) / hidden.std())[-500:] ** 2).mean(axis=None)))

    def ours(**given: Any) -> float:
        return error(BayesianPCA(views={view: f"{view}*" for view in VIEWS}, **given).fit(x).impute(x)[hidden.columns])

    contenders = {"ours": ours, "ours, 30 factors": lambda: ours(n_components=30, column_types="real")}
    print_table("fou in the last 500 rows", in_turns(contenders | {"mofapy2": lambda: error(_mofa(x))}, 1), "RMSE")


def private(options: argparse.Namespace) -> None:
    for kinds in ("real", "real", "real"), ("real", "count", "binary"):
        right = 0
        for seed in range(100, 120):
            z, parts = (generator := np.random.default_rng(seed)).normal(size=(300, 5)), []
            for view, kind, active, width in zip("abc", kinds, ACTIVE, (40, 25, 15), strict=True):
                f = z @ (generator.normal(0, 0.7, (5, width)) * active[:, None])
                cells = {
                    "real": f + generator.normal(size=f.shape) * generator.uniform(0.5, 1.5, width),
                    "count": generator.poisson(np.exp(0.5 + 0.6 * f)),
                    "binary": 2 * f > generator.logistic(size=f.shape),
                }[kind]
                parts.append(pd.DataFrame(cells, dtype=float)[generator.random(300) > 0.1].add_prefix(view))
            model = BayesianPCA(views={view: f"{view}*" for view in "abc"}).fit(pd.concat(parts, axis=1))
            right += sorted((model.view_variance_ratio_ > 0.01).T.tolist()) == sorted(ACTIVE.T.tolist())
        print(f"Views that are {kinds}: all five factors, each in just its views, in {right} of 20", flush=True)


def _responses(rows: int, seed: int, is_ordinal: bool) -> pd.DataFrame:
    f = (generator := np.random.default_rng(seed)).normal(size=(rows, 4)) @ BIFACTOR.T
    answers = ((f + generator.logistic(size=f.shape))[..., None] > [-1.5, 0, 1.5]).sum(2)
    return pd.DataFrame(answers if is_ordinal else f + generator.normal(size=f.shape), columns=ITEMS)


def _model(x: pd.DataFrame, is_bifactor: bool, is_ordinal: bool) -> FactorAnalysis:
    scales = {scale: [name for name in x if name[0] == scale] for scale in sorted({name[0] for name in x})}
    pattern = {"g": [*x]} | scales if is_bifactor else scales
    return FactorAnalysis(pattern=pattern, orthogonal=is_bifactor, column_types="ordinal" if is_ordinal else "real")


def _in_r(rscript: str, package: str, code: str, x: pd.DataFrame) -> tuple[np.ndarray, float]:
    with tempfile.TemporaryDirectory() as folder:
        x.to_csv(Path(folder, "x.csv"), index=False)
        program = f"library({package}); set.seed(0); x <- read.csv('x.csv'); t <- system.time({{{code}}})[3]"
        Path(folder, "fit.R").write_text(program + "; write(c(t, t(answer)), 'answer', 1)")
        subprocess.run([rscript, "fit.R"], cwd=folder, capture_output=True, check=True)
        seconds, *answer = np.loadtxt(Path(folder, "answer"))
    return np.reshape(answer, (x.shape[1], -1)), seconds


def patterns(options: argparse.Namespace) -> None:
    bfi = pd.read_csv(options.folder / "bfi.csv").filter(regex="^[ACENO][1-5]$")
    for title, x, is_bifactor, is_ordinal in (
        ("bfi, E and N", bfi.filter(regex="E|N"), False, True),
        ("bfi, five scales", bfi, False, True),
        ("bfi, bifactor of C, E and N", bfi.filter(regex="C|E|N"), True, True),
        ("simulated bifactor", _responses(1500, 0, True), True, True),
        ("bfi, Gaussian bifactor of C, E and N", bfi.filter(regex="C|E|N"), True, False),
        ("simulated Gaussian bifactor", _responses(1500, 0, False), True, False),
    ):
        model, seconds = timed(_model(x, is_bifactor, is_ordinal), x)
        print(f"{title}: {model.score(x) * len(x):.2f} in {seconds:.1f} s, with errors and the test", flush=True)
        if options.rscript and is_ordinal:
            slopes, seconds = _in_r(options.rscript, "mirt", MIRT_BIFACTOR if is_bifactor else MIRT_SCALES, x)
            loadings = slopes / np.sqrt((slopes**2).sum(1, keepdims=True) + 1.702**2)
            apart = np.abs(loadings * np.sign(loadings.sum(0)) - model.loadings_).max()
            print(f"  mirt, with neither: {seconds:.1f} s; standardized loadings at most {apart:.4f} apart")
        elif options.rscript:
            weights, errors = np.hsplit(_in_r(options.rscript, "lavaan", LAVAAN, x)[0], 2)
            apart = np.abs(weights * np.sign(weights.sum(0)) - model.components_.T).max()
            errors_apart = np.abs(errors - model.components_std_.T).max()
            print(f"  lavaan: loadings at most {apart:.5f} apart, and their errors {errors_apart:.5f}")


def intervals(options: argparse.Namespace) -> None:
    for is_ordinal, count in (True, 25), (False, 100):
        models = [
            _model(x := _responses(1000, seed, is_ordinal), True, is_ordinal).fit(x) for seed in range(1, count + 1)
        ]
        inside = [(np.abs(m.components_.T - BIFACTOR) < 1.645 * m.components_std_.T)[BIFACTOR > 0] for m in models]
        kind = "ordinal" if is_ordinal else "Gaussian"
        print(f"90% intervals of {kind} bifactor loadings, {count} tables: {np.mean(inside):.3f}", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (ranks, covariances, views, private, patterns, intervals)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=[*parts], help=", ".join(parts))
    parser.add_argument("--rscript")
    parser.add_argument("--covariances", nargs="+", default=["factor", "diagonal", "full"])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print_machine()
    for name in options.parts:
        parts[name](options)


if __name__ == "__main__":
    main()
