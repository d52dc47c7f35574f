"""The optimizer of the Fashion-MNIST preset. torch's own Muon takes no convolution, and works in bfloat16.

The configs that runs store name it by this path, so it must stay here.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

_QUINTIC = 3.4445, -4.775, 2.0315  # Jordan et al. (2024)
_MOMENTUM, _BETAS = 0.95, (0.9, 0.99)


def orthogonalized(matrix: Tensor) -> Tensor:
    """Keep the singular vectors, and bring the singular values near 1 by five Newton-Schulz steps."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalized(matrix.T).T
    matrix, (a, b, c) = matrix / (matrix.norm() + 1e-9), _QUINTIC
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix


class Muon(torch.optim.Optimizer):
    """Matrices and convolutions follow their orthogonalized momentum, and all other weights follow AdamW.

    Both kinds of step are scaled to about one size (Liu et al., 2025), so one learning rate serves.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float, weight_decay: float = 0.0) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                direction = (_matrix_step if weight.ndim in (2, 4) else _adam_step)(weight.grad, self.state[weight])
                weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])
        return loss


def _matrix_step(gradient: Tensor, state: dict[str, Any]) -> Tensor:
    if not state:
        state["momentum_buffer"] = torch.zeros_like(gradient)
    ahead = gradient.lerp(state["momentum_buffer"].lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM).flatten(1)
    return orthogonalized(ahead).mul_(0.2 * math.sqrt(max(ahead.shape))).reshape(gradient.shape)


def _adam_step(gradient: Tensor, state: dict[str, Any]) -> Tensor:
    if not state:
        state |= {"step": 0, "exp_avg": torch.zeros_like(gradient), "exp_avg_sq": torch.zeros_like(gradient)}
    state["step"] += 1
    mean = state["exp_avg"].lerp_(gradient, 1 - _BETAS[0]) / (1 - _BETAS[0] ** state["step"])
    square = state["exp_avg_sq"].lerp_(gradient.square(), 1 - _BETAS[1]) / (1 - _BETAS[1] ** state["step"])
    return mean / (square.sqrt() + 1e-8)
