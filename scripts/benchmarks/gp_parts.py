"""The Gaussian process beyond the exact fit: `python scripts/benchmarks/gp_parts.py <data folder> [part ...]`.

The folder holds diamonds.parquet, kin8nm.csv, concrete.csv, and oilflow_train.csv.
"""

import argparse
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from harness import in_fresh_process, memory_mb, print_machine
from scipy import ndimage
from sklearn.datasets import load_digits
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.neighbors import NearestNeighbors
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

import lvm_lightning as lvm
from lvm_lightning import GPRegressor
from lvm_lightning.models import GPModule


def rmse(predicted: Any, truth: Any) -> float:
    return float(np.sqrt(np.mean((np.asarray(predicted) - np.asarray(truth)) ** 2)))


def scores(model: GPRegressor, x: Any, y: Any) -> np.ndarray:
    """RMSE, log-likelihood per row, and the share inside 90% intervals."""
    lower, upper = model.predict_interval(x, 0.9)
    return np.array(
        [rmse(model.predict(x), y), model.log_likelihood(x, y).mean(), np.mean((lower <= y) & (y <= upper))]
    )


def line(title: str, figures: Any, seconds: float | None = None) -> None:
    print(
        f"  {title:38}" + "".join(f"{value:9.4f}" for value in figures) + (f"{seconds:8.1f} s" if seconds else ""),
        flush=True,
    )


def svgp(x: pd.DataFrame, y: pd.Series, n: int, epochs: int, device: str = "cpu") -> tuple[float, float]:
    """GPyTorch's SVGP with 512 inducing inputs, in float32, by Adam at 0.01 on batches of 1,024."""
    import gpytorch

    torch.manual_seed(0)
    table = torch.tensor(pd.get_dummies(x).to_numpy(float), dtype=torch.float32)
    table, target = (table - table[:n].mean(0)) / table[:n].std(0), torch.tensor(y.to_numpy(), dtype=torch.float32)
    table, target = table.to(device), target.to(device)
    center, scale = target[:n].mean(), target[:n].std()

    class Model(gpytorch.models.ApproximateGP):
        def __init__(self) -> None:
            q = gpytorch.variational.CholeskyVariationalDistribution(512)
            super().__init__(gpytorch.variational.VariationalStrategy(self, table[:512].clone(), q))
            self.mean = gpytorch.means.ConstantMean()
            self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel(ard_num_dims=table.shape[1]))

        def forward(self, rows: torch.Tensor) -> Any:
            return gpytorch.distributions.MultivariateNormal(self.mean(rows), self.kernel(rows))

    started, model, noise = (
        time.perf_counter(),
        Model().to(device),
        gpytorch.likelihoods.GaussianLikelihood().to(device),
    )
    elbo = gpytorch.mlls.VariationalELBO(noise, model, n)
    optimizer = torch.optim.Adam([*model.parameters(), *noise.parameters()], 0.01)
    for _ in range(epochs):
        for batch in torch.randperm(n, device=device).split(1024):
            optimizer.zero_grad()
            (-elbo(model(table[batch]), (target[batch] - center) / scale)).backward()
            optimizer.step()
    seconds = time.perf_counter() - started
    with torch.no_grad():
        predicted = center + scale * torch.cat([model.eval()(part).mean for part in table[n:].split(1024)])
    return rmse(predicted.cpu(), y[n:]), seconds


def diamonds(folder: Path) -> tuple[pd.DataFrame, pd.Series, int]:
    """Return the inputs, the logarithm of the price, and the number of training rows, which come first."""
    table = pd.read_parquet(folder / "diamonds.parquet")
    return table.drop(columns="price"), np.log(table["price"]), 43_000


def large(folder: Path) -> None:
    arm = pd.read_csv(folder / "kin8nm.csv")
    for title, x, y, n, epochs, settings in (
        ("diamonds", *diamonds(folder), 30, []),
        ("kin8nm", arm.iloc[:, :-1], arm.iloc[:, -1], 7372, 90, [{"inducing": 512, "max_iter": 10}]),
    ):
        print(f"\n{title}: RMSE, log-likelihood, share inside 90% intervals")
        for options in (*settings, {"inducing": 512}):
            started = time.perf_counter()
            model = GPRegressor(**options).fit(x[:n], y[:n])
            seconds = time.perf_counter() - started
            line(str(options), scores(model, x[n:], y[n:]), seconds)
        error, seconds = svgp(x, y, n, epochs)
        line(f"GPyTorch's SVGP, {epochs} epochs", [error], seconds)


def _fit_a_million(path: str) -> tuple[float, float, float]:
    from lvm_lightning.cli.hydra_app import CONFIGS  # noqa: F401  (a run has Hydra in memory too)
    from lvm_lightning.core.training.fit import fit
    from lvm_lightning.data.tables import table

    started, module = time.perf_counter(), GPModule()
    fit(module, table(module.needs, path=path, target="y", stream=True))
    return memory_mb(), module.fit_statistics["noise_variance"] ** 0.5, time.perf_counter() - started


def million(folder: Path) -> None:
    generator = np.random.default_rng(0)
    x = generator.normal(size=(1_000_000, 8))
    y = np.sin(2 * x[:, 0]) * x[:, 1] + np.tanh(x[:, 2:5].sum(1)) + 0.3 * generator.normal(size=len(x))
    with tempfile.TemporaryDirectory() as scratch:
        pd.DataFrame(x).add_prefix("x").assign(y=y).to_parquet(path := f"{scratch}/rows.parquet", row_group_size=65536)
        *figures, seconds = in_fresh_process(_fit_a_million, path)
    print("\nA million rows of 8 inputs, with the defaults: peak MB, and the noise's sd (truly 0.3)")
    line("streamed from Parquet", figures, seconds)


