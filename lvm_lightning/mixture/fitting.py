"""A mixture's passes: coordinate ascent, with moves between the steps."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lvm_lightning.core.numerics import threads
from lvm_lightning.core.numerics.statistics import Statistics
from lvm_lightning.core.training.inference import FitState, Inference
from lvm_lightning.core.training.passes import Iteration
from lvm_lightning.data.splits.parts import SAMPLE_ROWS, Part
from lvm_lightning.mixture import moves, restating
from lvm_lightning.mixture.inference import Sums
from lvm_lightning.mixture.search import MoveKind, MoveSearch, Setting

FIRST_COMPONENTS = 30  # where their number is not given
_FIRST_OF_FACTORS = 16  # fewer, as each needs enough rows to show its factors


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
    search: MoveSearch | None = None  # None in the first pass


def _pool(rows: Tensor, must_fill: bool) -> threads.Pool:
    """An E-step's time goes into large products, or where it fills gaps into torch's batched ones."""
    return "none" if rows.numel() <= 50_000 or not rows.is_cpu else "torch" if must_fill else "scipy"


class CoordinateAscent(Inference):
    state_type = MixtureState
    state: MixtureState

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._memory: list[Sums] = []  # each batch's sums in the last pass

    def forget(self) -> None:
        vars(self).update(vars(type(self)(self.model)), _current=None, _assigner=None)

    @property
    def _may_restate(self) -> bool:
        """Whether components might restate a category, which takes real columns for that to shift."""
        discrete = self.model._at_start.discrete
        is_open = self.model.schema.inferred and self.model._at_start.pools_sums
        return is_open and discrete is not None and bool(discrete.real and discrete.categorical)

    def _find_clusters(self, search: MoveSearch) -> None:
        """Once the search is done, join the components that are one cluster."""

    def begin_pass(self) -> None:
        if self.state.search is not None:
            self._batch, self._current = 0, self.state.search.current
            self._assigner, count = self.model.mixture.assigner(self._current), self._current.count
            # Learning alpha after each memoized batch would make a GPU wait, so there it is held for the pass.
            self._alpha = None if count.is_cpu else self.model.mixture.weights(count).alpha

    def _e_step(self, batch: Tensor) -> Sums:
        may_fill = not (self.state.is_complete or self.model.mixture.diagonal)
        must_fill = may_fill and (not batch.is_cpu or self.model.mixture.must_fill(batch))
        with threads.only(_pool(batch, must_fill)):
            sums = self._assigner.sums(self.model.standardizer(batch), must_fill)
        if self.model.hparams["memoized"] and self.state.search and not self.state.search.on_trial:
            self._swap_in(sums)
        return sums

    def _swap_in(self, sums: Sums) -> None:
        """The batch's new sums replace its old ones at once, so the next batch meets better clusters."""
        if self._batch < len(self._memory):
            self._current += sums + self._memory[self._batch].times(-1)
            self._assigner = self.model.mixture.assigner(self._current, self._alpha)
        self._memory[self._batch : self._batch + 1], self._batch = [sums], self._batch + 1

    def _m_step(self, statistics: Sums) -> Iteration:
        search = self.state.search
        assert search is not None
        kept = search.observe(statistics, self._setting())
        if search.current is not statistics:  # the clusters have changed places
            self._memory = []
        return self._report(search, kept)

    def _setting(self) -> Setting:
        sample = self.model.standardizer(self.model._sample)
        return Setting(
            self.model._at_start, self.model._learned * self.model._has_reals, self.model._most, sample, self.model.tol
        )

    def _adopt_best(self, search: MoveSearch) -> None:
        self.model.count, self.model.moments = search.best.count, search.best.moments
        if self.model._at_start.discrete is not None:
            self.model.tallies, self.model.cluster_of = search.best.tallies, self.model.cluster_of[:0]
        self.model.fit_statistics = {"prior_variance": search.prior.variance, "mean_precision": search.prior.kappa}

    def _report(self, search: MoveSearch, kept: MoveKind | None) -> Iteration:
        self._adopt_best(search)
        if search.done and self._may_restate:
            self._find_clusters(search)
        self.model.fit_statistics["elbo"] = (search.bound + self.state.log_jacobian) / self.state.rows
        if kept:
            self.model.history.setdefault(f"moves/{kept}", []).append(len(self.model._curve()) + 1)
        return Iteration(self.model.fit_statistics["elbo"], {"clusters": self.model.n_clusters}, search.done)

    # The first pass counts the rows, and ends with a whole search on a sample of them.

    def statistics(self, batch: Tensor) -> Statistics:
        if self.state.search is None:
            constant, discrete = self.model.standardizer.log_jacobian(batch).sum(), self.model._at_start.discrete
            return _Census(
                len(batch), batch.sum().isnan(), constant + (discrete.log_constant(batch).sum() if discrete else 0)
            )
        return self._e_step(batch)

    def update(self, statistics: Sums | _Census) -> None:
        sample = self.model._sample.flatten(1).to(self.model.device)
        with threads.only(_pool(sample, self.model.mixture.must_fill(sample))):
            if isinstance(statistics, Sums):
                return self.model._end_iteration(self._m_step(statistics))
            self.state = MixtureState(False, statistics.rows, statistics.log_jacobian.item(), not statistics.has_gaps)
            self.state.search = self._search_the_sample(self._setting())

    def _search_the_sample(self, setting: Setting) -> MoveSearch:
        search = self._converge(self._first_search(setting), setting, is_logged=len(setting.sample) == self.state.rows)
        if len(setting.sample) != self.state.rows:
            self._adopt_best(search := search.carried_to(self.state.rows))
        return search

    def _first_search(self, setting: Setting) -> MoveSearch:
        """A large sample is first searched in part, as the search begins with many clusters and takes many steps."""
        seed = self.model.trainer.strategy.broadcast(int(torch.randint(2**31 - 1, ())))
        few = Part(setting.sample).sample(SAMPLE_ROWS)
        count = self.model.hparams["n_components"] or (
            FIRST_COMPONENTS if setting.model.pools_sums else _FIRST_OF_FACTORS
        )
        first = moves.start(self.model.mixture, few, count, seed)
        search = MoveSearch(first, first, self.model._at_start.prior, learns_prior=not setting.model.pools_sums)
        if len(few) < len(setting.sample):
            search = self._converge(search, replace(setting, sample=few)).carried_to(len(setting.sample))
        return search

    def _converge(self, search: MoveSearch, setting: Setting, is_logged: bool = False) -> MoveSearch:
        for _ in range(self.model.max_iter):
            kept = search.observe(search.model(setting).e_step(setting.sample, search.current), setting)
            if is_logged:
                self.model._end_iteration(self._report(search, kept))
            if search.done:
                break
        return search


