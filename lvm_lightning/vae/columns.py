"""The observation model of a table's row: one factor for each column, by its type, and none for a missing cell."""

import math
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lvm_lightning.core.training.private_api import HoldsConstants
from lvm_lightning.data.schema import Schema
from lvm_lightning.parts import graded
from lvm_lightning.parts.likelihoods import Categorical, Gaussian, Likelihood, NegativeBinomial, Ordinal
from lvm_lightning.parts.standardizer import Standardizer
from lvm_lightning.vae.observation import MIN_STD, ObservationModel, add_parameters, floored, learned_by

_MOST_NOISE = 10.0  # a rare outcome says next to nothing of its logit, which other rows and the prior then hold


class _Block(HoldsConstants):
    """All columns of one type, and their coding for the networks.

    Cells are (n, columns), with 0 in the gaps; output is (..., n, n_outputs).
    """

    positions: Tensor

    def __init__(self, schema: Schema, positions: list[int], kind: type[Likelihood]) -> None:
        super().__init__()
        self.columns, self.kind, self.n_outputs = [schema.columns[j] for j in positions], kind, len(positions)
        self.standardizer = Standardizer(Schema((len(positions),), tuple(self.columns)), is_measured=False)
        self.hold(positions=torch.tensor(positions))

    def cells(self, output: Tensor) -> tuple[Likelihood, Tensor]:
        """Return the columns' likelihood, and its latent predictor."""
        raise NotImplementedError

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
        likelihood, f = self.cells(output)
        return likelihood.log_prob(cells, f)

    def sample(self, output: Tensor, stretch: Tensor | float = 1.0) -> Tensor:
        """Draw cells in the data's own units. Noise that the mean does not decide is widened by `stretch`."""
        likelihood, f = self.cells(output)
        return likelihood.sample(f).double()

    def output_columns(self) -> Tensor:
        """Return the position in the table of the column that each output is for."""
        return self.positions.repeat_interleave(self.n_outputs // len(self.columns))

    def noise_variance(self, output: Tensor) -> Tensor:
        """Return the variance with which one cell measures each output."""
        likelihood, f = self.cells(output)
        return likelihood.inverse_information(f).clamp(max=_MOST_NOISE).reshape_as(output)

    def moments(self, output: Tensor) -> Tensor:
        """Return the expectations that `summary` needs. A mixture's are the weighted mean of its parts'."""
        likelihood, f = self.cells(output.double())
        mean, variance = likelihood.moments(f)
        return torch.cat([mean, mean.square() + variance], -1)

    def summary(self, moments: Tensor) -> tuple[Tensor, Tensor]:
        """Return each cell's best value in the user's units, and its standard deviation or probability."""
        mean, square = moments.double().chunk(2, -1)
        return mean, (square - mean.square()).clamp(min=0).sqrt()


class _Reals(_Block):
    """Standardized numbers. Outputs: locations, then log scales unless those are `shared`."""

    def __init__(self, schema: Schema, positions: list[int], kind: type[Likelihood], shared: bool) -> None:
        super().__init__(schema, positions, kind)
        self.raw_log_std = nn.Parameter(torch.full((len(positions),), -1.0)) if shared else None
        self.n_outputs *= 1 if shared else 2
        add_parameters(self, kind, (len(positions),))

    def location_and_log_scale(self, output: Tensor) -> tuple[Tensor, Tensor]:
        location, raw = output.chunk(2, -1) if self.raw_log_std is None else (output, self.raw_log_std)
        return location, floored(raw).to(output.dtype)

    def cells(self, output: Tensor) -> tuple[Likelihood, Tensor]:
        f, log_scale = self.location_and_log_scale(output)
        return self.kind(noise_variance=torch.exp(2 * log_scale), **learned_by(self, self.kind, f.dtype)), f

    def observe(self, x: Tensor) -> Tensor:
        return self.standardizer(x)

    def features(self, cells: Tensor) -> Tensor:
        return cells

    def initialize(self, cells: Tensor, seen: Tensor) -> Tensor:
        return F.pad(cells.new_zeros(len(self.columns)), (0, self.n_outputs - len(self.columns)), value=-1.0)

    def log_prob(self, cells: Tensor, output: Tensor) -> Tensor:
        return super().log_prob(cells, output) + self.standardizer.log_slopes(cells).to(cells.dtype)

    def sample(self, output: Tensor, stretch: Tensor | float = 1.0) -> Tensor:
        likelihood, f = self.cells(output)
        return self.standardizer.undo(f + stretch * likelihood.sample(torch.zeros_like(f)))

    def output_columns(self) -> Tensor:
        return self.positions.repeat(self.n_outputs // len(self.columns))

    def noise_variance(self, output: Tensor) -> Tensor:
        likelihood, f = self.cells(output)
        return F.pad(likelihood.inverse_information(f), (0, self.n_outputs - len(self.columns)))

    def summary(self, moments: Tensor) -> tuple[Tensor, Tensor]:
        return self.standardizer.moments(*super().summary(moments))


class _Counts(_Block):
    """Outputs: log means."""

    def __init__(self, schema: Schema, positions: list[int]) -> None:
        super().__init__(schema, positions, NegativeBinomial)
        add_parameters(self, self.kind, (len(positions),), log_shape=2.0)

    def cells(self, output: Tensor) -> tuple[Likelihood, Tensor]:
        return self.kind(**learned_by(self, self.kind, output.dtype)), output

    def features(self, cells: Tensor) -> Tensor:
        center, scale = self.standardizer.center, self.standardizer.unit
        return ((cells.log1p() - center.log1p()) / (scale / (1 + center)).log1p()).to(cells.dtype)

    def initialize(self, cells: Tensor, seen: Tensor) -> Tensor:
        return (self.standardizer.center + 0.01).log().to(cells.dtype)

    def log_prob(self, cells: Tensor, output: Tensor) -> Tensor:
        return super().log_prob(cells.double(), output.double()).to(output.dtype)

    def summary(self, moments: Tensor) -> tuple[Tensor, Tensor]:
        mean, std = super().summary(moments)
        return mean.round(), std


class _Categories(_Block):
    """Columns with equally many categories. Outputs: a logit for each."""

    def __init__(self, schema: Schema, positions: list[int]) -> None:
        super().__init__(schema, positions, Categorical)
        self.size = len(self.columns[0].categories)
        self.n_outputs = self.size * len(positions)

    def cells(self, output: Tensor) -> tuple[Likelihood, Tensor]:
        return Categorical(), output.unflatten(-1, (-1, self.size))

    def _one_hot(self, cells: Tensor) -> Tensor:
        return (cells[..., None] == torch.arange(self.size, device=cells.device)).to(cells.dtype)

    def features(self, cells: Tensor) -> Tensor:
        return self._one_hot(cells).flatten(1)

    def initialize(self, cells: Tensor, seen: Tensor) -> Tensor:
        return ((self._one_hot(cells) * seen[..., None]).sum(0) + 1).log().log_softmax(-1).flatten()

    def moments(self, output: Tensor) -> Tensor:
        likelihood, f = self.cells(output)
        return likelihood.log_chances(f).flatten(-2).double().exp()

    def summary(self, moments: Tensor) -> tuple[Tensor, Tensor]:
        chance, category = moments.unflatten(-1, (-1, self.size)).max(-1)
        return category.double(), chance.clamp(max=1)


class _Ordinals(_Categories):
    """Ordered answers with equally many levels. Outputs: one logit each, beside the column's learned intercepts."""

    levels: Tensor

    def __init__(self, schema: Schema, positions: list[int]) -> None:
        super().__init__(schema, positions)
        self.n_outputs, self.raw_intercepts = len(positions), nn.Parameter(torch.zeros(len(positions), self.size - 1))
        self.hold(levels=torch.full((len(positions),), self.size))

    def cells(self, output: Tensor) -> tuple[Likelihood, Tensor]:
        return Ordinal(graded.intercepts_of(self.raw_intercepts, self.levels)), output

    def features(self, cells: Tensor) -> Tensor:
        return self.standardizer(cells).to(cells.dtype)

    def initialize(self, cells: Tensor, seen: Tensor) -> Tensor:
        if hasattr(self, "raw_intercepts"):
            self.raw_intercepts.data.copy_(graded.raw_for(cells.where(seen, math.nan), self.levels))
        return cells.new_zeros(self.n_outputs)

    def summary(self, moments: Tensor) -> tuple[Tensor, Tensor]:
        return graded.median_and_chance(moments.unflatten(-1, (-1, self.size)))


class Columns(ObservationModel, HoldsConstants):
    """Observed rows keep NaN in their gaps, and list their columns block by block."""

    flags_gaps = True

    restore: Tensor
    feature_column: Tensor
    fences: Tensor  # (2, columns): the observed values below and above which a cell is wild

    def __init__(self, schema: Schema, shared: bool, of_reals: type[Likelihood] = Gaussian) -> None:
        super().__init__(schema)
        groups: dict[tuple[Any, int], list[int]] = {}
        for j, column in enumerate(schema.columns):
            kind = {"count": _Counts, "ordinal": _Ordinals}.get(column.kind, _Categories if column.categories else None)
            groups.setdefault((kind, len(column.categories)), []).append(j)
        self.blocks: list[_Block] = nn.ModuleList(  # type: ignore[assignment]
            _Reals(schema, at, of_reals, shared) if kind is None else kind(schema, at)
            for (kind, _), at in groups.items()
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
        return self._in_order([b.sample(part, stretch[b.positions]) for b, part in self._outputs(output)])

    def log_stds(self, output: Tensor) -> Tensor:
        """Return the mean log standard deviation of each Gaussian column's noise, in units of the column's."""
        for block, part in self._outputs(output):
            if isinstance(block, _Reals):
                return block.location_and_log_scale(part)[1].reshape(-1, len(block.columns)).mean(0)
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
                low = (
                    (block.location_and_log_scale(part)[1].expand(len(part), -1) < math.log(2 * MIN_STD))
                    .any(0)
                    .tolist()
                )
                floored_columns += [repr(column.name) for column, at in zip(block.columns, low, strict=True) if at]
        return floored_columns
