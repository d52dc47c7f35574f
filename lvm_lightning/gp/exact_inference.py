"""The exact fit of a Gaussian process, which holds all rows and tries one start of its search in each pass."""

import math
import time
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lvm_lightning.core.numerics import linalg
from lvm_lightning.gp import draws
from lvm_lightning.gp.search import HyperparameterSearch, SearchState
from lvm_lightning.gp.sparse import DEFAULT_INDUCING

_LONG = 60  # seconds


@dataclass
class ExactInference:
    model: Any
    state: SearchState

    def update(self, rows: Tensor) -> None:
        process, state, has_network = self.model.process, self.state, self.model._learn_features(rows)
        self.model._hold(rows)
        if has_network or not len(process.hyperparameters.theta) or len(process.y) == 1:
            state.done, self.model.converged = True, self.model.converged or not has_network
            return
        if not state.starts:
            self._warn_if_long()
        search = HyperparameterSearch(
            process, self.model.hparams["max_iter"], self.model.hparams["tol"], self._log_best
        )
        search.try_next_start(state)
        if state.starts > self.model.hparams["restarts"]:
            self.model.converged, state.done = search.finish(), True
            if self.model._integrates:
                process.set_draws(draws.drawn(process, self.model.hparams["max_iter"]))

    def _log_best(self, value: float) -> None:
        self.model._log_iteration(
            max([value + self.model._held_jacobian() / len(self.model.process.y), *self.model._curve()[-1:]])
        )

    def _warn_if_long(self) -> None:
        """Time one gradient on 1,500 cells, and scale its factorizations by n^3 and the rest by n^2."""
        process, n, size = self.model.process, len(self.model.process.y), 1500
        if n <= 2 * size:
            return
        times, theta = [time.perf_counter()], process.hyperparameters.theta.clone().requires_grad_()
        with torch.enable_grad():
            torch.autograd.grad(process.log_marginal_likelihood(theta, slice(size)), theta)[0].cpu()
        times.append(time.perf_counter())
        linalg.cholesky_inverse_(linalg.cholesky_(torch.eye(size).to(theta)))[0].cpu()  # type: ignore[arg-type]
        whole, factorized = times[1] - times[0], time.perf_counter() - times[1]
        cubic = min(factorized, whole) if process.is_gaussian else 0.6 * whole
        seconds = min(25, self.model.hparams["max_iter"]) * (
            cubic * (n / size) ** 3 + (whole - cubic) * (n / size) ** 2
        )
        if seconds > _LONG:
            length = f"{math.ceil(seconds / 60)} minutes" if seconds < 7200 else f"{seconds / 3600:.0f} hours"
            warnings.warn(
                f"An exact fit of {n:,} rows will take roughly {length} on this machine; inducing={DEFAULT_INDUCING} "
                "fits an approximation far sooner.",
                stacklevel=2,
            )
