"""Mixtures by variational inference, with moves that find the number of clusters."""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from lvm_lightning._options import checked
from lvm_lightning.core.numerics import threads
from lvm_lightning.core.numerics.memory import require_matrices
from lvm_lightning.core.numerics.statistics import Statistics
from lvm_lightning.core.training.em import Iteration
from lvm_lightning.core.training.passes import FitState
from lvm_lightning.data.schema import Needs, Schema
from lvm_lightning.data.splits.parts import Part
from lvm_lightning.data.statistics.sampling import thin
from lvm_lightning.mixture import moves, restating
from lvm_lightning.mixture.components import VARIANCE_RANGE, Prior
from lvm_lightning.mixture.diagnostics import on_discrete_columns, on_outliers
from lvm_lightning.mixture.discrete import Discrete
from lvm_lightning.mixture.inference import Mixture, Sums
from lvm_lightning.mixture.posterior import MixtureAnswers
from lvm_lightning.mixture.search import MoveKind, Search, Setting
from lvm_lightning.mixture.weights import Dirichlet, Sticks
from lvm_lightning.parts.standardizer import Standardizer

Covariance = Literal["full", "diagonal"]

_SAMPLE_CELLS = 2**22
_FIRST_COMPONENTS, _MOST_COMPONENTS = 30, 200  # where their number is not given
FEWEST_SHOWN = 3  # rows of a cluster whose profile a report shows


@dataclass
class _Census(Statistics):
    rows: int
    has_gaps: Tensor
    log_jacobian: Tensor


@dataclass
class MixtureState(FitState):
    rows: int = 0
    log_jacobian: float = 0.0  # what standardizing adds to the ELBO
    is_complete: bool = False
    search: Search | None = None  # None in the first pass


def _pool(rows: Tensor, must_fill: bool) -> threads.Pool:
    """An E-step's time goes into large products, or where it fills gaps into torch's batched ones."""
    return "none" if rows.numel() <= 50_000 or not rows.is_cpu else "torch" if must_fill else "scipy"


def _discrete_columns(schema: Schema) -> Discrete | None:
    columns = dict(enumerate(schema.columns))
    levels = {j: len(column.categories) for j, column in columns.items() if column.categories}
    means = {j: max(column.center, 1e-3) for j, column in columns.items() if column.kind == "count"}
    real = tuple(j for j in columns if j not in levels | means)
    return Discrete(real, (*levels,), (*levels.values(),), (*means,), (*means.values(),)) if levels or means else None


