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


def has_later_level(condition: Any, columns: Sequence[Column], rows: int) -> Tensor:
    """Say for each row whether it has a level that was learned after the fit."""
    found = torch.zeros(rows, dtype=torch.bool)
    for column, cells in zip(columns, as_tensor(condition, columns, rows).T.cpu() if columns else (), strict=True):
        found |= torch.isin(cells, cells.new_tensor(column.later))
    return found


def average_level(column: Column) -> list[float]:
    """Return the code of a level that has not been learned: equal shares of those that the fit itself trained."""
    counts = [k not in (*column.unchosen, *column.later) for k in range(len(column.categories))]
    return [count / sum(counts) for count in counts]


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
            shares = cells.new_tensor(average_level(column))
            parts[-1] = is_trained * parts[-1] + (1 - parts[-1] @ is_trained)[:, None] * shares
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


class LaterLevels(nn.Module):
    """A network with a gain for each input, or an offset for each output, at each level that came after the fit.

    A level's own input can only shift the first hidden layer, and a batch changes each gene in a way of its own.
    """

    def __init__(self, network: nn.Module, columns: Sequence[Column], size: int, scales_inputs: bool) -> None:
        super().__init__()
        self.network, self.scales_inputs = network, scales_inputs
        self.weight = nn.Parameter(torch.zeros(size, width_of(columns)))  # 0 for all other inputs

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        own = condition @ self.weight.T
        if self.scales_inputs:
            return self.network(x * own.view_as(x).exp(), condition)
        return (output := self.network(x, condition)) + own.view_as(output)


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
