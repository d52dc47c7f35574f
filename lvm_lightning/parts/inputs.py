"""A predicting model's inputs as coordinates."""

import torch
from torch import Tensor, nn

from lvm_lightning.core.numerics.tracing import shows_any
from lvm_lightning.data.schema import Schema
from lvm_lightning.errors import InputError


def _corner(category: Tensor, count: int) -> Tensor:
    """Adding 0 times the category makes all coordinates of a missing one NaN."""
    is_own = category.round() == torch.arange(count, device=category.device)
    return torch.add(0 * category, is_own, alpha=0.5**0.5)


class Inputs(nn.Module):
    """Centres numbers and dates in their own units. Categories become one-hot, scaled to be at distance 1."""

    center: Tensor
    scale: Tensor  # of each column
    owner: Tensor  # each coordinate's column

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.columns = schema.input_columns
        self._corners = [len(column.categories) if column.kind == "categorical" else 0 for column in self.columns]
        bulks = zip((column.robust for column in self.columns), self._corners, strict=True)
        plain = [(0.0, 1.0) if n else (bulk.center, bulk.scale) for bulk, n in bulks]
        center, scale = torch.tensor(plain, dtype=torch.float64).T
        owner = torch.arange(len(plain)).repeat_interleave(torch.tensor(self._corners).clamp(min=1))
        for name, value in {"center": center, "scale": scale, "owner": owner}.items():
            self.register_buffer(name, value.contiguous())

    def forward(self, x: Tensor, is_checked: bool = True) -> Tensor:
        if x.ndim != 2 or x.shape[1] != len(self.columns):
            raise InputError(f"The model takes inputs of shape (rows, {len(self.columns)}), not {tuple(x.shape)}.")
        if is_checked and not x.requires_grad and shows_any(~x.nansum().isfinite()):
            for row, j in x.isinf().nonzero()[:1].tolist():
                raise InputError(f"Input {self.columns[j].name!r} is {x[row, j]} in data row {row + 1}; correct it.")
        x = x.to(self.center) - self.center
        if not any(self._corners):
            return x
        parts = zip(x.split(1, 1), self._corners, strict=True)
        return torch.cat([_corner(v, n) if n else v for v, n in parts], 1)

    def standardized(self, x: Tensor, is_checked: bool = True) -> Tensor:
        return self(x, is_checked) / self.scale[self.owner]

    def step(self) -> Tensor:
        """Return how far each coordinate moves with one unit of a number, or on entering a category."""
        return self.scale.new_tensor([0.5**0.5 if n else 1 for n in self._corners])[self.owner]

    def names(self) -> list[str]:
        """Return the coordinates' names."""
        labels = [
            [f"={c}" for c in column.categories] if n else [""]
            for column, n in zip(self.columns, self._corners, strict=True)
        ]
        return [column.name + label for column, own in zip(self.columns, labels, strict=True) for label in own]
