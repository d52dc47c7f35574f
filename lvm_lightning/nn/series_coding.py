"""A user's series as a state-space model sees them: logarithms of some columns, and standardized regressors."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lvm_lightning.data.schema import Schema
from lvm_lightning.data.series.sequences import Sequences
from lvm_lightning.errors import InputError
from lvm_lightning.functional.kalman.likelihood import Coefficients, Steps


class Predictive(NamedTuple):
    """Cells that are Gaussian or, in the `logged` columns, whose logarithms are."""

    location: Tensor
    variance: Tensor
    logged: Tensor

    def mean(self) -> Tensor:
        return (self.location + self.variance / 2).exp().where(self.logged, self.location)

    def std(self) -> Tensor:
        return (self.mean() * self.variance.expm1().sqrt()).where(self.logged, self.variance.sqrt())

    def quantile(self, z: float) -> Tensor:
        """Return the quantile at the probability that the standard normal has below z."""
        limit = self.location + z * self.variance.sqrt()
        return limit.exp().where(self.logged, limit)


class SeriesCoding(nn.Module):
    """A category becomes an indicator for each level but its first, so its coefficients are differences from that."""

    logged: Tensor  # for each column
    center: Tensor  # of each regressor
    scale: Tensor
    coefficient_mean: Tensor
    coefficient_cov_sqrt: Tensor

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.schema, self.inputs = schema, schema.timing.inputs if schema.timing else ()
        self.register_buffer("logged", torch.tensor([column.kind == "positive" for column in schema.columns]))
        size = len(self.names())
        shapes = {"center": (size,), "scale": (size,), "coefficient_mean": (schema.width, size)}
        for name, shape in (shapes | {"coefficient_cov_sqrt": (schema.width, size, schema.width * size)}).items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float64))

    def names(self) -> list[str]:
        """Return the regressors' names."""
        levels = ([f"={level} vs {c.categories[0]}" for level in c.categories[1:]] or [""] for c in self.inputs)
        return [column.name + level for column, own in zip(self.inputs, levels, strict=True) for level in own]

    def _regressors(self, inputs: Tensor) -> Tensor:
        parts = [inputs[:, :0]]
        for cells, column in zip(inputs.T, self.inputs, strict=True):
            size = len(column.categories)
            part = F.one_hot(cells.nan_to_num().long(), size)[:, 1:].to(cells) if size else cells[:, None]
            parts.append(part.where(~cells.isnan()[:, None], torch.nan))
        return torch.cat(parts, 1)

    def measure(self, series: Sequences) -> None:
        if series.inputs is not None:
            regressors = self._regressors(series.inputs.to(self.center))[~series.steps.isnan().all(1)]
            self.center, spread = regressors.mean(0), regressors.std(0, correction=0)
            self.scale = spread.where(spread > 1e-14 * self.center.abs(), torch.inf)  # a constant one becomes 0

    def forward(self, series: Sequences) -> Steps:
        """An absent step has its regressors at their training mean."""
        x = self.schema.flatten(series.steps, torch.float64)
        if self.logged.any():
            for step, j in ((x <= 0) & self.logged).nonzero()[:1].tolist():
                raise InputError(
                    f"{self.schema.value_names[j]!r} is {x[step, j]:g} at step {step + 1}, and structure=auto chose to "
                    "model its logarithm. Make that cell missing, or fit with structure=local_level or local_trend."
                )
            x = x.log().where(self.logged, x)
        if not self.inputs:
            return Steps(x, series.lengths(), x[:, :0])
        if series.inputs is None:
            raise InputError(f"This model was fitted with inputs; give {', '.join(c.name for c in self.inputs)} too.")
        design = (self._regressors(series.inputs.to(x)) - self.center) / self.scale
        return Steps(x, series.lengths(), design.nan_to_num())

    def log_jacobian(self, steps: Steps) -> Tensor:
        """Return what the logarithms add to each step's log density."""
        return -steps.x[:, self.logged].nansum(1)

    def undo(self, x: Tensor) -> Tensor:
        return x.exp().where(self.logged, x)

    def get(self) -> Coefficients:
        return Coefficients(self.coefficient_mean, self.coefficient_cov_sqrt)

    def in_own_units(self) -> tuple[Tensor, Tensor]:
        """Return the coefficients and their standard errors for one unit of each input, both (columns, regressors)."""
        return self.coefficient_mean / self.scale, self.coefficient_cov_sqrt.norm(dim=2) / self.scale
