"""The figures of docs/research.md and of the VAE's flow prior, later batches and synthetic tables.

python scripts/benchmarks/research.py flow [<fashion>] | extend <data> [mild | harsh] | tables <data>
"""

import sys
import warnings
from pathlib import Path

import harness
import numpy as np
import pandas as pd
from scipy import stats
from sklearn.linear_model import LogisticRegression

import lvm_lightning as lvm
from lvm_lightning.data.images import digits, torchvision_images
from lvm_lightning.evaluations import nearness, sample_auc
from lvm_lightning.models import VAEModule

TABLES = "penguins.csv", "diamonds.parquet", "pima_train.csv", "holzinger_swineford.csv", "bfi.csv"


def flow(fashion: str | None = None) -> None:
    """The default VAE on held-out digits, or three epochs of it on Fashion-MNIST."""
    if fashion is None:
        parts, options, seeds = digits(VAEModule.needs, val_fraction=0, test_fraction=0.2).parts, {}, range(3)
    else:
        parts = torchvision_images(VAEModule.needs, name="fashion_mnist", root=fashion, val_fraction=0).parts
        options, seeds = {"likelihood": "bernoulli", "max_epochs": 3}, range(1)
    test = parts["test"].rows[:2000]
    for seed in seeds:
        models = (lvm.VAE(prior=prior, random_state=seed, **options) for prior in ("standard", "flow"))
        plain, flowing = (model.fit(parts["train"].rows).score_samples(test) for model in models)
        print(
            f"standard {plain.mean():.2f}, flow {flowing.mean():.2f}, s.e. of gain {stats.sem(flowing - plain):.2f}",
            flush=True,
        )


def extend(data: str, kind_of_effect: str = "mild") -> None:
    """Each batch keeps its own share of each gene's counts. A harsh one varies more, and adds ambient counts too."""
    cells, lines = pd.read_parquet(Path(data, "pbmc.parquet")), []
    kind = cells.pop("cell_type").to_numpy()
    spread = {"mild": 0.7, "harsh": 1.2}[kind_of_effect]
    for seed in range(3):
        random = np.random.default_rng(seed)
        batch, shares = random.integers(3, size=len(cells)), np.exp(random.normal(-0.7, spread, (3, cells.shape[1])))
        x, old = random.binomial(cells.to_numpy(int), shares.clip(max=1)[batch]), batch < 2
        if kind_of_effect == "harsh":
            x += random.poisson(random.gamma(0.3, 3 * cells.to_numpy().mean(), shares.shape)[batch])

        def accuracy(model: lvm.VAE, given: np.ndarray, x: np.ndarray = x, old: np.ndarray = old) -> float:
            z = model.transform(x, condition=given)
            return LogisticRegression(max_iter=2000).fit(z[old], kind[old]).score(z[~old], kind[~old])

        joint, first = (
            lvm.VAE(10, likelihood="negative_binomial", random_state=seed).fit(x[rows], condition=batch[rows])
            for rows in (slice(None), old)
        )
        line = {"joint": accuracy(joint, batch), "as the first batch": accuracy(first, batch * old)}
        lines.append(line | {"extended": accuracy(first.extend(x[~old], batch[~old]), batch)})
        print(lines[-1], flush=True)
    print(pd.DataFrame(lines).mean().round(3).to_string())


def copula(train: np.ndarray, count: int) -> np.ndarray:
    """A Gaussian copula with each column's own cells as its margin. Tied cells take their ranks at random."""
    random = np.random.default_rng(0)
    ranks = pd.DataFrame(train).sample(frac=1, random_state=0).rank(method="first")
    scores = pd.DataFrame(stats.norm.ppf((ranks - 0.5) / ranks.count()))
    chances = stats.norm.cdf(random.multivariate_normal(np.zeros(train.shape[1]), scores.corr(), count, method="eigh"))
    return np.column_stack(
        [np.nanquantile(cells, p, method="inverted_cdf") for cells, p in zip(train.T, chances.T, strict=True)]
    )


def tables(data: str) -> None:
    """Of at most 3,000 rows a third are held out. The samples get their gaps."""
    lines = {}
    for name in TABLES:
        table = (pd.read_csv if name.endswith(".csv") else pd.read_parquet)(Path(data, name))
        table = table.sample(frac=1, random_state=0)[:3000]
        model = lvm.VAE(random_state=0).fit(table[(count := len(table) // 3) :])
        columns = model.module_.schema.columns
        words = [column.name for column in columns if table[column.name].dtype.kind not in "iuf"]

        def coded(
            rows: pd.DataFrame, table: pd.DataFrame = table, words: list = words, columns: tuple = columns
        ) -> np.ndarray:
            codes = {own: rows[own].map({v: k for k, v in enumerate(table[own].dropna().unique())}) for own in words}
            return rows.assign(**codes)[[column.name for column in columns]].to_numpy(float)

        test, train = coded(table[:count]), coded(table[count:])
        drawn = {"calibrated": coded(model.sample(count)), "plain": coded(model.sample(count, calibrated=False))}
        drawn = {
            key: np.where(np.isnan(test), np.nan, rows)
            for key, rows in (drawn | {"copula": copula(train, count)}).items()
        }
        categorical = [j for j, column in enumerate(columns) if column.name in words]
        lines[name] = {key: sample_auc(test, rows) for key, rows in drawn.items()}
        lines[name]["nearness"] = nearness(train, test, drawn["calibrated"], categorical)
    found = pd.DataFrame(lines).T
    print(pd.concat([found, found.mean().to_frame("mean").T]).round(3).to_string())


if __name__ == "__main__":
    harness.print_machine()
    warnings.simplefilter("ignore")
    {"flow": flow, "extend": extend, "tables": tables}[sys.argv[1]](*sys.argv[2:])
