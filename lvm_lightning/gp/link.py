"""How a Gaussian process's function reaches a target that is no plain number: a count, or one of a few levels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lvm_lightning.parts.likelihoods import Likelihood


@dataclass
class Linked(Likelihood):
    """A likelihood at offset + f. Where the target has `values`, a cell counts as the position of the nearest."""

    inner: Likelihood
    offset: float
    values: Tensor | None = None

    @property
    def support(self) -> str:  # type: ignore[override]
        return self.inner.support

    def _coded(self, y: Tensor) -> Tensor:
        if self.values is None:
            return y
        return (y[..., None] > (self.values[1:] + self.values[:-1]) / 2).sum(-1).to(y)

    def log_prob(self, y: Tensor, f: Tensor) -> Tensor:
        return self.inner.log_prob(self._coded(y), f + self.offset)

    def log_chances(self, f: Tensor) -> Tensor:
        return self.inner.log_chances(f + self.offset)

    def site(self, y: Tensor) -> tuple[Tensor, Tensor]:
        center, width = self.inner.site(self._coded(y))
        return center - self.offset, width

    def expected_log_prob(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return self.inner.expected_log_prob(self._coded(y), mean + self.offset, variance)

    def expected_moments(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.inner.expected_moments(mean + self.offset, variance)


def intercepts_of(gaps: Tensor) -> Tensor:
    """Return falling intercepts (1, levels - 1) about 0, since the process's own mean places them."""
    falling = -torch.cat([gaps.new_zeros(1), gaps.cumsum(0)])
    return (falling - falling.mean())[None]
