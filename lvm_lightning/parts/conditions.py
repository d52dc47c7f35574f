"""A row's condition as the networks see it: each category one-hot, and each number standardized."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lvm_lightning.data.schema import Column
from lvm_lightning.errors import InputError
from lvm_lightning.parts.posteriors import DiagonalNormal

_IDLE_SHARE = 2e-3  # of the posterior variance; such a dimension tells 0.001 nats about a row
_MOMENTUM = 0.03


def width_of(columns: Sequence[Column]) -> int:
    return sum(max(1, len(column.categories)) for column in columns)


def as_tensor(condition: Any, columns: Sequence[Column], rows: int) -> Tensor:
    """Return (rows, conditions), given one value or line for all rows, or one for each. A category is its position."""
    names = ", ".join(repr(column.name) for column in columns)
    if condition is None:
        raise InputError(f"This model is conditioned on {names}; give condition=.")
    values = torch.as_tensor(condition, dtype=torch.float64)
    values = (
        values.reshape(-1, len(columns))
        if values.ndim < 2 and values.numel() in (len(columns), rows * len(columns))
        else values
    )
    if values.shape not in ((1, len(columns)), (rows, len(columns))):
        raise InputError(
            f"condition has shape {tuple(values.shape)}; for {names} it must be ({rows}, {len(columns)}), or one line."
        )
    return values.expand(rows, -1)


def coded(values: Tensor, columns: Sequence[Column], checked: bool) -> Tensor:
    parts = []
    for column, cells in zip(columns, values.split(1, 1), strict=True):
        if column.categories:
            parts.append((cells == torch.arange(len(column.categories), device=cells.device)).to(cells))
        else:
            parts.append((cells - column.center) / column.scale)
        if checked and (wrong := parts[-1].sum(1) != 1 if column.categories else ~cells[:, 0].isfinite()).any():
            wanted = f"a category's position, 0 to {len(column.categories) - 1}" if column.categories else "a number"
            raise InputError(f"The condition {column.name!r} is {cells[wrong][0, 0]:g} in a row; it must be {wanted}.")
        if column.unchosen:  # their weights were never trained, so they count as the average of the other levels
            is_trained = cells.new_tensor([k not in column.unchosen for k in range(len(column.categories))])
            parts[-1] = is_trained * (parts[-1] + (1 - parts[-1] @ is_trained)[:, None] / is_trained.sum())
    return torch.cat(parts, 1)


class IdleUnits(nn.Module):
    """Gives each latent dimension that the model does not use one posterior for all rows, outside training.

    The means of such a dimension vary by a hundredth of its standard deviation. But they vary with the condition, which
    the encoder sees, and any method that rescales z would find it there.
    """

    running: Tensor  # (3, latent): the posterior means' mean and variance, and the mean log variance

    def __init__(self, latent_dim: int) -> None:
        super().__init__()
        self.register_buffer("running", torch.tensor([[0.0], [1], [0]]).repeat(1, latent_dim))

    @torch.no_grad()
    def watch(self, q: DiagonalNormal) -> None:
        if len(q.mean) > 1:
            self.running.lerp_(torch.stack([q.mean.mean(0), q.mean.var(0), q.log_var.mean(0)]), _MOMENTUM)

    def forward(self, q: DiagonalNormal) -> DiagonalNormal:
        mean, spread, log_var = self.running
        is_idle = spread < _IDLE_SHARE * log_var.exp()
        return DiagonalNormal(mean.where(is_idle, q.mean), log_var.where(is_idle, q.log_var))


class WithCondition(nn.Module):
    """A built-in network that gets the condition after its flat input, or with `as_planes` as further channels."""

    def __init__(self, network: nn.Module, as_planes: bool = False) -> None:
        super().__init__()
        self.network, self.as_planes = network, as_planes

    def join(self, x: Tensor, condition: Tensor) -> Tensor:
        if self.as_planes:
            return torch.cat([x, condition[..., None, None].expand(-1, -1, *x.shape[2:])], 1)
        return torch.cat([x.flatten(1), condition], 1)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        return self.network(self.join(x, condition))
