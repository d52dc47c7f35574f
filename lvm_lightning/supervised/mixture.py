"""The distribution of each row's targets where the hyperparameters are not known: a mixture over draws of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from lvm_lightning.supervised.outcomes import LevelOutcome, Outcome, least_count
from lvm_lightning.supervised.predictive import TargetPredictive, bounded


@dataclass(frozen=True)
class PredictiveMixture:
    """It answers as a `TargetPredictive` does. All its components have one kind of likelihood, and the same bounds."""

    components: Sequence[TargetPredictive]
    log_weights: Tensor  # (components, rows or 1); each row's weights add up to 1

    is_gaussian = False

    @classmethod
    def of(cls, components: Sequence[TargetPredictive]) -> Self | TargetPredictive:
        """Weigh the components equally. A single one is its own mixture."""
        if len(components) == 1:
            return components[0]
        return cls(components, components[0].mean.new_zeros(len(components), 1).log_softmax(0))

    @classmethod
    def left_out(cls, components: Sequence[TargetPredictive], y: Tensor) -> Self | TargetPredictive:
        """Weigh each row's leave-one-out predictions as the draws would be without that row: by 1 / p(y | the rest).

        The weights are cut off at their mean times the root of their number, so that no one draw decides a row.
        """
        if len(components) == 1:
            return components[0]
        log_weights = (-torch.stack([each.log_prob(y) for each in components])).log_softmax(0)
        return cls(components, log_weights.exp().clamp(max=len(components) ** -0.5).log().log_softmax(0))

    @property
    def outcome(self) -> Outcome:
        """One component's, which shows the kind."""
        return self.components[0].outcome

    @property
    def mean(self) -> Tensor:
        """That of the latent function, as is the `variance`."""
        return self._average([each.mean for each in self.components])

    @property
    def variance(self) -> Tensor:
        return self._pooled([(each.mean, each.variance) for each in self.components])[1]

    def within(self, bounds: Tensor) -> Self:
        return replace(self, components=[each.within(bounds) for each in self.components])

    def _average(self, values: list[Tensor]) -> Tensor:
        """Differences from the first keep their digits where the values lie far from 0."""
        return values[0] + (self.log_weights.exp()[..., None] * (torch.stack(values) - values[0])).sum(0)

    def _pooled(self, moments: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        """Return the mixture's mean and variance from its components', by the law of total variance."""
        mean = self._average([own for own, _ in moments])
        return mean, self._average([variance + (own - mean).square() for own, variance in moments])

    def mean_and_std(self, noise: bool = True) -> tuple[Tensor, Tensor]:
        return bounded(*self._pooled([each.moments(noise) for each in self.components]), self.components[0].bounds)

    def log_prob(self, y: Tensor) -> Tensor:
        return (self.log_weights + torch.stack([each.log_prob(y) for each in self.components])).logsumexp(0)

    def cdf(self, y: Tensor) -> Tensor:
        return self._average([each.cdf(y) for each in self.components])

    def interval(self, level: float) -> tuple[Tensor, Tensor]:
        bounds = self.components[0].bounds
        lower, upper = (self._quantile(0.5 + side * level / 2) for side in (-1, 1))
        return (lower, upper) if bounds is None else (lower.clamp(*bounds), upper.clamp(*bounds))

    def _quantile(self, p: float) -> Tensor:
        """It lies between the least and the greatest of the components' own."""
        if isinstance(self.outcome, LevelOutcome):
            values = self.outcome.values
            return values[torch.stack([self.cdf(value.expand_as(self.mean)) < p for value in values[:-1]]).sum(0)]
        brackets = (each.outcome.bracket(p, each.mean, each.variance) for each in self.components)
        lows, highs = map(torch.stack, zip(*brackets, strict=True))
        low, high = lows.amin(0), highs.amax(0)
        if self.outcome.is_discrete:
            return least_count(self.cdf, p, low, high)
        if self.outcome.is_positive:
            return _crossing(
                lambda log_y: self.cdf(log_y.exp()), p, *(end.log().clamp(-700, 700) for end in (low, high))
            ).exp()
        return _crossing(self.cdf, p, low, high)


def _crossing(cdf: Callable[[Tensor], Tensor], p: float, a: Tensor, b: Tensor) -> Tensor:
    """Solve cdf(y) = p between a and b by the Illinois method, on normal scores, in which a cdf is nearly straight."""

    def excess(y: Tensor) -> Tensor:
        return torch.special.ndtri(cdf(y).clamp(1e-16, 1 - 1e-16)) - torch.special.ndtri(y.new_tensor(p))

    at_a, at_b = excess(a), excess(b)
    for _ in range(60):
        y = a.lerp(b, (at_a / (at_a - at_b)).nan_to_num(1).clamp(0, 1))
        if not (is_open := (at_b.abs() > 1e-10) & (y != b)).any():
            break
        at_y = excess(y := y.where(is_open, b))
        has_crossed = at_y * at_b < 0
        a, at_a, b, at_b = b.where(has_crossed, a), at_b.where(has_crossed, at_a / 2), y, at_y
    return b


AnyPredictive = TargetPredictive | PredictiveMixture
