"""How a state-space model is fitted: EM, and L-BFGS once that crawls."""

from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from lvm_lightning.data.batches import Batches
from lvm_lightning.data.schema import Schema, Timing
from lvm_lightning.data.sequences import Sequences
from lvm_lightning.errors import InputError
from lvm_lightning.functional import threads
from lvm_lightning.functional.kalman import learning
from lvm_lightning.functional.kalman.inference import Posterior, System
from lvm_lightning.functional.kalman.learning import Expected, Freedom
from lvm_lightning.functional.kalman.starts import NOISE_FLOOR, Series
from lvm_lightning.functional.lbfgs import maximize
from lvm_lightning.functional.statistics import Statistics
from lvm_lightning.nn.state_space import StateSpace
from lvm_lightning.training import processes
from lvm_lightning.training.em import EMModule

_ROUND = 100  # iterations in an epoch
_CRAWL = 0.8  # an EM step that gains this share of the last one's gain
_SHARE_STEPS = 20_000
_SHUFFLERS = RandomSampler, SubsetRandomSampler, WeightedRandomSampler


@dataclass
class _Gathered(Statistics):
    batches: list[Sequences]


class StateSpaceEM(EMModule):
    """A series may span batches, so an epoch gathers them and takes a round of iterations.

    In each, the processes smooth their own share of the series, and add up the statistics.
    """

    system: StateSpace

    def _start(self, data: Series, series: int) -> tuple[System, list[Freedom]]:
        raise NotImplementedError

    def _build(self) -> None:
        self.system = StateSpace()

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
        lengths = Sequences(x, starts, starts).lengths()
        self._rows, self._shares = int((~x.isnan()).any(1).sum()), _shares(x, lengths)
        data = Series.of(x, lengths)
        start, self._freedom = self._start(data, len(lengths))
        if not self._state:
            self.system.set(start)
            self._state = {"crawls": False, "noise_floor": NOISE_FLOOR * data.change}
        # Most operations are too small to share out.
        with threads.only("torch" if len(x) * len(start.A) ** 2 > 100_000 else "none"):
            if not any(free.columns or free.floor is not None for free in self._freedom):
                self._log_iteration(self._expect(start).log_likelihood.item() / self._rows)
                self.converged = True
            elif self._state["crawls"]:
                self._climb()
            else:
                self._iterate()
        last = [Posterior(self.system.get(), *share).ends() for share in self._shares]
        self.system.end_mean, self.system.end_covariance = (torch.cat(parts) for parts in zip(*last, strict=True))
        self._shares, timing = [], self.schema.timing
        if timing is not None and not timing.ends:  # series from a DataLoader
            groups, ends = tuple(map(str, range(len(lengths)))), tuple(map(float, lengths))
            self.schema = replace(
                self.schema,
                timing=Timing(None, "series", groups=groups, ends=ends)
                if len(ends) > 1
                else Timing(groups=("",), ends=ends),
            )

    def _expect(self, system: System) -> Expected:
        rank, count = self.trainer.global_rank, self.trainer.world_size
        own = {
            j: learning.expect(Posterior(system, *share)) for j, share in enumerate(self._shares) if j % count == rank
        }
        own = {j: expected for share in self._gathered(own) for j, expected in share.items()}
        return reduce(add, (own[j] for j in sorted(own)))

    def _iterate(self) -> None:
        for _ in range(_ROUND):
            system = self.system.get()
            expected = self._expect(system)
            if self._iterated(expected.log_likelihood.item() / self._rows) and not self.hparams["quasi_newton"]:
                return
            a, b, c = [0, 0, *self.history["train/log_likelihood"]][-3:]
            is_slow = len(self.history["train/log_likelihood"]) >= 10 and c - b > _CRAWL * (b - a)
            if self.hparams["quasi_newton"] and (is_slow or self._is_over()):
                self._state["crawls"], self.converged = True, False
                return
            parts = zip(learning.regressions(system), expected.each(), self._freedom, strict=True)
            self.system.set(learning.with_regressions(system, [learning.maximized(*part) for part in parts]))

    def _climb(self) -> None:
        system, history = self.system.get(), self.history["train/log_likelihood"]
        here = self._expect(system)
        moved_by_states = system.C @ system.Q @ system.C.T
        surprises = system.Q, system.R + moved_by_states, system.initial_covariance
        parts = zip(learning.regressions(system), here.each(), self._freedom, surprises, strict=True)
        sizes, charts = zip(*(learning.chart(*part) for part in parts), strict=True)
        before = here.log_likelihood.item()

        def at(theta: Tensor) -> list[learning.Regression]:
            return [chart(own) for chart, own in zip(charts, theta.split(sizes), strict=True)]

        def gain(theta: Tensor) -> Tensor:
            moved = at(theta)
            with torch.no_grad():
                expected = self._expect(learning.with_regressions(system, moved))
            return (learning.with_gradient(expected, moved) - before) / self._rows

        left, origin = min(_ROUND, self.max_iter - len(history)), system.A.new_zeros(sum(sizes))
        found = maximize(
            gain, origin, None, left, 0.01 * self.tol, lambda v: self._log_iteration(v + before / self._rows)
        )
        if found.value > 0:
            self.system.set(learning.with_regressions(system, at(found.point)))
        # The search may stall for its coordinates' sake, so only a round that gains next to nothing is the last.
        self.converged = found.value <= self.tol * (10 if found.converged else left)


def _shares(x: Tensor, lengths: list[int]) -> list[tuple[Tensor, list[int]]]:
    """Runs of whole series. They do not depend on the number of processes, and so neither does the rounding."""
    count = min(len(lengths), max(2, len(x) // _SHARE_STEPS))
    runs = [run.tolist() for run in torch.tensor(lengths).tensor_split(count)]
    return list(zip(x.split([sum(run) for run in runs]), runs, strict=True))
