"""Gradient clipping with a limit that follows the fit."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

_LIMIT = 2  # times the usual norm
_MEMORY = 20  # steps


@dataclass
class SpikeClipper:
    """Shortens a gradient that is over twice as long as the recent ones.

    A variance is the exponential of an output, so one batch's gradient can be a million times the usual. Adam would
    take several long steps after it, and then, dividing by its square, hardly move for thousands of steps.
    """

    usual_norm: Tensor  # 0 before the first step; it changes in place and is never read, for a CUDA graph's sake

    @torch.no_grad()
    def __call__(self, parameters: Iterable[Tensor]) -> None:
        weights = [weight for weight in parameters if weight.grad is not None]
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in weights]).to(self.usual_norm)  # type: ignore[misc]
        usual = self.usual_norm.where(self.usual_norm > 0, norm)
        limit = _LIMIT * usual
        torch.nn.utils.clip_grads_with_norm_(weights, 1.0, (norm / limit).nan_to_num(0))
        # In float16 a gradient may overflow, and that step is skipped.
        self.usual_norm.copy_(usual.lerp(norm.minimum(limit), 1 / _MEMORY).nan_to_num(0, 0))
