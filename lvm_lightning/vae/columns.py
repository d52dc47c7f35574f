"""The likelihood of a table's row: one factor for each column, by its type, and none for a missing cell."""

import math
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lvm_lightning.core.numerics.densities import normal_log_prob
from lvm_lightning.core.training.internals import HoldsConstants
from lvm_lightning.data.schema import Column, Schema
from lvm_lightning.data.statistics import logarithms
from lvm_lightning.parts import graded
from lvm_lightning.parts.counts import negative_binomial_log_prob
from lvm_lightning.vae.observation import MIN_STD, Likelihood, floored

_MOST_NOISE = 10.0  # a rare outcome says next to nothing of its logit, which other rows and the prior then hold


class _Block(HoldsConstants):
    """All columns of one type. Cells are (n, columns), with 0 in the gaps; output is (..., n, n_outputs)."""

    positions: Tensor
    center: Tensor
    scale: Tensor

    def __init__(self, schema: Schema, positions: list[int]) -> None:
        super().__init__()
        self.columns: list[Column] = [schema.columns[j] for j in positions]
        self.n_outputs = len(positions)
        units = [(column.robust.center, column.robust.scale) for column in self.columns]
        center, scale = torch.tensor(units, dtype=torch.float64).T.contiguous()
        self.hold(positions=torch.tensor(positions), center=center, scale=scale)

    def observe(self, x: Tensor) -> Tensor:
        """Return the cells in the units that the networks use, such as standardized ones."""
        return x

    def features(self, cells: Tensor) -> Tensor:
        """Return the encoder's input for these cells: (n, columns), or a one-hot block for each category column."""
        raise NotImplementedError

    def initialize(self, cells: Tensor, seen: Tensor) -> Tensor:
        """Return the output (n_outputs,) that fits the `seen` cells best without z."""
        raise NotImplementedError

    def log_prob(self, cells: Tensor, output: Tensor) -> Tensor:
        """Return log p(cell | z) of each cell, in the data's own units and not summed: (..., n, columns)."""
        raise NotImplementedError

    def sample(self, output: Tensor) -> Tensor:
        """Draw cells in the data's own units: (..., n, columns)."""
        raise NotImplementedError

    def sample_stretched(self, output: Tensor, stretch: Tensor) -> Tensor:
        """Draw cells with each column's noise widened by a factor, if its mean does not decide its spread."""
        return self.sample(output)

    def output_columns(self) -> Tensor:
        """Return the position in the table of the column that each output is for."""
        return self.positions

    def noise_variance(self, output: Tensor) -> Tensor:
        """Return the variance with which one cell measures each output: the inverse of its Fisher information."""
        raise NotImplementedError

    def moments(self, output: Tensor) -> Tensor:
        """Return the expectations that `summary` needs. A mixture's are the weighted mean of its parts'."""
        raise NotImplementedError

    def summary(self, moments: Tensor) -> tuple[Tensor, Tensor]:
        """Return each cell's best value in the user's units, and its standard deviation or probability."""
        mean, square = moments.double().chunk(2, -1)
        return mean, (square - mean.square()).clamp(min=0).sqrt()