def gaps(folder: Path) -> None:
    rows, results = pd.read_csv(folder / "concrete.csv").to_numpy(float), {}
    for seed in range(5):
        generator = np.random.default_rng(seed)
        x, y = np.where(generator.random((len(rows), 8)) < 0.1, np.nan, rows[:, :8]), rows[:, 8]
        test, train = np.split(generator.permutation(len(y)), [len(y) // 5])
        fillers = {"gaps carried through": None, "filled by the mean": SimpleImputer(), "KNNImputer": KNNImputer()}
        fillers["KNNImputer, standardized"] = make_pipeline(StandardScaler(), KNNImputer())
        for name, filler in fillers.items():
            given = x if filler is None else filler.fit(x[train]).transform(x)
            results.setdefault(name, []).append(scores(GPRegressor().fit(given[train], y[train]), given[test], y[test]))
    print("\nconcrete with a tenth of its inputs hidden, mean of 5 splits: RMSE, log-likelihood, share inside 90%")
    for name, figures in results.items():
        line(name, np.mean(figures, 0))


def targets(folder: Path) -> None:
    errors = []
    for seed in range(5):
        generator = np.random.default_rng(seed)
        x = generator.uniform(0, 12, (150, 1))
        shared = np.sin(2 * x) + np.sin(0.7 * x)
        truth = np.column_stack([shared, 30 - 8 * shared + 0.5 * np.cos(1.3 * x)])
        y, hidden = truth + generator.normal(0, [0.1, 0.8], truth.shape), (x[:, 0] > 4) & (x[:, 0] < 8)
        y[hidden, 1] = np.nan
        both, alone = GPRegressor().fit(x, y).predict(x)[:, 1], GPRegressor().fit(x, y[:, 1]).predict(x)
        errors.append([rmse(guess[hidden], truth[hidden, 1]) for guess in (both, alone)])
    print("\nA target hidden over a third of its range, mean of 5 seeds: RMSE there")
    line("beside a correlated one, and alone", np.mean(errors, 0))


def rotated_digits(seed: int) -> tuple[np.ndarray, np.ndarray]:
    generator, images = np.random.default_rng(seed), load_digits().images / 16
    angles = generator.uniform(-60, 60, len(images))
    enlarged = (ndimage.zoom(image, 2, order=1) for image in generator.permutation(images))
    return np.array(
        [ndimage.rotate(*pair, reshape=False, order=1) for pair in zip(enlarged, angles, strict=True)]
    ), angles


def deep(folder: Path) -> None:
    results: dict[str, list] = {}
    for seed in range(5):
        generator = np.random.default_rng(seed)
        x = generator.uniform(-1, 1, (2300, 1))
        y = np.sign(x[:, 0]) + 0.05 * generator.normal(size=len(x))
        images, angles = rotated_digits(seed)
        torch.manual_seed(seed)
        layers = nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3, padding=1), nn.ReLU()
        convolutions = nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(512, 16))
        for name, options, inputs, target, n in (
            ("step, plain", {}, x, y, 300),
            ("step, network=[32, 32, 2]", {"network": [32, 32, 2]}, x, y, 300),
            ("digits, plain with ard=false", {"ard": False}, images.reshape(-1, 256), angles, 1400),
            ("digits, plain", {"restarts": 0, "max_iter": 60}, images.reshape(-1, 256), angles, 1400),
            ("digits, two convolutions", {"network": convolutions}, images[:, None], angles, 1400),
        ):
            started = time.perf_counter()
            model = GPRegressor(**options, random_state=seed).fit(inputs[:n], target[:n])
            results.setdefault(name, []).append([*scores(model, inputs[n:], target[n:]), time.perf_counter() - started])
    print("\nDeep kernels, mean of 5 seeds: RMSE, log-likelihood, share inside 90% intervals")
    for name, figures in results.items():
        line(name, np.mean(figures, 0)[:3], np.mean(figures, 0)[3])


def gplvm(folder: Path) -> None:
    oil = pd.read_csv(folder / "oilflow_train.csv")
    classes = oil.pop("flow_class").to_numpy()
    print("\noilflow: rows whose nearest neighbour in the two most relevant dimensions is of another class")
    for name, model in (("GPLVM(10)", lvm.GPLVM(10, random_state=0)), ("PCA(2)", lvm.PCA(2))):
        started = time.perf_counter()
        z = model.fit_transform(oil)[:, np.argsort(-getattr(model, "relevance_", np.ones(2)))[:2]]
        seconds, nearest = time.perf_counter() - started, NearestNeighbors(n_neighbors=1).fit(z).kneighbors()[1][:, 0]
        line(name, [(classes[nearest] != classes).sum()], seconds)
    found = []
    for seed in range(10):
        rows = np.random.default_rng(seed).normal(size=(100, 10)) * [5, 4, 3, 2, 1, 1, 1, 1, 1, 1]
        found.append(lvm.GPLVM(9, kernel="linear", random_state=0).fit(rows).n_active_)
    print(f"Bishop's example with a linear kernel, dimensions in use on 10 data sets: {found}")


def main() -> None:
    parts = {part.__name__: part for part in (large, million, gaps, targets, deep, gplvm)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print_machine()
    GPRegressor().fit(np.arange(5.0)[:, None], np.arange(5.0))  # so that no timing holds the imports
    for name in options.parts or parts:
        parts[name](options.folder)


if __name__ == "__main__":
    main()
