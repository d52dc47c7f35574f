"""The stopping rules of gradient training."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

_NEGLIGIBLE = 0.05  # of a schedule's highest rate, and of a curve's rise


def has_annealed(curve: list[float], rates: list[float]) -> bool:
    """Say whether the learning rate has run down, and the last epoch changed the score by a sliver of its rise."""
    if len(curve) < 3 or rates[-1] > _NEGLIGIBLE * max(rates):
        return False
    return abs(curve[-1] - curve[-2]) < _NEGLIGIBLE * (max(curve) - curve[0])


def is_collapse(curve: list[float], epochs_since_best: int) -> bool:
    """Say whether a training curve has lost half of what it had gained by the best epoch, and at least a nat a row.

    Overfitting cannot do that. Steps that are too long can, and may leave weights from which no step leads back.
    A few validation rows can miss that and choose such an epoch, so a curve far below its start counts too.
    """
    if epochs_since_best >= len(curve):
        return False
    then = curve[-1 - epochs_since_best]
    is_far_below_start = curve[0] - curve[-1] > 10 * max(1.0, abs(curve[0]))
    return is_far_below_start or then - curve[-1] > max(1.0, abs(then - curve[0]) / 2)


@dataclass
class Plateau:
    """Remembers the best weights, and counts the epochs since the score last rose by a margin."""

    best_score: float = -math.inf
    best_epoch: int = 0
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    score_to_beat: float = -math.inf
    stale_epochs: int = 0

    def check(self, score: float, epoch: int, weights: Callable[[], dict[str, Tensor]], margin: float) -> None:
        """Take in a score. An epoch may have several, or none."""
        if score > self.best_score:
            self.best_score, self.best_epoch, self.best_weights = score, epoch, weights()
        if score > self.score_to_beat:
            self.score_to_beat, self.stale_epochs = score + margin, -1  # this epoch's end brings it to 0

    def end_epoch(self) -> None:
        self.stale_epochs += 1

    def has_passed_a_third(self, patience: int, epochs_since_check: int) -> bool:
        third = math.ceil(patience / 3)
        return self.stale_epochs // third > max(0, self.stale_epochs - epochs_since_check) // third
