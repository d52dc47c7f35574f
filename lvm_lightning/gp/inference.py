"""How a Gaussian process is fitted: exactly where all rows can be held, and else with inducing inputs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from torch import Tensor

from lvm_lightning.core.numerics import memory
from lvm_lightning.core.numerics.statistics import Statistics
from lvm_lightning.core.training.inference import Inference
from lvm_lightning.gp.diagnostics import on_hyperparameters, on_inducing
from lvm_lightning.gp.exact_inference import ExactInference
from lvm_lightning.gp.inducing_search import SparseState
from lvm_lightning.gp.sparse_inference import SparseInference
from lvm_lightning.supervised.base import BOUND

Estimate = Literal["posterior", "mode", "maximum_likelihood"]


@dataclass
class Gathered(Statistics):
    """The rows so far. Beyond `limit` of them, only their number is kept."""

    limit: int
    rows: int
    cells: Tensor
    jacobian: Tensor
    blocks: list[Tensor]

    def __add__(self, other: Self) -> Self:
        rows = self.rows + other.rows
        blocks = self.blocks + other.blocks if rows <= self.limit else []
        return type(self)(self.limit, rows, self.cells + other.cells, self.jacobian + other.jacobian, blocks)


class ExactOrSparse(Inference):
    """Fits a model's `process` by its marginal likelihood, or with inducing inputs by a lower bound on that.

    A pass gathers the rows while they fit an exact process, and otherwise counts them for a sparse one. The model gives
    its rows' `_cells`, and the number of n x n `_exact_matrices` that an exact fit holds, or None if it has none.

    Parameters
    ----------
    kernel : str
        Sums and products of rbf, matern12, matern32, matern52, rq, periodic, linear, constant and white, such as
        "rbf + periodic(period=12) * rbf". A hyperparameter that is written there is held; the others are learned.
    ard : bool
        Whether each input has a lengthscale of its own, which is automatic relevance determination.
    hyperparameters : {"posterior", "mode", "maximum_likelihood"}
        "posterior" gives the learned ones weak priors, and where rows are few averages every answer over draws from
        their posterior. "mode" takes that posterior's mode as known. "maximum_likelihood" takes the marginal
        likelihood's maximum, with no priors but those that you write, as most other tools do.
    inducing : int or None
        The number m of inducing inputs, with which time grows as n m^2 and memory not with n. None fits exactly
        where that is possible, and else takes 512 and says so.
    restarts : int
        The number of further starts of L-BFGS. With over 400 rows, each start is optimized on a sample of 400, and
        only the best goes on with all rows.
    max_iter : int
        The largest number of iterations from each start, and of steps for each draw. Under 12, there are no draws.
    tol : float
        A start has converged when an iteration gains less than about this, in nats per row. Moving inducing inputs
        gains a little for long, so that search asks for 100 to 100,000 times this, the more the costlier it is.
    """

    state_type = SparseState
    state: SparseState
    _sparse: SparseInference | None = None
    _most_exact_rows = 0

    def restore(self, fields: Mapping[str, Any]) -> None:
        super().restore(fields)
        self._sparse = None

    def forget(self) -> None:
        self.restore({})

    def begin_pass(self) -> None:
        model, matrices, self._most_exact_rows = self.model, self.model._exact_matrices(), 0
        if matrices and not (model.hparams["inducing"] or self.state.cells or model.trainer.world_size > 1):
            cells = math.isqrt(int(max(2**26, memory.free_bytes(model.device)) / (8 * matrices)))
            self._most_exact_rows = 2**62 if self.state.starts else cells // model.schema.target_count

    def statistics(self, batch: Tensor) -> Any:
        model, rows = self.model, self.model.schema.flatten(batch, torch.float64)
        if self._sparse is not None:
            return self._sparse.statistics(rows)
        cells, blocks = (~model._targets_of(rows).isnan()).sum(), ([rows] if len(rows) <= self._most_exact_rows else [])
        return Gathered(self._most_exact_rows, len(rows), cells, model._jacobian(rows), blocks)

    def update(self, statistics: Any) -> None:
        if self._sparse is not None:
            self._sparse.update(statistics)
        elif statistics.blocks:
            ExactInference(self.model, self.state).update(torch.cat(statistics.blocks))
        else:
            if not self.model.process.is_sparse:
                self.state.cells, self.state.jacobian = int(statistics.cells), float(statistics.jacobian)
            self._sparse = SparseInference(self.model, self.state)
            self._sparse.start(self.model._sample.to(self.model.device, torch.float64), statistics.rows)
        if self.state.done:
            self._sparse = None

    @property
    def objective_name(self) -> str:
        return "elbo" if self.model.process.is_sparse else "log_marginal_likelihood"

    @property
    def held_data(self) -> str:
        return "inducing inputs, which start at training rows" if self.model.process.is_sparse else "the training rows"

    def conclude(self) -> None:
        """Add the notes and figures of a fit that has ended."""
        process, state = self.model.process, self.state
        if not process.is_sparse:
            self.model.notes += on_hyperparameters(process, len(process.y))
        elif state.cells:
            self.model.notes += [
                *self._on_takeover(),
                *on_inducing(self.model.fit_statistics, self.model.fit_statistics[BOUND], state),
            ]
            self.model.notes += on_hyperparameters(process, state.cells) if state.cells <= 1000 else ()
        if draws := len(process.drawn_theta):
            self.model.fit_statistics["hyperparameter_draws"] = draws

    def _on_takeover(self) -> list[str]:
        count, matrices = len(self.model.process.z), self.model._exact_matrices()
        if self.model.hparams["inducing"] or (count == self.state.cells and not matrices):
            return []
        why = "There is no exact fit for this likelihood"
        if matrices:
            size = 8 * matrices * self.state.cells**2 / 1e9
            why = f"An exact fit needs all rows in one process, and {size:,.1f} GB of its memory"
        return [f"{why}, so inducing={count} took over. The marginal likelihood is reported as a lower bound."]
