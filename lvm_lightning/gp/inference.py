"""How a Gaussian process is fitted: exactly where all rows can be held, and else with inducing inputs."""

import math
import time
import warnings
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor

from lvm_lightning.core.numerics import linalg, memory
from lvm_lightning.core.numerics.statistics import Statistics
from lvm_lightning.core.training.passes import PassModule
from lvm_lightning.data.schema import Schema
from lvm_lightning.data.splits.parts import SAMPLE_ROWS
from lvm_lightning.data.statistics.sampling import thin
from lvm_lightning.errors import InputError
from lvm_lightning.gp import draws as gp_draws
from lvm_lightning.gp import sparse
from lvm_lightning.gp.diagnostics import on_hyperparameters, on_inducing
from lvm_lightning.gp.inducing_search import InducingSearch, SparseState
from lvm_lightning.gp.kernels import White
from lvm_lightning.gp.process import GaussianProcess
from lvm_lightning.gp.search import Search
from lvm_lightning.gp.sparse import Cells, Fitted, Pass
from lvm_lightning.supervised.base import Supervised

Estimate = Literal["posterior", "mode", "maximum_likelihood"]
DEFAULT_INDUCING = 512
BOUND = "log_marginal_likelihood_lower_bound"
_LONG = 60  # seconds
_SAMPLE_STEPS = 20  # more would fit the inducing inputs to the sample's own rows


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


