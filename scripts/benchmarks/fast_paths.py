"""Each fast path on and off, on a default job. One stays only while its ratio is at least 1.2.

python scripts/benchmarks/fast_paths.py [names]
"""

import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import harness
import numpy as np
import torch
from sklearn.datasets import load_digits

from lvm_lightning import PPCA, VAE, BayesianPCA, StateSpaceModel
from lvm_lightning.core.numerics import linalg
from lvm_lightning.core.training import private_api
from lvm_lightning.kalman import inference, scan, steady
from lvm_lightning.linear import em_steps
from lvm_lightning.models import VAEModule
from lvm_lightning.parts.dense import Dense

RANDOM = np.random.default_rng(0)


def factors(rows: int, columns: int, missing: float = 0.0) -> np.ndarray:
    x = RANDOM.normal(size=(rows, 10)) @ RANDOM.normal(size=(10, columns)) + RANDOM.normal(size=(rows, columns))
    return np.where(RANDOM.random(x.shape) < missing, np.nan, x)


def pictures(count: int, channels: int, side: int) -> np.ndarray:
    return RANDOM.integers(256, size=(count, channels, side, side), dtype=np.uint8)


def fit_of(model: Any, data: Callable[[], Any]) -> Callable[[], Callable[[], Any]]:
    return lambda: partial(model.set_params(random_state=0).fit, data())


def scores_of_pictures() -> Callable[[], Any]:
    x = pictures(1000, 1, 28)
    return partial(VAE(max_epochs=1, likelihood="bernoulli", random_state=0).fit(x).score, x)


def without_a_view() -> np.ndarray:
    x = factors(4000, 300)
    x[:2000, :100] = np.nan
    return x


def smoothing() -> Callable[[], Any]:
    x = factors(50_000, 16)
    return partial(StateSpaceModel(4, max_iter=5, parameter_uncertainty=False).fit(x[:200]).smooth, x)


def plain_scatter(x: torch.Tensor, center: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return (centred := x - center).sum(0), centred.T @ centred


def step_by_step(steps: scan.Parts, first: scan.Parts, join: Any, apply: Any) -> scan.Parts:
    states = [tuple(part[None] for part in first)]
    for t in range(len(steps[0])):
        states.append(apply(states[-1], tuple(part[t : t + 1] for part in steps)))
    return tuple(map(torch.cat, zip(*states, strict=True)))


# For each: the job, and the attributes that turn the path off.
PATHS: dict[str, tuple[Callable[[], Callable[[], Any]], list[tuple[Any, str, Any]]]] = {
    "gradient": (
        fit_of(VAE(max_epochs=40), lambda: load_digits().images[:, None] / 16),
        [(VAEModule, "_backpropagation", lambda self: None)],
    ),
    "adam": (
        fit_of(VAE(max_epochs=40), lambda: load_digits().images[:, None] / 16),
        [(private_api, "bypass_adam_checks", lambda adam: None)],
    ),
    "onednn": (scores_of_pictures, [(Dense, "onednn", False)]),
    "scatter": (fit_of(PPCA(20), lambda: factors(60_000, 784)), [(linalg, "scatter", plain_scatter)]),
    "sweep": (fit_of(PPCA(10), lambda: factors(50_000, 50, 0.1)), [(em_steps, "_SWEPT_LATENT", 0)]),
    "blocks": (fit_of(BayesianPCA(views={"all": "*"}), without_a_view), [(em_steps, "_BLOCK_WORK", 2**62)]),
    "steady": (smoothing, [(steady, "smoothed", lambda steps, system: None)]),
    "scan": (
        fit_of(StateSpaceModel(2), lambda: factors(300, 4).cumsum(0)),
        [(scan, "scan", step_by_step), (inference, "scan", step_by_step)],
    ),
}


def without(job: Callable[[], Any], switches: list[tuple[Any, str, Any]]) -> None:
    with ExitStack() as stack:
        for switch in switches:
            stack.enter_context(patch.object(*switch))
        job()


def main() -> None:
    harness.print_machine()
    warnings.simplefilter("ignore")
    Dense.onednn = torch.backends.mkldnn.is_available()
    for name in sys.argv[1:] or PATHS:
        with patch.object(Dense, "onednn", Dense.onednn and name == "onednn"):
            job, switches = PATHS[name][0](), PATHS[name][1]
            (on, _), (off, _) = harness.in_turns({"on": job, "off": partial(without, job, switches)}, 3).values()
        print(f"{name:10} on {on:6.2f} s  off {off:6.2f} s  ratio {off / on:.2f}", flush=True)


if __name__ == "__main__":
    main()
