"""How a state-space model is fitted: EM, and L-BFGS once that crawls."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from lvm_lightning.data.batches import Batches
from lvm_lightning.data.schema import Schema, Timing
from lvm_lightning.data.series.sequences import Sequences
from lvm_lightning.data.text import listed
from lvm_lightning.errors import InputError
from lvm_lightning.functional import threads
from lvm_lightning.functional.kalman import learning
from lvm_lightning.functional.kalman.inference import System
from lvm_lightning.functional.kalman.learning import Freedom
from lvm_lightning.functional.kalman.likelihood import Likelihood, Steps
from lvm_lightning.functional.kalman.starts import NOISE_FLOOR, Series
from lvm_lightning.functional.statistics import Statistics
from lvm_lightning.nn.series_coding import SeriesCoding
from lvm_lightning.nn.state_space import StateSpace
from lvm_lightning.training import processes
from lvm_lightning.training.iterated import EMModule

_ROUND = 100  # iterations in an epoch
_CRAWL = 0.8  # an EM step that gains this share of the last one's gain
_SHUFFLERS = RandomSampler, SubsetRandomSampler, WeightedRandomSampler


@dataclass
class _Gathered(Statistics):
    batches: list[Sequences]


class StateSpaceEM(EMModule):
    """A series may span batches, so an epoch gathers them and takes a round of iterations.

    In each, the processes smooth their own share of the series, and add up the statistics.
    """

    system: StateSpace
    coding: SeriesCoding

    def _choose(self, steps: Steps) -> None:
        """Settle the structure, where the options leave it open."""
        raise NotImplementedError

    def _start(self, data: Series, series: int) -> tuple[System, list[Freedom]]:
        raise NotImplementedError

    def _build(self) -> None:
        self.system, self.coding = StateSpace(), SeriesCoding(self.schema)

    def _default_batch_size(self, n_rows: int, width: int) -> int:
        return n_rows

    def _rows_of(self, batch: Any) -> Any:
        """Batches (steps, columns) continue one another; those of (series, steps, columns) are whole series."""
        return batch if isinstance(batch, Sequences) else Sequences.of(super()._rows_of(batch), opens=False)

    def _look_at(self, loader: Any) -> tuple[Schema, Tensor]:
        if isinstance(loader, Batches):
            return super()._look_at(loader)
        batches = [self._rows_of(batch) for batch in loader]
        if isinstance(getattr(loader, "sampler", None), _SHUFFLERS) and not all(b.starts.any() for b in batches):
            raise InputError("The DataLoader shuffles the steps of a series; give it shuffle=False.")
        rows = torch.cat([batch.steps for batch in batches])
        return replace(Schema.of_tensor(rows), timing=Timing()), rows

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if processes.sampler_of(self.trainer, dataloader_idx) is not None:
            raise InputError(
                "A state-space model shares out whole series itself, so each process needs all batches; give the "
                "Trainer use_distributed_sampler=False."
            )
        return self._rows_of(batch)

    def _total(self, own: list[Statistics]) -> Statistics:
        return own[0]

    def e_step(self, batch: Any) -> _Gathered:
        return _Gathered([batch])

    def m_step(self, statistics: _Gathered) -> None:
        x = torch.cat([batch.steps for batch in statistics.batches]).double()
        starts = torch.cat([batch.starts for batch in statistics.batches])
        series = Sequences(x, starts, starts, statistics.batches[0].inputs)
        for j in x.isnan().all(0).nonzero()[:1, 0].tolist():
            raise InputError(
                f"The column {self.schema.value_names[j]!r} has no value in the training steps; leave it out."
            )
        if not self._state:
            self.coding.measure(series)
            with threads.only("none"):
                self._choose(self.coding(series))
        steps = self.coding(series)
        data, lengths = Series.of(*steps), steps.lengths
        likelihood = Likelihood(steps, self.trainer.global_rank, self.trainer.world_size, self._gathered)
        self._jacobian = self.coding.log_jacobian(steps).sum().item() / likelihood.rows
        start, freedom = self._start(data, len(lengths))
        if not self._state:
            self._require_determined(likelihood.undetermined(start))
            self.system.set(start)
            self._state = {"crawls": False, "noise_floor": NOISE_FLOOR * data.change}
        # Most operations are too small to share out.
        with threads.only("torch" if len(x) * len(start.A) ** 2 > 100_000 else "none"):
            if not any(free.columns or free.floor is not None for free in freedom):
                self._log_iteration(likelihood.expect(start).log_likelihood.item() / likelihood.rows + self._jacobian)
                self.converged = True
            elif self._state["crawls"]:
                self._climb(likelihood, freedom)
            else:
                self._iterate(likelihood, freedom)
        self.coding.coefficient_mean, self.coding.coefficient_root = found = likelihood.coefficients(self.system.get())
        last = [share.posterior(self.system.get(), found).ends() for share in likelihood.shares]
        self.system.end_mean, self.system.end_covariance = (torch.cat(parts) for parts in zip(*last, strict=True))
        timing = self.schema.timing
        if timing is not None and not timing.ends:  # series from a DataLoader
            groups, ends = tuple(map(str, range(len(lengths)))), tuple(map(float, lengths))
            self.schema = replace(
                self.schema,
                timing=Timing(None, "series", groups=groups, ends=ends)
                if len(ends) > 1
                else Timing(groups=("",), ends=ends),
            )

    def _require_determined(self, regressors: list[int]) -> None:
        if names := [repr(self.coding.names()[j]) for j in regressors]:
            raise InputError(
                f"The effect of {listed(names)} cannot be estimated: in the training steps it is constant, or the "
                "other inputs, the trend or the season could take its place. Leave it out."
            )

    def _iterate(self, likelihood: Likelihood, freedom: list[Freedom]) -> None:
        for _ in range(_ROUND):
            system = self.system.get()
            expected = likelihood.expect(system)
            bound = expected.log_likelihood.item() / likelihood.rows + self._jacobian
            if self._iterated(bound) and not self.hparams["quasi_newton"]:
                return
            a, b, c = [0, 0, *self.history["train/log_likelihood"]][-3:]
            is_slow = len(self.history["train/log_likelihood"]) >= 10 and c - b > _CRAWL * (b - a)
            if self.hparams["quasi_newton"] and (is_slow or self._is_over()):
                self._state["crawls"], self.converged = True, False
                return
            parts = zip(learning.regressions(system), expected.each(), freedom, strict=True)
            self.system.set(learning.with_regressions(system, [learning.maximized(*part) for part in parts]))

    def _climb(self, likelihood: Likelihood, freedom: list[Freedom]) -> None:
        left = min(_ROUND, self.max_iter - len(self.history["train/log_likelihood"]))
        system, found = likelihood.quasi_newton(
            self.system.get(), freedom, left, 0.01 * self.tol, lambda value: self._log_iteration(value + self._jacobian)
        )
        self.system.set(system)
        # The search may stall for its coordinates' sake, so only a round that gains next to nothing is the last.
        self.converged = found.value <= self.tol * (10 if found.converged else left)
