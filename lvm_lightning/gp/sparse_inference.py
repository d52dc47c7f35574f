"""The fit of a Gaussian process with inducing inputs."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lvm_lightning.data.statistics.sampling import thin
from lvm_lightning.errors import InputError
from lvm_lightning.gp import draws, sparse
from lvm_lightning.gp.inducing_search import InducingSearch, SparseState
from lvm_lightning.gp.kernels import White
from lvm_lightning.gp.search import HyperparameterSearch
from lvm_lightning.gp.sparse import DEFAULT_INDUCING, BoundedPosterior
from lvm_lightning.supervised.base import BOUND

_SAMPLE_STEPS = 20  # more would fit the inducing inputs to the sample's own rows


@dataclass
class SparseInference:
    """It starts on a sample. If that was not all rows, each further pass gives it the sums or the gradient of all."""

    model: Any
    state: SparseState

    def start(self, sample: Tensor, rows: int) -> None:
        """Begin, or go on where a resumed fit was. The passes of an unfinished iteration are repeated."""
        model, process, state, limit = self.model, self.model.process, self.state, self.model.hparams["max_iter"]
        self._sample, self._is_settled, z = sample, False, process.z
        if not process.is_sparse:
            z, self._is_settled = self._first_inducing(sample)
            InducingSearch.prepare(process, state, z, moves_z=len(z) < state.cells)
            if len(sample) < rows:
                cells = model._cells(sample)
                sparse.run_on(cells, self._new_search(z, len(cells.x), min(limit, _SAMPLE_STEPS)))
                z, state.reached = process.z, []
                state.ascent.restart()
        self._search = self._new_search(z, state.cells, 0 if self._is_settled else limit)
        if len(sample) == rows:
            self._finish(sparse.run_on(model._cells(sample), self._search))

    def statistics(self, rows: Tensor) -> Any:
        return self._search.statistics(self.model._cells(rows))

    def update(self, statistics: Any) -> None:
        if self._search.update(statistics):
            self._finish(self._search.result)

    def _finish(self, has_converged: bool) -> None:
        model = self.model
        self.state.done, model.converged = True, model.converged if self._is_settled else has_converged
        if model._integrates and 1 < self.state.cells <= len(model.process.z):
            draws.draw_beside_inducing(model.process, model._cells(self._sample), model.hparams["max_iter"])

    def _first_inducing(self, sample: Tensor) -> tuple[Tensor, bool]:
        """Search the hyperparameters on a few cells, and return inducing inputs. Say if that search was the fit."""
        process, state, count = self.model.process, self.state, self.model.hparams["inducing"] or DEFAULT_INDUCING
        if any(isinstance(term.kernel, White) for term in process.covariance.terms):
            raise InputError(
                "Inducing inputs cannot carry the kernel white; leave it out, as the noise takes its part."
            )
        has_network = self.model._learn_features(sample)
        cells, is_settled = self.model._cells(sample), process.is_gaussian and count >= state.cells
        if not has_network and len(process.hyperparameters.theta) and state.cells > 1:
            few = cells.take(
                thin(torch.arange(len(cells.x)), None if is_settled else 1000 if process.is_gaussian else 300)
            )
            process.hold(few, counts_copies=False)
            tol = self.model.hparams["tol"] if is_settled else 1e-4
            search = HyperparameterSearch(process, self.model.hparams["max_iter"], tol, lambda value: None)
            for _ in range(1 + self.model.hparams["restarts"]):
                search.try_next_start(state)
            self.model.converged = search.finish() and is_settled
            value = float(process.log_marginal_likelihood(process.hyperparameters.theta)) / len(process.y)
            # Above this, the exact process has less noise than the sparse one can resolve.
            state.start_value = value if value + math.log(process.unit) < 6 else None
        else:
            self.model.converged = is_settled and (self.model.converged or not has_network)
        process.hold(cells.take(torch.arange(0)))
        candidates = thin(cells.x, max(5000, 4 * count))
        return sparse.choose_inducing(process, process.hyperparameters(), candidates, count), is_settled

    def _new_search(self, z: Tensor, cells: int, max_iter: int) -> InducingSearch:
        tol = self.model.hparams["tol"] * min(1e5, max(100, cells * len(z) ** 2 / 1e4))
        return InducingSearch(self.model.process, self.state, z, cells, tol, max_iter, partial(self._report, cells))

    def _report(self, cells: int, fitted: BoundedPosterior) -> None:
        bound = (fitted.bound * self.state.cells / cells) + self.state.jacobian  # a sample's stands in at first
        self.model.fit_statistics = {
            BOUND: bound,
            "inducing": len(self.model.process.z),
            "lost_per_row": fitted.lost / cells,
        }
        if cells == self.state.cells:
            self.model._log_iteration(bound / cells)