class MixtureModule(MixtureAnswers):
    """A Gaussian mixture by coordinate-ascent variational inference. A subclass chooses the prior on the weights pi.

    Row x of cluster k is N(mu_k, Sigma_k), with a Normal-Wishart prior on each cluster, in standardized units.

        E-step  r_k = softmax_k(E log pi_k + E log N(x; mu_k, Sigma_k)), summed into each cluster's count and moments
        M-step  q(pi) from the counts (functional/mixture/weights.py), q(mu, Sigma) from the moments (components.py)

    Both posteriors are closed forms of those sums. So `m_step` only stores the sums, and the posteriors are computed
    from them for each E-step, ELBO and prediction. Between the steps it tries to merge, split or delete clusters, and
    keeps a move that raises the ELBO (search.py).

    Parameters
    ----------
    covariance : {"full", "diagonal"}
        The form of each cluster's covariance. Diagonal ones suit hundreds of columns.
    categories : bool
        Whether text, numbers with at most twelve values and declared counts are modelled as such, as in latent class
        analysis. False takes every number for a real one, and text only where there is no number.
    prior_variance : float or None
        A cluster's usual variance as a share of its column's: one over the mean of a Wishart prior with d + 2 degrees
        of freedom. None maximizes the ELBO between 0.001 and 1.
    mean_precision : float or None
        How many rows the prior on a cluster's mean is worth. None maximizes the ELBO between 0.0001 and 0.1.
    memoized : bool
        Whether the clusters are updated after each batch, from the remembered sums of the others. The result then
        depends on the batches.
    max_iter : int
        The largest number of passes over the rows, those of rejected moves included.
    tol : float
        The fit has converged when a pass gains less than this, in nats per row, and no move helps.
    """

    exhibits = ("mixture",)
    _objective_name = "elbo"
    _scored_training_rows = 200_000
    _refits = True
    _state: MixtureState
    _state_type = MixtureState
    _weights_title: ClassVar[str] = "Weights"

    def _configure(self, weights: Sticks | Dirichlet) -> None:
        self.needs = Needs(categories=self.hparams["categories"], ordinal=True, classes=True, logarithms=True)
        given = {"variance": self.hparams["prior_variance"], "kappa": self.hparams["mean_precision"]}
        self._learned = tuple(name for name, value in given.items() if value is None)
        prior = Prior(given["variance"] or 0.15, given["kappa"] or 0.05)
        self._at_start = Mixture(prior, weights, self.hparams["covariance"] == "diagonal")
        self._memory: list[Sums] = []  # each batch's sums in the last pass

    def _build(self) -> None:
        self.standardizer = Standardizer(self.schema)
        discrete, is_diagonal = _discrete_columns(self.schema), self.hparams["covariance"] == "diagonal"
        self._has_reals = discrete is None or bool(discrete.real)
        self._at_start = replace(self._at_start, diagonal=is_diagonal or not self._has_reals, discrete=discrete)
        for name in ("count", "moments", "tallies")[: 2 + (discrete is not None)]:
            self.register_buffer(name, torch.zeros(0, dtype=torch.float64))
        if discrete is not None:
            self.register_buffer("cluster_of", torch.zeros(0, dtype=torch.int64))

    @property
    def _most(self) -> int:
        return self.hparams["n_components"] or _MOST_COMPONENTS

    @property
    def _may_restate(self) -> bool:
        """Whether components might restate a category, which takes real columns for that to shift."""
        discrete = self._at_start.discrete
        return self.schema.inferred and discrete is not None and bool(discrete.real and discrete.categorical)

    def _find_clusters(self, search: Search) -> None:
        """Once the search is done, join the components that are one cluster."""

    def _initialize(self, rows: Tensor) -> None:
        if not self.mixture.diagonal:
            count, width = min(self.hparams["n_components"] or _FIRST_COMPONENTS, len(rows)), self.schema.width
            what = f"Full covariances of {width:,} columns"
            require_matrices(12 * count, width, rows.device, what, "use covariance=diagonal")
        self.standardizer.measure(rows)

    def _sample_size(self, width: int) -> int:
        """Splits are proposed from the sample, which takes many rows for each entry of a full covariance."""
        wanted = 0 if self._at_start.diagonal else min(40 * width**2, _SAMPLE_CELLS // width)
        return max(super()._sample_size(width), wanted)

    def _default_batch_size(self, n_rows: int, width: int) -> int:
        return max(256, 2**20 // width)

    def on_train_epoch_start(self) -> None:
        if self._state.search is not None:
            self._batch, self._current = 0, self._state.search.current
            self._assigner, count = self.mixture.assigner(self._current), self._current.count
            # Learning alpha after each memoized batch would make a GPU wait, so there it is held for the pass.
            self._alpha = None if count.is_cpu else self.mixture.weights(count).alpha

    def e_step(self, batch: Tensor) -> Sums:
        may_fill = not (self._state.is_complete or self.mixture.diagonal)
        must_fill = may_fill and (not batch.is_cpu or self.mixture.must_fill(batch))
        with threads.only(_pool(batch, must_fill)):
            sums = self._assigner.sums(self.standardizer(batch), must_fill)
        if self.hparams["memoized"] and self._state.search and not self._state.search.on_trial:
            self._swap_in(sums)
        return sums

    def _swap_in(self, sums: Sums) -> None:
        """The batch's new sums replace its old ones at once, so the next batch meets better clusters."""
        if self._batch < len(self._memory):
            self._current += sums + self._memory[self._batch].times(-1)
            self._assigner = self.mixture.assigner(self._current, self._alpha)
        self._memory[self._batch : self._batch + 1], self._batch = [sums], self._batch + 1

    def m_step(self, statistics: Sums) -> Iteration:
        search = self._state.search
        assert search is not None
        kept = search.observe(statistics, self._setting())
        if search.current is not statistics:  # the clusters have changed places
            self._memory = []
        return self._report(search, kept)

    def _setting(self) -> Setting:
        sample = self.standardizer(self._sample)
        return Setting(self._at_start, self._learned * self._has_reals, self._most, sample, self.tol)

    def _adopt_best(self, search: Search) -> None:
        self.count, self.moments = search.best.count, search.best.moments
        if self._at_start.discrete is not None:
            self.tallies, self.cluster_of = search.best.tallies, self.cluster_of[:0]
        self.fit_statistics = {"prior_variance": search.prior.variance, "mean_precision": search.prior.kappa}

    def _report(self, search: Search, kept: MoveKind | None) -> Iteration:
        self._adopt_best(search)
        if search.done and self._may_restate:
            self._find_clusters(search)
        self.fit_statistics["elbo"] = (search.bound + self._state.log_jacobian) / self._state.rows
        if kept:
            self.history.setdefault(f"moves/{kept}", []).append(len(self._curve()) + 1)
        return Iteration(self.fit_statistics["elbo"], {"clusters": self.n_clusters}, search.done)

    # The first pass counts the rows, and ends with a whole search on a sample of them.

    def _summarize(self, batch: Tensor) -> Statistics:
        if self._state.search is None:
            constant, discrete = self.standardizer.log_jacobian(batch).sum(), self._at_start.discrete
            return _Census(
                len(batch), batch.sum().isnan(), constant + (discrete.log_constant(batch).sum() if discrete else 0)
            )
        return self.e_step(batch)

    def _update(self, statistics: Sums | _Census) -> None:
        sample = self._sample.flatten(1).to(self.device)
        with threads.only(_pool(sample, self.mixture.must_fill(sample))):
            if isinstance(statistics, Sums):
                return super()._update(statistics)
            self._state = MixtureState(False, statistics.rows, statistics.log_jacobian.item(), not statistics.has_gaps)
            self._state.search = self._search_the_sample(self._setting())

    def _search_the_sample(self, setting: Setting) -> Search:
        search = self._converge(self._first_search(setting), setting, is_logged=len(setting.sample) == self._state.rows)
        if len(setting.sample) != self._state.rows:
            self._adopt_best(search := search.carried_to(self._state.rows))
        return search

    def _first_search(self, setting: Setting) -> Search:
        """A large sample is first searched in part, as the search begins with many clusters and takes many steps."""
        seed = self.trainer.strategy.broadcast(int(torch.randint(2**31 - 1, ())))
        few = Part(setting.sample).sample(super()._sample_size(self.schema.width))
        first = moves.start(self.mixture, few, self.hparams["n_components"] or _FIRST_COMPONENTS, seed)
        search = Search(first, first, self._at_start.prior)
        if len(few) < len(setting.sample):
            search = self._converge(search, replace(setting, sample=few)).carried_to(len(setting.sample))
        return search

    def _converge(self, search: Search, setting: Setting, is_logged: bool = False) -> Search:
        for _ in range(self.max_iter):
            kept = search.observe(search.model(setting).e_step(setting.sample, search.current), setting)
            if is_logged:
                self._end_iteration(self._report(search, kept))
            if search.done:
                break
        return search

    def _finish(self) -> None:
        self.fit_statistics |= {"n_clusters": self.n_clusters, "alpha": self.mixture.weights(self.count).alpha}
        self._memory = []
        if "variance" in self._learned and self.mixture.prior.variance <= VARIANCE_RANGE[0]:
            self.notes.append(
                "Some clusters are flat or all but points, as repeated values or dependent columns make them, so "
                "prior_variance is at its floor and the likelihood depends on it."
            )

    def _idle_options(self) -> dict[str, str]:
        return dict.fromkeys(() if self._has_reals else ("prior_variance", "mean_precision"), "to real columns")

    def _held_data(self) -> str | None:
        is_tiny = (self.count >= 0.5) & (self.count < FEWEST_SHOWN - 0.5)
        return "the sums of clusters of one or two rows, which give those rows away" if is_tiny.any() else None

    def _review(self, train: Part) -> None:
        if self.n_clusters > 1:
            self.notes += on_outliers(self, train)
            self.notes += [] if self.schema.is_image else on_discrete_columns(self, thin(train.rows, 2000))


class DPMixtureModule(MixtureModule):
    """A Dirichlet-process mixture of Gaussians, which finds its number of clusters, by variational inference.

    The weights come from stick-breaking: pi_k = V_k prod_{j<k} (1 - V_j), with V_k ~ Beta(1, alpha). Given the
    clusters' expected sizes N_k, the sticks' update is q(V_k) = Beta(1 + N_k, alpha + sum_{j>k} N_j).

    Parameters
    ----------
    n_components : int or None
        The truncation: the most components that may hold rows. None starts from 30, and splits them up to 200.
    alpha : float or None
        The concentration. Higher values favour more clusters. None learns it.
    alpha_shape : float
        The shape of the Gamma prior on a learned `alpha`.
    alpha_rate : float
        The rate of that prior.

    Examples
    --------
    >>> import lightning, torch
    >>> rows = torch.randn(100, 2) @ torch.randn(2, 6) + torch.randn(100, 6)
    >>> module = DPMixtureModule()
    >>> lightning.Trainer(max_epochs=10, barebones=True).fit(module, torch.utils.data.DataLoader(rows, 100))
    >>> weights, means, covariances = module.clusters()

    """

    name = "dp_mixture"
    title = "Dirichlet-process mixture"
    _weights_title = "Stick weights"

    @checked
    def __init__(
        self,
        *,
        n_components: PositiveInt | None = None,
        covariance: Covariance = "full",
        categories: bool = True,
        alpha: PositiveFloat | None = None,
        alpha_shape: PositiveFloat = 1.0,
        alpha_rate: PositiveFloat = 1.0,
        prior_variance: PositiveFloat | None = None,
        mean_precision: PositiveFloat | None = None,
        memoized: bool = False,
        max_iter: PositiveInt = 5000,
        tol: NonNegativeFloat = 1e-7,
    ) -> None:
        super().__init__(max_iter, tol)
        self.save_hyperparameters()
        self._configure(Sticks(alpha, alpha_shape, alpha_rate))

    def _idle_options(self) -> dict[str, str]:
        idle = ("alpha_shape", "alpha_rate") if self.hparams["alpha"] else ()
        return super()._idle_options() | dict.fromkeys(idle, "where alpha is learned")

    def _finish(self) -> None:
        super()._finish()
        if self._components_in_use == self._most:
            self.notes.append(f"The truncation is reached: all {self._most} clusters are in use; raise n_components.")

    def _find_clusters(self, search: Search) -> None:
        setting = self._setting()
        self.cluster_of = restating.clusters_of(search.model(setting), search.best, setting.sample)

    def _choices(self) -> list[str]:
        if (count := self._components_in_use) == self.n_clusters:
            return []
        return [f"components that only a category parts are joined, so {count} of them form {self.n_clusters} clusters"]


class FiniteMixtureModule(MixtureModule):
    """A mixture of a given number of Gaussians, with pi ~ Dirichlet(alpha, ..., alpha), by variational inference.

    Parameters
    ----------
    n_components : int
        The number of components. The fit warns when some stay empty.
    alpha : float
        The concentration of the Dirichlet prior, for each weight.

    Examples
    --------
    >>> import lightning, torch
    >>> rows = torch.randn(100, 2) @ torch.randn(2, 6) + torch.randn(100, 6)
    >>> module = FiniteMixtureModule(n_components=2)
    >>> lightning.Trainer(max_epochs=10, barebones=True).fit(module, torch.utils.data.DataLoader(rows, 100))
    >>> weights, means, covariances = module.clusters()

    """

    name = "finite_mixture"
    title = "Finite mixture"

    @checked
    def __init__(
        self,
        *,
        n_components: PositiveInt = 3,
        covariance: Covariance = "full",
        categories: bool = True,
        alpha: PositiveFloat = 1.0,
        prior_variance: PositiveFloat | None = None,
        mean_precision: PositiveFloat | None = None,
        memoized: bool = False,
        max_iter: PositiveInt = 5000,
        tol: NonNegativeFloat = 1e-7,
    ) -> None:
        super().__init__(max_iter, tol)
        self.save_hyperparameters()
        self._configure(Dirichlet(alpha, n_components))

    def _first_search(self, setting: Setting) -> Search:
        """Where components would be spent on restating a category, keep those that the other columns give instead."""
        search, discrete, hidden = super()._first_search(setting), self._at_start.discrete, set[int]()
        if discrete is None or not self._may_restate:
            return search
        sample, search = setting.sample, self._converge(search, setting)
        sums, prior, tries_moves = search.best, search.prior, True
        while parting := restating.parting_columns(discrete, sums) - hidden:
            hidden |= parting
            blind = replace(setting, sample=sample.index_fill(1, sample.new_tensor([*hidden]).long(), torch.nan))
            found, labels = self._converge(super()._first_search(blind), blind), sample.new_zeros(len(sample)).long()
            found.model(blind).e_step(blind.sample, found.best, labels)
            other = self._at_start.sums_of(self._at_start.filled(sample, sample.new_zeros(len(discrete.real))), labels)
            if len(other.count) > 1 and not parting <= restating.parting_columns(discrete, other):
                sums, prior, tries_moves = other, found.prior, False
        return Search(sums, sums, prior, learns_prior=search.learns_prior, tries_moves=tries_moves)

    def _finish(self) -> None:
        super()._finish()
        if self.n_clusters < (most := self.hparams["n_components"]):
            self.notes.append(f"The rows support {self.n_clusters} of the {most} components; the others stay empty.")
