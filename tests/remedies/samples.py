"""Tiny data, and the files that the rows' command lines name. A file is written when a line first names it."""

import warnings
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse
from PIL import Image

from lvm_lightning import PCA, PPCA, VAE, DPMixture, GPRegressor, KNNClassifier, StateSpaceModel

N = 24
_random = np.random.default_rng(0)
TABLE = pd.DataFrame(_random.normal(size=(N, 1)) + _random.normal(size=(N, 4)), columns=list("abcd")).round(3)
WIDE = pd.DataFrame(_random.normal(size=(60, 1)) + _random.normal(size=(60, 6)), columns=list("abcdef"))
Y = (TABLE.a - TABLE.b + _random.normal(size=N)).round(3).rename("y")
KIND = pd.Series(["low", "high"] * (N // 2), name="kind")
MIXED = TABLE.assign(kind=KIND)
COUNTS = _random.poisson(3, (N, 5))
ANSWERS = (WIDE.round().clip(-1, 1) + 2).astype(int)
IMAGES = _random.integers(0, 256, (12, 1, 4, 4), dtype="u1")
SERIES = pd.DataFrame({"t": range(1, N + 1), "y": TABLE.a.cumsum().round(3)})
INPUTS = TABLE[["b"]]

USUAL = {"max_iter": 2, "parameter_uncertainty": False}
QUICK = {
    VAE: {"n_components": 1, "hidden": [4], "max_epochs": 1, "eval_samples": 2},
    GPRegressor: {"max_iter": 1, "hyperparameters": "maximum_likelihood"},
    StateSpaceModel: {"structure": "local_level", "max_iter": 1, "parameter_uncertainty": False},
    DPMixture: {"max_iter": 1},
}
_OF_THE_DATA = ("y", "inputs", "condition", "noise_std")


def _fit(estimator, X, **options):
    data = {name: options.pop(name) for name in _OF_THE_DATA if name in options}
    return estimator(random_state=0, **options).fit(X, **data)


def fit(estimator, X=TABLE, **options):
    """The call `estimator(**options).fit(X)`, with settings that make it brief. `y` and the like go to `fit`."""
    usual = {name: value for name, value in USUAL.items() if name in estimator().get_params()}
    brief = QUICK.get(estimator, usual)
    if options.get("inference") == "amortized":
        brief = {"max_epochs": 1}
    return partial(_fit, estimator, X=X, **brief | options)


def with_cell(frame, column, value, row=5):
    cells = frame[column].astype(object)
    cells[row] = value
    return frame.assign(**{column: cells.infer_objects()})


MODELS = {
    "pca": fit(PCA, n_components=1),
    "ppca": fit(PPCA, n_components=1),
    "dated": fit(PCA, TABLE.assign(day=pd.date_range("2020", periods=N)), n_components=1, column_types={"day": "date"}),
    "of_images": fit(PPCA, IMAGES, n_components=1),
    "vae": fit(VAE, MIXED),
    "conditional": fit(VAE, MIXED, condition="kind"),
    "twice_conditional": fit(VAE, MIXED, condition=["kind", "d"]),
    "of_counts": fit(VAE, scipy.sparse.csr_array(COUNTS), likelihood="poisson"),
    "mixture": fit(DPMixture, TABLE.assign(k=[0, 1] * (N // 2), stars=[1, 2, 3] * (N // 3))),
    "knn": fit(KNNClassifier, y=KIND, k=3),
    "gp": fit(GPRegressor, y=Y),
    "sparse_gp": fit(GPRegressor, y=Y, inducing=4),
    "deep_gp": fit(GPRegressor, IMAGES, y=Y[:12], network=[2]),
    "level": fit(StateSpaceModel, SERIES, time="t"),
    "driven": fit(StateSpaceModel, SERIES, time="t", inputs=INPUTS),
    "logged": fit(StateSpaceModel, np.exp(SERIES[["y"]] / 4), column_types={"y": "positive"}),
    "weekdays": fit(StateSpaceModel, SERIES.assign(t=pd.bdate_range("2024-01-01", periods=N)), time="t"),
}


@cache
def fitted(name):
    with warnings.catch_warnings(action="ignore"):
        return MODELS[name]()


def _use(name, method, **arguments):
    return getattr(fitted(name), method)(**arguments)


def use(name, method, **arguments):
    """The call of a fitted model's method."""
    return partial(_use, name, method, **arguments)


def pictures(*names):
    return {name: Image.fromarray(image[0]) for name, image in zip(names, IMAGES, strict=False)}


PICTURE_NAMES = [f"{number}.png" for number in range(12)]
FILES = {
    "clean.csv": TABLE,
    "clean.parquet": TABLE,
    "clean.npy": TABLE.to_numpy(),
    "mixed.csv": MIXED,
    "targets.csv": TABLE.assign(y=Y),
    "series.csv": SERIES,
    "counts.npz": scipy.sparse.csr_array(COUNTS),
    "images.npy": IMAGES,
    "pictures": pictures(*PICTURE_NAMES),
} | {f"{name}.ckpt": lambda path, name=name: fitted(name).save(path) for name in MODELS}


def write(path: Path, contents):
    if callable(contents):
        contents(path)
    elif isinstance(contents, dict):
        path.mkdir()
        for name, own in contents.items():
            write(path / name, own)
    elif isinstance(contents, pd.DataFrame):
        contents.to_parquet(path) if path.suffix == ".parquet" else contents.to_csv(path, index=False)
    elif isinstance(contents, np.ndarray):
        np.save(path, contents)
    elif isinstance(contents, Image.Image):
        contents.save(path)
    elif scipy.sparse.issparse(contents):
        scipy.sparse.save_npz(path, contents)
    else:
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