class _Reals(_Block):
    """Gaussian, on standardized cells. Outputs: means, then log standard deviations unless those are `shared`."""

    log_ranges: Tensor  # of the columns whose logarithms are standardized

    def __init__(self, schema: Schema, positions: list[int], shared: bool) -> None:
        super().__init__(schema, positions)
        self.raw_log_std = nn.Parameter(torch.full((len(positions),), -1.0)) if shared else None
        self.n_outputs *= 1 if shared else 2
        self.hold(log_ranges=schema.log_ranges(positions))

    def gaussian(self, output: Tensor) -> tuple[Tensor, Tensor]:
        mean, raw = output.chunk(2, -1) if self.raw_log_std is None else (output, self.raw_log_std)
        return mean, floored(raw)

    def observe(self, x: Tensor) -> Tensor:
        return (logarithms.of(x, self.log_ranges) - self.center) / self.scale

    def features(self, cells: Tensor) -> Tensor:
        return cells

    def initialize(self, cells: Tensor, seen: Tensor) -> Tensor:
        return F.pad(cells.new_zeros(len(self.columns)), (0, self.n_outputs - len(self.columns)), value=-1.0)

    def log_prob(self, cells: Tensor, output: Tensor) -> Tensor:
        jacobian = -self.scale.log()
        if self.log_ranges.numel():
            jacobian = jacobian + logarithms.log_slopes(self.center + self.scale * cells, self.log_ranges)
        return normal_log_prob(cells, *self.gaussian(output)) + jacobian.to(cells.dtype)

    def sample(self, output: Tensor) -> Tensor:
        return self.sample_stretched(output, output.new_ones(()))

    def sample_stretched(self, output: Tensor, stretch: Tensor) -> Tensor:
        mean, log_std = self.gaussian(output)
        drawn = self.center + self.scale * (mean + stretch * log_std.exp() * torch.randn_like(mean))
        return logarithms.undo(drawn, self.log_ranges)

    def output_columns(self) -> Tensor:
        return self.positions.repeat(self.n_outputs // len(self.columns))

    def noise_variance(self, output: Tensor) -> Tensor:
        mean, log_std = self.gaussian(output)
        return F.pad(torch.exp(2 * log_std).expand_as(mean), (0, self.n_outputs - len(self.columns)))

    def moments(self, output: Tensor) -> Tensor:
        mean, log_std = (part.double() for part in self.gaussian(output))
        return torch.cat([mean, mean.square() + torch.exp(2 * log_std)], -1)

    def summary(self, moments: Tensor) -> tuple[Tensor, Tensor]:
        mean, std = super().summary(moments)
        return logarithms.moments(self.center + self.scale * mean, self.scale * std, self.log_ranges)


class _Counts(_Block):
    """Negative binomial with a learned shape for each column. Outputs: log means."""

    def __init__(self, schema: Schema, positions: list[int]) -> None:
        super().__init__(schema, positions)
        self.log_shape = nn.Parameter(torch.full((len(positions),), 2.0))

    def features(self, cells: Tensor) -> Tensor:
        return ((cells.log1p() - self.center.log1p()) / (self.scale / (1 + self.center)).log1p()).to(cells.dtype)

    def initialize(self, cells: Tensor, seen: Tensor) -> Tensor:
        return (self.center + 0.01).log().to(cells.dtype)

    def log_prob(self, cells: Tensor, output: Tensor) -> Tensor:
        shape = self.log_shape.double().exp()
        return negative_binomial_log_prob(cells.double(), output.double(), shape).to(output.dtype)

    def sample(self, output: Tensor) -> Tensor:
        shape = self.log_shape.exp()
        return torch.poisson(torch.distributions.Gamma(shape, shape / output.exp()).sample()).double()

    def noise_variance(self, output: Tensor) -> Tensor:
        return torch.exp(-output).clamp(max=_MOST_NOISE) + torch.exp(-self.log_shape)

    def moments(self, output: Tensor) -> Tensor:
        mean = output.double().exp()
        return torch.cat([mean, mean + mean.square() * (1 + torch.exp(-self.log_shape))], -1)

    def summary(self, moments: Tensor) -> tuple[Tensor, Tensor]:
        mean, std = super().summary(moments)
        return mean.round(), std


class _Categories(_Block):
    """Columns with equally many categories: a softmax each, which for two is a Bernoulli. Outputs: logits."""

    def __init__(self, schema: Schema, positions: list[int]) -> None:
        super().__init__(schema, positions)
        self.size = len(self.columns[0].categories)
        self.n_outputs = self.size * len(positions)

    def _one_hot(self, cells: Tensor) -> Tensor:
        return (cells[..., None] == torch.arange(self.size, device=cells.device)).to(cells.dtype)

    def _log_chances(self, output: Tensor) -> Tensor:
        return output.unflatten(-1, (-1, self.size)).log_softmax(-1)

    def features(self, cells: Tensor) -> Tensor:
        return self._one_hot(cells).flatten(1)

    def initialize(self, cells: Tensor, seen: Tensor) -> Tensor:
        return ((self._one_hot(cells) * seen[..., None]).sum(0) + 1).log().log_softmax(-1).flatten()

    def log_prob(self, cells: Tensor, output: Tensor) -> Tensor:
        return (self._log_chances(output) * self._one_hot(cells)).sum(-1)

    def sample(self, output: Tensor) -> Tensor:
        return torch.distributions.Categorical(logits=self._log_chances(output)).sample().double()

    def output_columns(self) -> Tensor:
        return self.positions.repeat_interleave(self.n_outputs // len(self.columns))

    def noise_variance(self, output: Tensor) -> Tensor:
        return torch.exp(-self._log_chances(output)).clamp(max=_MOST_NOISE).flatten(-2)

    def moments(self, output: Tensor) -> Tensor:
        return self._log_chances(output).flatten(-2).double().exp()

    def summary(self, moments: Tensor) -> tuple[Tensor, Tensor]:
        chance, category = moments.unflatten(-1, (-1, self.size)).max(-1)
        return category.double(), chance.clamp(max=1)


class _Ordinals(_Categories):
    """Graded responses with equally many levels. Outputs: one logit each, beside the column's learned intercepts."""

    levels: Tensor

    def __init__(self, schema: Schema, positions: list[int]) -> None:
        super().__init__(schema, positions)
        self.n_outputs, self.raw_intercepts = len(positions), nn.Parameter(torch.zeros(len(positions), self.size - 1))
        self.hold(levels=torch.full((len(positions),), self.size))

    def _log_chances(self, output: Tensor) -> Tensor:
        return graded.log_chances(output, graded.intercepts_of(self.raw_intercepts, self.levels))

    def features(self, cells: Tensor) -> Tensor:
        return ((cells - self.center) / self.scale).to(cells.dtype)

    def initialize(self, cells: Tensor, seen: Tensor) -> Tensor:
        if hasattr(self, "raw_intercepts"):
            self.raw_intercepts.data.copy_(graded.raw_for(cells.where(seen, math.nan), self.levels))
        return cells.new_zeros(self.n_outputs)

    def log_prob(self, cells: Tensor, output: Tensor) -> Tensor:
        return graded.log_prob(cells, output, graded.intercepts_of(self.raw_intercepts, self.levels))

    def noise_variance(self, output: Tensor) -> Tensor:
        """McCullagh's (1980) information about the location of a logistic that is cut into levels."""
        information = (1 - torch.exp(3 * self._log_chances(output)).sum(-1)) / 3
        return 1 / information.clamp(min=1 / _MOST_NOISE)

    def summary(self, moments: Tensor) -> tuple[Tensor, Tensor]:
        return graded.median_and_chance(moments.unflatten(-1, (-1, self.size)))


class Columns(Likelihood, HoldsConstants):
    """Observed rows keep NaN in their gaps, and list their columns block by block."""

    flags_gaps = True

    restore: Tensor
    feature_column: Tensor
    fences: Tensor  # (2, columns): the observed values below and above which a cell is wild

    def __init__(self, schema: Schema, shared: bool) -> None:
        super().__init__(schema)
        groups: dict[tuple[type[_Block] | None, int], list[int]] = {}
        for j, column in enumerate(schema.columns):
            kind = {"count": _Counts, "ordinal": _Ordinals}.get(column.kind, _Categories if column.categories else None)
            groups.setdefault((kind, len(column.categories)), []).append(j)
        self.blocks: list[_Block] = nn.ModuleList(  # type: ignore[assignment]
            _Reals(schema, at, shared) if kind is None else kind(schema, at) for (kind, _), at in groups.items()
        )
        self.hold(restore=torch.cat([b.positions for b in self.blocks]).argsort())
        sizes = torch.tensor([b.size if type(b) is _Categories else 1 for b in self.blocks for _ in b.columns])
        self.hold(feature_column=torch.arange(schema.width).repeat_interleave(sizes))
        self.n_outputs = sum(block.n_outputs for block in self.blocks)
        self.input_shape = (len(self.feature_column) + schema.width,)
        self._has_wild_cells = any(column.bulk for column in schema.columns)
        limits = torch.tensor([(c.robust.low, c.robust.high) for c in schema.columns], dtype=torch.float64)
        self.hold(fences=self.observe(limits.T, torch.float32))

    def without_parameters(self) -> Self:
        """Keep only what prepares the encoder's input."""
        for block in self.blocks:
            for name, _ in list(block.named_parameters()):
                delattr(block, name)
        return self

    def _cells(self, observed: Tensor) -> zip:
        return zip(self.blocks, observed.split([len(block.columns) for block in self.blocks], -1), strict=True)

    def _outputs(self, output: Tensor) -> zip:
        return zip(self.blocks, output.split([block.n_outputs for block in self.blocks], -1), strict=True)

    def _in_order(self, parts: list[Tensor]) -> Tensor:
        return torch.cat(parts, -1)[..., self.restore]

    def observe(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        x = self.schema.flatten(x, torch.float64)
        return torch.cat([block.observe(x[:, block.positions]) for block in self.blocks], 1).to(dtype)

    def learned_from(self, observed: Tensor) -> Tensor:
        """Turn wild cells, which are extreme outliers, into gaps, since one's gradient would drown all others."""
        if not self._has_wild_cells:
            return observed
        return observed.masked_fill((observed < self.fences[0]) | (observed > self.fences[1]), math.nan)

    def features(self, observed: Tensor) -> Tensor:
        """Return the cells, with 0 in the gaps, then a flag for each gap."""
        observed = self.learned_from(observed)
        gaps = observed.isnan()
        values = torch.cat([block.features(cells) for block, cells in self._cells(observed.nan_to_num())], 1)
        return torch.cat([values.masked_fill(gaps[:, self.feature_column], 0), gaps.to(values.dtype)], 1)

    def initialize(self, observed: Tensor) -> Tensor:
        return torch.cat([b.initialize(cells.nan_to_num(), ~cells.isnan()) for b, cells in self._cells(observed)])

    def log_prob(self, observed: Tensor, output: Tensor) -> Tensor:
        pairs = zip(self._cells(observed.nan_to_num()), self._outputs(output), strict=True)
        by_cell = torch.cat([block.log_prob(cells, part) for (block, cells), (_, part) in pairs], -1)
        return by_cell.masked_fill(observed.isnan(), 0).sum(-1)

    def sample(self, output: Tensor) -> Tensor:
        return self._in_order([block.sample(part) for block, part in self._outputs(output)])

    def output_columns(self) -> Tensor:
        return torch.cat([block.output_columns() for block in self.blocks])

    def sample_with_errors(
        self, output: Tensor, outputs: Tensor, weights: Tensor, shifts: Tensor, stretch: Tensor
    ) -> Tensor:
        """Draw rows at an `output` that was picked from weighted `outputs`, under other parameters than the fitted.

        Each output moves by `shifts` of its predictive standard deviation, and each column's spread grows by `stretch`.
        """
        mean = (weights[..., None] * outputs).sum(0)
        noise = torch.cat([block.noise_variance(part) for block, part in self._outputs(mean)], -1)
        variance = (weights[..., None] * (outputs - mean).square()).sum(0) + noise
        output = mean + stretch[self.output_columns()] * (output - mean) + shifts * variance.sqrt()
        return self._in_order([b.sample_stretched(part, stretch[b.positions]) for b, part in self._outputs(output)])

    def log_stds(self, output: Tensor) -> Tensor:
        """Return the mean log standard deviation of each Gaussian column's noise, in units of the column's."""
        for block, part in self._outputs(output):
            if isinstance(block, _Reals):
                return block.gaussian(part)[1].reshape(-1, len(block.columns)).mean(0)
        return output.new_zeros(0)

    def quick_parameters(self) -> list[Tensor]:
        return [b.raw_log_std for b in self.blocks if isinstance(b, _Reals) and b.raw_log_std is not None]

    def mean(self, output: Tensor) -> Tensor:
        """Return each cell's expected value, or for a category the likeliest one."""
        return self._in_order([block.summary(block.moments(part))[0] for block, part in self._outputs(output)])

    def mixture(self, observed: Tensor, output: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        summaries = [b.summary((weights[..., None] * b.moments(part)).sum(0)) for b, part in self._outputs(output)]
        return self._in_order([value for value, _ in summaries]), self._in_order([spread for _, spread in summaries])

    def at_floor(self, output: Tensor) -> list[str]:
        floored_columns = []
        for block, part in self._outputs(output):
            if isinstance(block, _Reals):
                low = (block.gaussian(part)[1].expand(len(part), -1) < math.log(2 * MIN_STD)).any(0).tolist()
                floored_columns += [repr(column.name) for column, at in zip(block.columns, low, strict=True) if at]
        return floored_columns
