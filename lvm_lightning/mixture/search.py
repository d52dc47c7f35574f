"""Coordinate ascent with merge, split and delete moves (Hughes and Sudderth, 2013).

The search asks for one E-step at a time, so that a pass may span batches and processes.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from lvm_lightning.mixture import moves
from lvm_lightning.mixture.components import ComponentPrior
from lvm_lightning.mixture.inference import Mixture, Sums

_STEPS_BETWEEN_MOVES = 10
_TRIAL_STEPS = 30
_LEAST_GAIN = 1e-6  # nats; less may be rounding
_EMPTY = 1e-12  # rows

MoveKind = Literal["merge", "split", "delete", "prune", "restart"]


@dataclass(frozen=True)
class Move:
    kind: MoveKind
    clusters: str  # their rough sizes and positions, since their order changes


@dataclass(frozen=True)
class Setting:
    model: Mixture
    learned: tuple[str, ...]  # of the prior's fields
    most: int
    sample: Tensor  # the rows that proposals are made from
    tol: float


@dataclass
class MoveSearch:
    """Take an E-step from `current`, and hand its sums to `observe`, until `done`.

    A move runs on trial, and replaces `best` only once its ELBO is higher.
    """

    current: Sums
    best: Sums
    prior: ComponentPrior
    costly_passes: bool = False  # so only the likeliest moves get one
    learns_prior: bool = False  # not at first, as the prior would come to favour the too many clusters of the start
    bound: float = -math.inf
    done: bool = False
    steps: int = 0  # since the last move
    gain: float = math.inf
    on_trial: Move | None = None
    trial_bounds: list[float] = field(default_factory=list)
    failed: list[Move] = field(default_factory=list)
    moved: bool = False  # since `failed` was last cleared
    tries_moves: bool = True

    def carried_to(self, rows: int) -> "MoveSearch":
        """Return a search that goes on from this one's best clusters, among more rows."""
        found = self.best.times(rows / float(self.best.count.sum()))
        return MoveSearch(
            found, found, self.prior, costly_passes=True, learns_prior=self.learns_prior, tries_moves=self.tries_moves
        )

    def observe(self, sums: Sums, setting: Setting) -> MoveKind | None:
        """Take the sums of an E-step, and return the kind of move that was accepted on them, if any."""
        sums, bound = _tidied(self.model(setting), sums)
        kept = None
        if not self.on_trial or bound > self.bound + _LEAST_GAIN:
            kept = self.on_trial.kind if self.on_trial else None
            self._accept(sums, self._learn_prior(sums, setting) if self.learns_prior else bound)
            is_due = self.steps % _STEPS_BETWEEN_MOVES == 0 or (self.moved and self.steps < 3 and self.gain < 1e-3)
            if kept or not (is_due or self.gain <= setting.tol):
                return kept
        elif self._is_promising(bound):
            self.current = sums
            return kept
        else:
            self.failed.append(self.on_trial)
        self._choose(setting)
        return kept

    def model(self, setting: Setting) -> Mixture:
        return replace(setting.model, prior=self.prior)

    def _learn_prior(self, sums: Sums, setting: Setting) -> float:
        best = self.model(setting).best_prior(sums.moments)
        self.prior = replace(self.prior, **{key: getattr(best, key) for key in setting.learned})
        return self.model(setting).elbo(sums)

    def _accept(self, sums: Sums, bound: float) -> None:
        if self.on_trial:
            is_slight = self.on_trial.kind == "restart" and bound < self.bound + 1  # it found the same factors again
            if is_slight:
                self.failed.append(self.on_trial)
            self.gain, self.steps, self.moved = math.inf, 0, self.moved or not is_slight
        else:
            self.gain, self.steps = (bound - self.bound) / float(sums.count.sum()), self.steps + 1
        self.current, self.best, self.bound, self.on_trial = sums, sums, bound, None

    def _is_promising(self, bound: float) -> bool:
        self.trial_bounds.append(bound)
        steps, bounds = len(self.trial_bounds), self.trial_bounds
        left = min(5 if self.costly_passes else 15, _TRIAL_STEPS - steps)
        return math.isfinite(bound) and (steps < 2 or bound + left * (bound - bounds[-2]) > self.bound + _LEAST_GAIN)

    def _choose(self, setting: Setting) -> None:
        """Choose the next move, or else plain steps. On convergence, retry failed moves if another has succeeded."""
        self.trial_bounds, has_converged = [], self.gain <= setting.tol
        move = self._next_move(setting)
        if move is None and setting.learned and not self.learns_prior:
            self.learns_prior, self.moved, has_converged = True, True, False
        if move is None and has_converged and self.moved:
            self.failed, self.moved = [], False
            move = self._next_move(setting)
        self.on_trial, self.current = move or (None, self.best)
        self.done = move is None and has_converged

    def _move(self, setting: Setting, kind: MoveKind, *clusters: int) -> Move:
        count, total = self.best.count, setting.model.totals(self.best.moments)
        total = total + self.best.tallies @ torch.arange(self.best.tallies.shape[1]).to(total).sin()
        marks = (f"{10 * math.log(count[k]):.0f}/{5 * total[k] / count[k]:z.0f}" for k in clusters)
        return Move(kind, " ".join(marks))

    def _next_move(self, setting: Setting) -> tuple[Move, Sums] | None:
        if not self.tries_moves:
            return None
        best, size = self.best, len(self.best.count)
        pairs = moves.merge_gains(self.model(setting), best) if size > 1 else []
        for rank, (gain, j, k) in enumerate(pairs):
            worth_trying = gain > 0 or (not self.costly_passes and rank < 3)
            is_new = worth_trying and (move := self._move(setting, "merge", j, k)) not in self.failed
            if is_new and (merged := self._merged(setting, best, j, k)):
                return move, merged
        smallest = 10 * float(best.count.sum()) / len(setting.sample) if self.costly_passes else math.inf
        for k in reversed(range(size if size > 1 else 0)):
            if best.count[k] < smallest and (move := self._move(setting, "delete", k)) not in self.failed:
                return move, moves.without(best, k)
        for k in range(size):
            is_new = (move := self._move(setting, "prune", k)) not in self.failed
            if is_new and (fewer := self.model(setting).pruned(best, k)):
                return move, fewer
        labels = self._labels(setting, best)
        for k in range(0 if setting.model.pools_sums else size):  # a factor that was switched off may be needed by now
            is_new = (move := self._move(setting, "restart", k)) not in self.failed
            if is_new and (fresh := moves.restarted(self.model(setting), best, setting.sample[labels == k], k)):
                return move, fresh
        return self._next_split(setting, pairs, labels)

    def _labels(self, setting: Setting, sums: Sums) -> Tensor:
        labels = setting.sample.new_zeros(len(setting.sample), dtype=torch.int64)
        self.model(setting).e_step(setting.sample, sums, labels)
        return labels

    def _merged(self, setting: Setting, sums: Sums, j: int, k: int) -> Sums | None:
        if setting.model.pools_sums:
            return moves.merged(sums, j, k)
        labels = self._labels(setting, sums)
        return moves.restarted(self.model(setting), sums, setting.sample[(labels == j) | (labels == k)], j, k)

    def _next_split(
        self, setting: Setting, pairs: list[tuple[float, int, int]], labels: Tensor
    ) -> tuple[Move, Sums] | None:
        best, model = self.best, self.model(setting)
        if setting.most <= len(best.count) <= 2:  # no two others could be merged to make room
            return None
        for k in range(len(best.count)):
            if (move := self._move(setting, "split", k)) in self.failed:
                continue
            halves = moves.split(model, best.take([k]), setting.sample[labels == k], self.costly_passes)
            rest: Sums | None = moves.without(best, k)
            if halves is not None and len(best.count) >= setting.most:  # at the truncation, two others are merged
                others = [(i, j) for _, i, j in pairs if k not in (i, j)]
                rest = self._merged(setting, best, *others[0]) if others else None
                rest = rest and moves.without(rest, k - sum(other < k for other in others[0]))
            if halves is not None and rest is not None:
                return move, moves.joined(rest, halves)
            self.failed.append(move)
        return None


def _tidied(model: Mixture, sums: Sums) -> tuple[Sums, float]:
    """Drop empty clusters and sort the sticks by size, unless that lowers the ELBO. Also return the ELBO."""
    sums = model.improved(sums)
    order = sums.count.argsort(descending=True, stable=True)
    order = order[sums.count[order] > _EMPTY]
    bound = model.elbo(sums)
    if len(order) == len(sums.count) and bool((order.diff() > 0).all()):
        return sums, bound
    ordered = sums.take(order)
    other = model.elbo(ordered)
    return (ordered, other) if other >= bound - 1e-13 * abs(bound) else (sums, bound)