class StickBreakingAscent(CoordinateAscent):
    def _find_clusters(self, search: MoveSearch) -> None:
        setting = self._setting()
        self.model.cluster_of = restating.clusters_of(search.model(setting), search.best, setting.sample)


class FiniteAscent(CoordinateAscent):
    def _first_search(self, setting: Setting) -> MoveSearch:
        """Where components would be spent on restating a category, keep those that the other columns give instead."""
        search, discrete, hidden = super()._first_search(setting), self.model._at_start.discrete, set[int]()
        if discrete is None or not self._may_restate:
            return search
        sample, search = setting.sample, self._converge(search, setting)
        sums, prior, tries_moves = search.best, search.prior, True
        while parting := restating.parting_columns(discrete, sums) - hidden:
            hidden |= parting
            blind = replace(setting, sample=sample.index_fill(1, sample.new_tensor([*hidden]).long(), torch.nan))
            found, labels = self._converge(super()._first_search(blind), blind), sample.new_zeros(len(sample)).long()
            found.model(blind).e_step(blind.sample, found.best, labels)
            other = self.model._at_start.sums_of(
                self.model._at_start.filled(sample, sample.new_zeros(len(discrete.real))), labels
            )
            if len(other.count) > 1 and not parting <= restating.parting_columns(discrete, other):
                sums, prior, tries_moves = other, found.prior, False
        return MoveSearch(sums, sums, prior, learns_prior=search.learns_prior, tries_moves=tries_moves)
