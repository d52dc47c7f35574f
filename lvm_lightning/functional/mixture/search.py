"""Coordinate ascent with moves. It asks for one E-step at a time, so a pass may span batches and processes."""

import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from lvm_lightning.functional.mixture import moves
from lvm_lightning.functional.mixture.components import Components, Prior
from lvm_lightning.functional.mixture.inference import Mixture, Sums

_STEPS_BETWEEN_MOVES = 10
_TRIAL_STEPS = 30
_LEAST_GAIN = 1e-6  # nats; less may be rounding
_EMPTY = 1e-12  # rows


@dataclass(frozen=True)
class Setting:
    model: Mixture
    learned: tuple[str, ...]  # of the prior's fields
    most: int
    sample: Tensor  # the rows that proposals are made from
    tol: float


@dataclass
class Search:
    """Take an E-step from `current`, and hand its sums to `observe`, until `done`.

    A move runs on trial, and replaces `best` only once its ELBO is higher.
    """

    current: Sums
    best: Sums
    prior: Prior
    frugal: bool = False  # a pass is dear, so only the likeliest moves get one
    learning: bool = False  # the prior; not among the first, too many clusters, which it would come to favour
    bound: float = -math.inf
    done: bool = False
    steps: int = 0  # since the last move
    gain: float = math.inf
    on_trial: str = ""
    trial_bounds: list[float] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    moved: bool = False  # since `failed` was last cleared

    def state(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def of_state(cls, state: dict[str, Any]) -> Self:
        sums = {name: Sums(**state[name]) for name in ("current", "best")}
        fields: dict[str, Any] = {**state, **sums, "prior": Prior(**state["prior"])}
        return cls(**fields)

    def carried_to(self, rows: int) -> "Search":
        """One that goes on from here among more rows."""
        found = self.best.times(rows / float(self.best.count.sum()))
        return Search(found, found, self.prior, frugal=True, learning=self.learning)

    def observe(self, sums: Sums, setting: Setting) -> str:
        """Returns the kind of move that this step has kept, if any."""
        sums, bound = _tidied(self.model(setting), sums)
        kept = ""
        if not self.on_trial or bound > self.bound + _LEAST_GAIN:
            kept = self.on_trial.partition(" ")[0]
            self._accept(sums, self._learn_prior(sums, setting) if self.learning else bound)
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
        best = Components.given(sums.moments, self.prior).best_prior()
        self.prior = replace(self.prior, **{name: getattr(best, name) for name in setting.learned})
        return self.model(setting).elbo(sums)

    def _accept(self, sums: Sums, bound: float) -> None:
        if self.on_trial:
            self.gain, self.steps, self.moved = math.inf, 0, True
        else:
            self.gain, self.steps = (bound - self.bound) / float(sums.count.sum()), self.steps + 1
        self.current, self.best, self.bound, self.on_trial = sums, sums, bound, ""

    def _is_promising(self, bound: float) -> bool:
        self.trial_bounds.append(bound)
        steps, bounds = len(self.trial_bounds), self.trial_bounds
        left = min(5 if self.frugal else 15, _TRIAL_STEPS - steps)
        return math.isfinite(bound) and (steps < 2 or bound + left * (bound - bounds[-2]) > self.bound + _LEAST_GAIN)

    def _choose(self, setting: Setting) -> None:
        """The next move to try; else plain steps; at rest, the moves once more if any was kept since they failed."""
        self.trial_bounds, at_rest = [], self.gain <= setting.tol
        move = self._next_move(setting)
        if move is None and setting.learned and not self.learning:
            self.learning, self.moved, at_rest = True, True, False
        if move is None and at_rest and self.moved:
            self.failed, self.moved = [], False
            move = self._next_move(setting)
        self.on_trial, self.current = move or ("", self.best)
        self.done = move is None and at_rest

    def _name(self, kind: str, *clusters: int) -> str:
        """Clusters change places, so they are known by their size and position, roughly."""
        count, total = self.best.count, self.best.moments[:, :, 1:, 0].sum((1, 2))
        marks = (f"{10 * math.log(count[k]):.0f}/{5 * total[k] / count[k]:z.0f}" for k in clusters)
        return " ".join([kind, *marks])

    def _next_move(self, setting: Setting) -> tuple[str, Sums] | None:
        best, size = self.best, len(self.best.count)
        pairs = moves.merge_gains(self.model(setting), best) if size > 1 else []
        for rank, (gain, j, k) in enumerate(pairs):
            worth_trying = gain > 0 or (not self.frugal and rank < 3)
            if worth_trying and (name := self._name("merge", j, k)) not in self.failed:
                return name, moves.merged(best, j, k)
        smallest = 10 * float(best.count.sum()) / len(setting.sample) if self.frugal else math.inf
        for k in reversed(range(size if size > 1 else 0)):
            if best.count[k] < smallest and (name := self._name("delete", k)) not in self.failed:
                return name, moves.without(best, k)
        return self._next_split(setting, pairs)

    def _next_split(self, setting: Setting, pairs: list[tuple[float, int, int]]) -> tuple[str, Sums] | None:
        best, model = self.best, self.model(setting)
        labels = setting.sample.new_zeros(len(setting.sample), dtype=torch.int64)
        model.e_step(setting.sample, best, labels)
        for k in range(len(best.count)):
            if (name := self._name("split", k)) in self.failed:
                continue
            halves = moves.split(model, best.take([k]), setting.sample[labels == k], self.frugal)
            rest = moves.without(best, k)
            if len(best.count) >= setting.most:  # the likeliest pair of the others makes room
                others = [(i - (i > k), j - (j > k)) for _, i, j in pairs if k not in (i, j)]
                halves, rest = (halves, moves.merged(rest, *others[0])) if others else (None, rest)
            if halves is not None:
                return name, moves.joined(rest, halves)
            self.failed.append(name)
        return None


def _tidied(model: Mixture, sums: Sums) -> tuple[Sums, float]:
    """Without empty clusters, and with the sticks in order of size, where that does not lower the ELBO."""
    order = sums.count.argsort(descending=True, stable=True)
    order = order[sums.count[order] > _EMPTY]
    bound = model.elbo(sums)
    if len(order) == len(sums.count) and bool((order.diff() > 0).all()):
        return sums, bound
    ordered = sums.take(order)
    other = model.elbo(ordered)
    return (ordered, other) if other >= bound - 1e-13 * abs(bound) else (sums, bound)
