"""What keeps Adam steady in an encoder whose inputs, such as a spectrum's channels, all but determine each other."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lvm_lightning.data.statistics.sampling import thin

_FEWEST_ROWS, _MOST_ROWS, _CELLS = 32, 256, 2**21  # from which the pace is chosen
_REACH = 32  # learning rates by which one step may move a unit
_TOLERATED_PACE = 0.1
_LIMIT = 2  # times the usual norm of the gradient
_MEMORY = 20  # steps


class FirstLayers(NamedTuple):
    """The weights that a row's cells go through first, and a sample of their inputs (n, d)."""

    weights: list[Tensor]
    inputs: Tensor
    is_table: bool = True

    def pace(self) -> float | None:
        """Return None where plain Adam serves, as it does for most pictures and counts."""
        pace = steady_pace(self.inputs)
        return pace if self.is_table or pace < _TOLERATED_PACE else None


def rows_for_pace(sample: Tensor) -> Tensor:
    return thin(sample, min(_MOST_ROWS, max(_FEWEST_ROWS, _CELLS // sample.shape[1:].numel())))


def steady_pace(inputs: Tensor) -> float:
    """Return the share of the learning rate at which a dense layer over these inputs (n, d) learns steadily.

    Adam moves each weight by about the rate, and the weights of inputs that vary together all move the same way. So a
    step moves a unit by up to sqrt(d lambda) times the rate, where lambda is the inputs' largest principal variance.
    For a spectrum that is hundreds, and a few such steps send an encoder's log variances beyond return.
    """
    x = inputs.double().cpu()
    x = x.where(x.abs() < 1e100, math.nan)  # the fit itself will say what is wrong with such a cell
    x = (x - x.nanmean(0)).nan_to_num()
    largest = torch.linalg.eigvalsh(x @ x.T if len(x) < x.shape[1] else x.T @ x)[-1].item() / len(x)
    reach = math.sqrt(int(x.any(0).sum()) * max(0.0, largest))
    return _REACH / max(_REACH, reach)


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