class KernelModel(Supervised, PassModule):
    """Holds a `process`, and fits it by its marginal likelihood, or with inducing inputs by a lower bound on that.

    An exact fit gathers all rows in each epoch, and tries one start of the search. A sparse fit starts on a sample in
    its first epoch. If that was not all rows, each further epoch gives it the sums or the gradient of all.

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

    process: GaussianProcess
    _state: SparseState
    _state_type = SparseState
    _free_on_resume: ClassVar[tuple[str, ...]] = ()

    def __init__(self) -> None:
        super().__init__()
        self._most_exact_rows = 0
        self._running: tuple[Generator[Pass, Any, None], Pass] | None = None  # a sparse fit, and the pass it awaits

    # What a model states

    def _cells(self, rows: Tensor) -> Cells:
        raise NotImplementedError

    def _exact_matrices(self) -> float | None:
        """Return how many n x n matrices an exact fit holds, or None if there is no exact fit."""
        raise NotImplementedError

    def _learn_features(self, rows: Tensor) -> bool:
        """Train any network with the hyperparameters, and say whether there is one."""
        return False

    def _takes_weak_priors(self) -> bool:
        return self.hparams["hyperparameters"] != "maximum_likelihood"

    def _build_for(self, schema: Schema) -> None:
        super()._build_for(schema)
        if self._takes_weak_priors():
            self.process.hyperparameters.add_weak_priors(self.process.prior_kinds)

    @property
    def _integrates(self) -> bool:
        return self._takes_weak_priors() and self.hparams["hyperparameters"] == "posterior"

    @property
    def kernel(self) -> str:
        """The kernel expression with its fitted values."""
        return self.process.covariance.written(self.process.hyperparameters())

    @property
    def _objective_name(self) -> str:  # type: ignore[override]
        return "elbo" if self.process.is_sparse else "log_marginal_likelihood"

    # The passes

    def _sample_size(self, width: int) -> int:
        return max(SAMPLE_ROWS, self.hparams["inducing"] or 0)

    def on_train_start(self) -> None:
        super().on_train_start()
        matrices, self._running, self._most_exact_rows = self._exact_matrices(), None, 0
        if matrices and not (self.hparams["inducing"] or self._state.cells or self.trainer.world_size > 1):
            cells = math.isqrt(int(max(2**26, memory.free_bytes(self.device)) / (8 * matrices)))
            self._most_exact_rows = 2**62 if self._state.starts else cells // self.schema.target_count

    def _summarize(self, batch: Tensor) -> Any:
        rows = self.schema.flatten(batch, torch.float64)
        if self._running is not None:
            return self._running[1](self._cells(rows))
        cells, blocks = (~self._targets_of(rows).isnan()).sum(), [rows] * (len(rows) <= self._most_exact_rows)
        return Gathered(self._most_exact_rows, len(rows), cells, self._jacobian(rows), blocks)

    def _update(self, statistics: Any) -> None:
        if self._running is None and statistics.blocks:
            return self._fit_exactly(torch.cat(statistics.blocks))
        fit = self._fit_sparsely(statistics) if self._running is None else self._running[0]
        try:
            self._running = fit, fit.send(self._running and statistics)
        except StopIteration:
            self._running = None

    def on_train_end(self) -> None:
        self._running = None  # a resumed fit repeats the passes of an unfinished iteration

    def _held_data(self) -> str:
        return "inducing inputs, which start at training rows" if self.process.is_sparse else "the training rows"

    # The exact fit

    def _fit_exactly(self, rows: Tensor) -> None:
        process, state, has_network = self.process, self._state, self._learn_features(rows)
        self._hold(rows)
        if has_network or not len(process.hyperparameters.theta) or len(process.y) == 1:
            state.done, self.converged = True, self.converged or not has_network
            return
        if not state.starts:
            self._warn_if_long()
        search = Search(process, self.hparams["max_iter"], self.hparams["tol"], self._log_best)
        search.try_next_start(state)
        if state.starts > self.hparams["restarts"]:
            self.converged, state.done = search.finish(), True
            if self._integrates:
                process.set_draws(gp_draws.drawn(process, self.hparams["max_iter"]))

    def _hold(self, rows: Tensor) -> None:
        self.process.hold(self._cells(rows), counts_copies=False)

    def _log_best(self, value: float) -> None:
        self._log_iteration(max([value + self._held_jacobian() / len(self.process.y), *self._curve()[-1:]]))

    def _held_jacobian(self) -> float:
        return 0.0

    def _warn_if_long(self) -> None:
        """Time one gradient on 1,500 cells, and scale its factorizations by n^3 and the rest by n^2."""
        process, n, size = self.process, len(self.process.y), 1500
        if n <= 2 * size:
            return
        times, theta = [time.perf_counter()], process.hyperparameters.theta.clone().requires_grad_()
        with torch.enable_grad():
            torch.autograd.grad(process.log_marginal_likelihood(theta, slice(size)), theta)[0].cpu()
        times.append(time.perf_counter())
        linalg.cholesky_inverse_(linalg.cholesky_(torch.eye(size).to(theta)))[0].cpu()  # type: ignore[arg-type]
        whole, factorized = times[1] - times[0], time.perf_counter() - times[1]
        cubic = min(factorized, whole) if process.is_gaussian else 0.6 * whole
        seconds = min(25, self.hparams["max_iter"]) * (cubic * (n / size) ** 3 + (whole - cubic) * (n / size) ** 2)
        if seconds > _LONG:
            length = f"{math.ceil(seconds / 60)} minutes" if seconds < 7200 else f"{seconds / 3600:.0f} hours"
            warnings.warn(
                f"An exact fit of {n:,} rows will take roughly {length} on this machine; inducing={DEFAULT_INDUCING} "
                "fits an approximation far sooner.",
                stacklevel=2,
            )

    # The sparse fit

    def _fit_sparsely(self, rows: Gathered) -> Generator[Pass, Any, None]:
        process, state, limit = self.process, self._state, self.hparams["max_iter"]
        sample, is_settled = self._sample.to(self.device, torch.float64), False
        if not process.is_sparse:
            state.cells, state.jacobian = int(rows.cells), float(rows.jacobian)
            z, is_settled = self._start_sparse(sample)
            InducingSearch.prepare(process, state, z, moves_z=len(z) < state.cells)
            if len(sample) < rows.rows:
                cells = self._cells(sample)
                sparse.on_cells(self._search(z, len(cells.x)).run(min(limit, _SAMPLE_STEPS)), cells)
                state.reached = []
                state.ascent.restart()
        run = self._search(process.z if process.is_sparse else z, state.cells).run(0 if is_settled else limit)
        converged = sparse.on_cells(run, self._cells(sample)) if len(sample) == rows.rows else (yield from run)
        state.done, self.converged = True, self.converged if is_settled else converged
        if self._integrates and 1 < state.cells <= len(process.z):
            gp_draws.draw_beside_inducing(process, self._cells(sample), limit)

    def _start_sparse(self, sample: Tensor) -> tuple[Tensor, bool]:
        """Search the hyperparameters on a few cells, and return inducing inputs. Say if that search was the fit."""
        process, state, count = self.process, self._state, self.hparams["inducing"] or DEFAULT_INDUCING
        if any(isinstance(term.kernel, White) for term in process.covariance.terms):
            raise InputError(
                "Inducing inputs cannot carry the kernel white; leave it out, as the noise takes its part."
            )
        has_network = self._learn_features(sample)
        cells, is_settled = self._cells(sample), process.is_gaussian and count >= state.cells
        if not has_network and len(process.hyperparameters.theta) and state.cells > 1:
            few = cells.take(
                thin(torch.arange(len(cells.x)), None if is_settled else 1000 if process.is_gaussian else 300)
            )
            process.hold(few, counts_copies=False)
            tol = self.hparams["tol"] if is_settled else 1e-4
            search = Search(process, self.hparams["max_iter"], tol, lambda value: None)
            for _ in range(1 + self.hparams["restarts"]):
                search.try_next_start(state)
            self.converged = search.finish() and is_settled
            value = float(process.log_marginal_likelihood(process.hyperparameters.theta)) / len(process.y)
            # Above this, the exact process has less noise than the sparse one can resolve.
            state.start_value = value if value + math.log(process.unit) < 6 else None
        else:
            self.converged = is_settled and (self.converged or not has_network)
        process.hold(cells.take(torch.arange(0)))
        candidates = thin(cells.x, max(5000, 4 * count))
        return sparse.choose_inducing(process, process.hyperparameters(), candidates, count), is_settled

    def _search(self, z: Tensor, cells: int) -> InducingSearch:
        def report(fitted: Fitted) -> None:
            bound = (fitted.bound * self._state.cells / cells) + self._state.jacobian  # a sample's stands in at first
            self.fit_statistics = {BOUND: bound, "inducing": len(z), "lost_per_row": fitted.lost / cells}
            if cells == self._state.cells:
                self._log_iteration(bound / cells)

        tol = self.hparams["tol"] * min(1e5, max(100, cells * len(z) ** 2 / 1e4))
        return InducingSearch(self.process, self._state, z, cells, tol, report)

    def _finish(self) -> None:
        process, state = self.process, self._state
        if not process.is_sparse:
            self.notes += on_hyperparameters(process, len(process.y))
        elif state.cells:
            self.notes += [*self._on_takeover(), *on_inducing(self.fit_statistics, self.fit_statistics[BOUND], state)]
            self.notes += on_hyperparameters(process, state.cells) if state.cells <= 1000 else ()
        if draws := len(process.drawn_theta):
            self.fit_statistics["hyperparameter_draws"] = draws

    def _on_takeover(self) -> list[str]:
        count, matrices = len(self.process.z), self._exact_matrices()
        if self.hparams["inducing"] or (count == self._state.cells and not matrices):
            return []
        why = "There is no exact fit for this likelihood"
        if matrices:
            size = 8 * matrices * self._state.cells**2 / 1e9
            why = f"An exact fit needs all rows in one process, and {size:,.1f} GB of its memory"
        return [f"{why}, so inducing={count} took over. The marginal likelihood is reported as a lower bound."]
