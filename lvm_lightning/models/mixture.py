"""Gaussian mixtures by variational inference, with moves that find the number of clusters."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from lvm_lightning._options import checked
from lvm_lightning.data.splits.parts import Part
from lvm_lightning.data.text import listed
from lvm_lightning.functional import threads
from lvm_lightning.functional.memory import require_matrices
from lvm_lightning.functional.mixture import moves, predictive
from lvm_lightning.functional.mixture.components import VARIANCE_RANGE, Components, Prior
from lvm_lightning.functional.mixture.inference import Mixture, Sums
from lvm_lightning.functional.mixture.search import Search, Setting
from lvm_lightning.functional.mixture.weights import Dirichlet, Sticks
from lvm_lightning.functional.sampling import thin
from lvm_lightning.functional.statistics import Statistics
from lvm_lightning.nn.standardizer import Standardizer
from lvm_lightning.training.iterated import EMModule

Covariance = Literal["full", "diagonal"]

_LEAST_ROWS = 0.5  # a component with fewer is no cluster
_CHUNK = 65_536
_SAMPLE_CELLS = 2**22


@dataclass
class _Census(Statistics):
    rows: int
    has_gaps: Tensor
    log_jacobian: Tensor


def _pool(rows: Tensor, must_fill: bool) -> threads.Pool:
    """An E-step's time goes into large products, or where it fills gaps into torch's batched ones."""
    return "none" if rows.numel() <= 50_000 or not rows.is_cpu else "torch" if must_fill else "scipy"


class MixtureModule(EMModule):
    """The first pass counts the rows, and the clusters are sought on a sample of them.

    Unless that holds all rows, the search then goes on with a pass for each of its steps.
    """

    exhibits: ClassVar[tuple[str, ...]] = ("mixture",)
    _bound = "elbo"
    _scored_training_rows = 200_000

    count: Tensor
    moments: Tensor

    def _configure(self, weights: Sticks | Dirichlet) -> None:
        given = {"variance": self.hparams["prior_variance"], "kappa": self.hparams["mean_precision"]}
        self._learned = tuple(name for name, value in given.items() if value is None)
        prior = Prior(given["variance"] or 0.15, given["kappa"] or 0.05)
        self._at_start = Mixture(prior, weights, self.hparams["covariance"] == "diagonal")
        self._memory: list[Sums] = []  # each batch's sums in the last pass

    @property
    def mixture(self) -> Mixture:
        if not self.fit_statistics:
            return self._at_start
        prior = Prior(self.fit_statistics["prior_variance"], self.fit_statistics["mean_precision"])
        return replace(self._at_start, prior=prior)

    def _build(self) -> None:
        self.standardizer = Standardizer(self.schema)
        for name in ("count", "moments"):
            self.register_buffer(name, torch.zeros(0, dtype=torch.float64))

    def _initialize(self, rows: Tensor) -> None:
        if not self.mixture.diagonal:
            what, count = (
                f"Full covariances of {self.schema.width:,} columns",
                min(self.hparams["n_components"], len(rows)),
            )
            require_matrices(12 * count, self.schema.width, rows.device, what, "use covariance=diagonal")
        self.standardizer.measure(rows)

    def _sample_size(self, width: int) -> int:
        """Only many rows for each cell of a covariance can tell which splits deserve a pass."""
        wanted = 0 if self._at_start.diagonal else min(40 * width**2, _SAMPLE_CELLS // width)
        return max(super()._sample_size(width), wanted)

    def _default_batch_size(self, n_rows: int, width: int) -> int:
        return max(256, 2**20 // width)

    def on_train_epoch_start(self) -> None:
        self._batch = 0
        if "search" in self._state:
            self._search = Search.of_state(self._state["search"])
            self._assigner = self.mixture.assigner(self._search.current)

    def e_step(self, batch: Tensor) -> Sums | _Census:
        if "search" not in self._state:
            return _Census(len(batch), batch.sum().isnan(), self.standardizer.log_jacobian(batch).sum())
        must_fill = not self._state.get("is_complete") and self.mixture.must_fill(batch)
        with threads.only(_pool(batch, must_fill)):
            sums = self._assigner.sums(self.standardizer(batch), must_fill)
        if self.hparams["memoized"] and not self._search.on_trial:
            self._swap_in(sums)
        return sums

    def _swap_in(self, sums: Sums) -> None:
        """The batch's new sums replace its old ones at once, so the next batch meets better clusters."""
        if self._batch < len(self._memory):
            self._search.current += sums + self._memory[self._batch].times(-1)
            self._assigner = self.mixture.assigner(self._search.current)
        self._memory[self._batch : self._batch + 1], self._batch = [sums], self._batch + 1

    def m_step(self, statistics: Sums | _Census) -> None:
        sample = self.standardizer(self._sample)
        setting = Setting(self._at_start, self._learned, self.hparams["n_components"], sample, self.tol)
        with threads.only(_pool(sample, self.mixture.must_fill(sample))):
            if isinstance(statistics, _Census):
                self._state = {"rows": statistics.rows, "log_jacobian": statistics.log_jacobian.item()}
                self._state["is_complete"] = not statistics.has_gaps
                self._search_the_sample(setting)
            else:
                self._record_step(self._search.observe(statistics, setting))
                if self._search.current is not statistics:  # the clusters have changed places
                    self._memory = []
        self._state["search"] = self._search.state()

    def _search_the_sample(self, setting: Setting) -> None:
        """First a few of its rows, if it is large: the search begins with many clusters and takes many steps."""
        seed, total = self.trainer.strategy.broadcast(int(torch.randint(2**31 - 1, ()))), self._state["rows"]
        few = Part(setting.sample).sample(super()._sample_size(self.schema.width))
        first = moves.start(self.mixture, few, setting.most, seed)
        self._search = Search(first, first, self._at_start.prior)
        if len(few) < len(setting.sample):
            self._search_among(replace(setting, sample=few))
            self._search = self._search.carried_to(len(setting.sample))
        self._search_among(setting)
        if len(setting.sample) != total:
            self._search = self._search.carried_to(total)
            self._adopt_best()

    def _search_among(self, setting: Setting) -> None:
        search = self._search
        for _ in range(self.max_iter):
            kept = search.observe(search.model(setting).e_step(setting.sample, search.current), setting)
            if len(setting.sample) == self._state["rows"]:
                self._record_step(kept)
            if search.done:
                break

    def _adopt_best(self) -> None:
        best, prior = self._search.best, self._search.prior
        self.count, self.moments = best.count, best.moments
        self.fit_statistics = {"prior_variance": prior.variance, "mean_precision": prior.kappa}

    def _record_step(self, kept: str) -> None:
        self._adopt_best()
        self.fit_statistics["elbo"] = (self._search.bound + self._state["log_jacobian"]) / self._state["rows"]
        self.converged = self._search.done
        steps = len(self._log_iteration(self.fit_statistics["elbo"], {"clusters": self.n_clusters}))
        if kept:
            self.history.setdefault(f"moves/{kept}", []).append(steps)

    def _finish(self) -> None:
        self.fit_statistics |= {"n_clusters": self.n_clusters, "alpha": self.mixture.weights(self.count).alpha}
        self._memory = []
        if "variance" in self._learned and self.mixture.prior.variance <= VARIANCE_RANGE[0]:
            self.notes.append(
                "Some clusters are flat or all but points, as repeated values or dependent columns make them, so "
                "prior_variance is at its floor and the likelihood depends on it."
            )

    def _review(self, train: Part) -> None:
        sizes = self.count.sort(descending=True).values[: self.n_clusters]
        if len(sizes) > 1 and (lone := (sizes < 1.5).nonzero()[:, 0].tolist()):
            self._note_outliers(train, lone)
        if len(sizes) > 1 and not self.schema.is_image:
            self._note_ruling_columns(thin(train.rows, 2000))

    def _note_outliers(self, train: Part, lone: list[int]) -> None:
        chances, places = self.cluster_probabilities(train.rows)[:, lone].max(0)
        index = range(1, len(train) + 1) if train.keys is None else train.keys.index
        found = zip(lone, chances.tolist(), places.tolist(), strict=True)
        named = [f"cluster {k}" + f" (row {index[place]})" * (chance > 0.5) for k, chance, place in found]
        self.notes.append(
            f"A cluster of one row is an outlier, not a group: {listed(named)}. The other rows form "
            f"{self.n_clusters - len(lone)} cluster(s)."
        )

    def _note_ruling_columns(self, rows: Tensor) -> None:
        """A cluster that sits on one value of a column has a density without bound, which outweighs the others."""
        labels = self.cluster_probabilities(rows).argmax(1).cpu()
        on_one_value = torch.zeros(self.schema.width)
        for own in (rows[labels == k] for k in (labels.bincount() >= 5).nonzero()[:, 0]):
            is_flat = (own == own.nanmedian(0).values).sum(0) >= 0.97 * (~own.isnan()).sum(0).clamp(min=1)
            on_one_value += is_flat * len(own) / len(rows)
        if ruling := [repr(self.schema.columns[j].name) for j in (on_one_value > 0.25).nonzero()[:, 0].tolist()]:
            self.notes.append(
                f"The clusters follow single values of {listed(ruling)}, as they do when a column has few distinct "
                "values, and may say little about the other columns. Leave it out, or give it as data.label."
            )

    # The fitted model. Its clusters come in order of size.

    @property
    def n_clusters(self) -> int:
        return max(1, int((self.count >= _LEAST_ROWS).sum()))

    def _predictive(self) -> tuple[Tensor, Components]:
        """Weights and components. The last is the prior, for a row that opens a new cluster."""
        order = self.count.argsort(descending=True, stable=True)
        weights = self.count.new_tensor(self.mixture.weights(self.count).expected)[order]
        moments = F.pad(self.moments[order], (0, 0, 0, 0, 0, 0, 0, 1))
        return torch.cat([weights, (1 - weights.sum()).clamp(min=0)[None]]), Components.given(
            moments, self.mixture.prior
        )

    def _joint(self, x: Tensor) -> Iterator[tuple[Tensor, Tensor, predictive.Predicted]]:
        """Positions of rows, and their log p(row, cluster) as (clusters, n), in standardized units."""
        weights, components = self._predictive()
        for start in range(0, len(x), _CHUNK):
            for part in predictive.predicted(self.standardizer(x[start : start + _CHUNK]), components):
                yield start + part.rows, part.log_density + weights.log()[:, None], part

    def log_likelihood(self, x: Tensor) -> Tensor:
        """The posterior predictive of each row's observed cells: a mixture of Student-t densities."""
        scores = torch.cat([self.standardizer.log_jacobian(part) for part in x.split(_CHUNK)])
        for rows, joint, _ in self._joint(x):
            scores[rows] += joint.logsumexp(0)
        return scores

    def cluster_probabilities(self, x: Tensor) -> Tensor:
        """(n, n_clusters)."""
        clusters = self.n_clusters
        chances = self.count.new_empty(len(x), clusters)
        for rows, joint, _ in self._joint(x):
            chances[rows] = joint[:clusters].softmax(0).T
        return chances

    def impute(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The rows with their gaps filled, and each cell's standard deviation."""
        mean, variance = self.count.new_empty(2, *x.shape)
        for rows, joint, part in self._joint(x):
            shares = joint.softmax(0)[..., None]
            mean[rows] = (shares * part.mean).sum(0)
            variance[rows] = (shares * (part.variance + (part.mean - mean[rows]).square())).sum(0)
        return self.standardizer.filled(x, mean, variance)

    def sample(self, n: int) -> Tensor:
        weights, components = self._predictive()
        return self.standardizer.undo(predictive.sample(components, weights.multinomial(n, replacement=True)))

    def clusters(self) -> tuple[Tensor, Tensor, Tensor]:
        """Expected weights, means and covariances in the data's units. Diagonal covariances are (clusters, d)."""
        (weights, components), unit, kept = self._predictive(), self.standardizer.unit, slice(self.n_clusters)
        covariance = components.covariance()[kept]
        covariance = (
            covariance.flatten(1) * unit**2 if self.mixture.diagonal else covariance[:, 0] * unit * unit[:, None]
        )
        return weights[kept], self.standardizer.undo(components.mean[kept].flatten(1)).flatten(1), covariance


class DPMixtureModule(MixtureModule):
    """Weights by stick-breaking, with rows in at most `n_components` clusters. docs/mixtures.md has the options."""

    name = "dp_mixture"
    title = "Dirichlet-process mixture"

    @checked
    def __init__(
        self,
        *,
        n_components: PositiveInt = 30,
        covariance: Covariance = "full",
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
        self.save_hyperparameters(logger=False)
        self._configure(Sticks(alpha, alpha_shape, alpha_rate))

    def _idle_options(self) -> dict[str, str]:
        return dict.fromkeys(("alpha_shape", "alpha_rate") if self.hparams["alpha"] else (), "where alpha is learned")

    def _finish(self) -> None:
        super()._finish()
        if self.n_clusters == self.hparams["n_components"]:
            self.notes.append(
                f"The truncation is reached: all {self.n_clusters} clusters are in use; raise n_components."
            )


class FiniteMixtureModule(MixtureModule):
    """`n_components` weights under a Dirichlet(alpha, ..., alpha) prior."""

    name = "finite_mixture"
    title = "Finite Gaussian mixture"

    @checked
    def __init__(
        self,
        *,
        n_components: PositiveInt = 3,
        covariance: Covariance = "full",
        alpha: PositiveFloat = 1.0,
        prior_variance: PositiveFloat | None = None,
        mean_precision: PositiveFloat | None = None,
        memoized: bool = False,
        max_iter: PositiveInt = 5000,
        tol: NonNegativeFloat = 1e-7,
    ) -> None:
        super().__init__(max_iter, tol)
        self.save_hyperparameters(logger=False)
        self._configure(Dirichlet(alpha, n_components))

    def _finish(self) -> None:
        super()._finish()
        if self.n_clusters < (most := self.hparams["n_components"]):
            self.notes.append(f"The rows support {self.n_clusters} of the {most} components; the others stay empty.")
