"""A fitted factor model whose cells are not all Gaussian. It replaces `LinearGaussian` for those."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from lvm_lightning.core.numerics.tracing import shows_any
from lvm_lightning.data.schema import Schema
from lvm_lightning.data.statistics.scaling import center_and_scale
from lvm_lightning.errors import InputError
from lvm_lightning.linear import em_steps
from lvm_lightning.linear.factor_errors import Draws, pooled
from lvm_lightning.linear.gaussian import LinearGaussian
from lvm_lightning.linear.items import Items
from lvm_lightning.linear.moments import Covariance, Moments, is_wide
from lvm_lightning.parts import graded
from lvm_lightning.parts.likelihoods import Gaussian, Likelihood
from lvm_lightning.parts.standardizer import imputed

Cells = tuple[Tensor, Tensor, Tensor]  # as `Items.cells` gives them


class ItemFactors(LinearGaussian):
    """An ordinal column's weights are on the logit scale, and a count's on the logarithmic one. Their noise is that of
    a latent response on that scale.

    So standardized loadings and rotations follow as for real columns.
    """

    intercepts: Tensor
    levels: Tensor
    ordinal: Tensor
    real: Tensor

    further: Tensor  # (parameters, real columns), of a likelihood that has some beyond the noise

    def __init__(self, schema: Schema, kind: type[Likelihood] = Gaussian) -> None:
        super().__init__(schema)
        self.kind, self.has_sampler = kind, kind is Gaussian
        self.register_buffer("further", torch.zeros(0, dtype=torch.float64), persistent=bool(kind.starts))
        levels = torch.tensor([len(column.categories) for column in schema.columns])
        self.register_buffer("intercepts", torch.zeros(0, dtype=torch.float64))
        self.register_buffer("levels", levels[levels > 0])
        self.register_buffer("ordinal", levels.nonzero()[:, 0])
        self.register_buffer("real", (levels == 0).nonzero()[:, 0])

    def items(self) -> Items:
        numbers = self.mean[self.real], self.noise[self.real], self.kind
        parameters = dict(zip(self.kind.starts, self.further, strict=True))
        return Items(self.ordinal, self.real, self.weight, self.intercepts, *numbers, parameters)

    def items_of(self, weight: Tensor, raw_intercepts: Tensor, mean: Tensor, noise: Tensor, **further: Tensor) -> Items:
        """Return the model with these parameters. `mean` and `noise` have an entry for every column."""
        intercepts = graded.intercepts_of(raw_intercepts, self.levels)
        return Items(self.ordinal, self.real, weight, intercepts, mean[self.real], noise[self.real], self.kind, further)

    def set_items(self, items: Items) -> None:
        zeros = items.weight.new_zeros(len(items.weight))
        of_numbers = items.noise
        if self.kind.support == "count":  # that of a log-normal with the count's own relative variance, at its mean
            typical = items.mean + items.weight[self.real].square().sum(1) / 2
            of_numbers = items.of_numbers.inverse_information(typical).log1p()
        if items.parameters:
            self.further = torch.stack(list(items.parameters.values()))
        noise = (zeros + graded.PROBIT_VARIANCE).index_copy(0, self.real, of_numbers)
        self.set(em_steps.Parameters(zeros.index_copy(0, self.real, items.mean), items.weight, noise))
        self.intercepts = items.intercepts

    def moved_to(self, model: em_steps.Parameters) -> Self:
        """An ordinal column's mean shifts its intercepts."""
        other = super().moved_to(model)
        other.intercepts = self.intercepts + model.mean[self.ordinal, None]
        return other

    def at(self, draws: Draws, number: int) -> Self:
        other = super().at(draws, number)
        other.intercepts = draws.intercepts[number]
        return other

    def start(self, sample: Tensor, factors: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Choose the units. Return starting weights, raw intercepts, means and noise, from the cells' correlations."""
        sample, is_count = self.schema.modelled(sample), self.kind.support == "count"
        center, scale = center_and_scale(sample := (sample + 0.5).log() if is_count else sample)
        scale[self.ordinal] = scale[self.ordinal].where(scale[self.ordinal] > 0, 1)  # a rare answer may be absent here
        for j in (scale == 0).nonzero()[:1, 0].tolist():
            raise InputError(
                f"The column {self.schema.value_names[j]!r} does not vary in the training rows; leave it out."
            )
        if not is_count:
            self.standardizer.center = center.index_fill(0, self.ordinal, 0)
            self.standardizer.unit = scale.index_fill(0, self.ordinal, 1)
        data = Covariance(Moments.of(sample, center, is_wide(sample)), center, scale)
        weight = em_steps.ppca(data, *data.principal(factors), 1e-3)[0].weight
        noise = (1 - weight.square().sum(1)).clamp(min=0.2)
        if not len(self.ordinal):
            of_cells = (scale[:, None] * weight, center) if is_count else (weight, 0 * center)
            return of_cells[0], weight.new_zeros(0, 1), of_cells[1], noise
        weight = weight.index_copy(
            0, self.ordinal, (weight * (graded.PROBIT_VARIANCE / noise[:, None]).sqrt())[self.ordinal]
        )
        raw = graded.raw_for(sample[:, self.ordinal], self.levels, noise[self.ordinal, None].rsqrt())
        return weight, raw, 0 * center, noise

    def intercept_table(self) -> Tensor:
        """Return the intercepts with a row for every column, and NaN where no answer lies on one side of it."""
        own = self.intercepts.where(self.intercepts > -graded.FAR, torch.nan)
        for line, j in zip(own, self.ordinal.tolist(), strict=True):
            column = self.schema.columns[j]
            chosen = [k for k in range(len(column.categories)) if k not in column.unchosen]
            line[: chosen[0]] = line[chosen[-1] :] = torch.nan
        return own.new_full((len(self.weight), own.shape[1]), torch.nan).index_copy(0, self.ordinal, own)

    def thresholds(self) -> Tensor:
        return -self.intercept_table() / (self.weight.square().sum(1) + self.noise).sqrt()[:, None]

    def _rows(self, x: Tensor) -> Tensor:
        rows = self.standardizer(x)
        answers = rows[:, self.ordinal].nan_to_num()
        if shows_any(rows.isinf()) or shows_any((answers < 0) | (answers >= self.levels) | (answers % 1 != 0)):
            raise InputError("A cell is infinite, or an ordinal one is not the position of a level: 0, 1, 2, ...")
        if self.kind.support == "count" and shows_any((rows < 0) | (rows % 1 > 0)):
            raise InputError("A cell is not a count (0, 1, 2, ...); give raw counts, or use likelihood=gaussian.")
        return rows

    def log_prob(self, x: Tensor) -> Tensor:
        rows = self._rows(x)
        jacobian = self.standardizer.of_logarithms(x) - (~rows.isnan()).to(rows) @ self.unit.log()
        return torch.cat([own for *_, own in self.items().posterior(rows)]) + jacobian

    def posterior(self, x: Tensor) -> tuple[Tensor, Tensor]:
        moments = []
        for z, weights, _ in self.items().posterior(self._rows(x)):
            powers = torch.cat([z := z @ self.axes, z.square()], 2)
            moments.append(weights.T @ powers[:, 0] if z.shape[1] == 1 else (weights[..., None] * powers).sum(0))
        mean, squares = torch.cat(moments).chunk(2, 1)
        return mean, (squares - mean.square()).clamp(min=0).sqrt()

    def scores_under(self, draws: Draws, x: Tensor) -> tuple[Tensor, Tensor]:
        posteriors = (self.at(draws, number).posterior(x) for number in range(len(draws.mean)))
        means, stds = map(torch.stack, zip(*posteriors, strict=True))
        return pooled(means, stds.square())

    def _unrotated(self, z: Tensor) -> Tensor:
        return torch.linalg.solve(self.axes, z.to(self.axes), left=False)

    def decode(self, z: Tensor) -> Tensor:
        parts = (
            self.items().summary(own[None], own.new_ones(1, len(own)))[0] for own in self._unrotated(z).split(4096)
        )
        return self.standardizer.undo(torch.cat(list(parts)))

    def sample(self, n: int) -> Tensor:
        return self.standardizer.undo(self.items().sample(self._unrotated(self.sample_latent(n))))

    def draw_gaps(self, x: Tensor) -> Tensor:
        items, drawn = self.items(), []
        for z, weights, _ in items.posterior(self._rows(x)):
            picked = z.expand(-1, weights.shape[1], -1)[weights.T.multinomial(1)[:, 0], range(weights.shape[1])]
            drawn.append(items.sample(picked))
        return self.standardizer.undo(torch.cat(drawn))

    def impute(self, x: Tensor, inflation: Tensor | float = 1.0) -> tuple[Tensor, Tensor]:
        def widened(rows: Tensor, stated: Cells) -> Cells:
            return *stated[:2], stated[2] * (inflation * torch.ones_like(self.noise))[self.real]

        return self._imputed(x, widened)

    def impute_under(self, draws: Draws, x: Tensor) -> tuple[Tensor, Tensor]:
        def over_draws(rows: Tensor, stated: Cells) -> Cells:
            chances, mean, squares = map(torch.zeros_like, stated)
            for number in range(count := len(draws.mean)):
                own = self.at(draws, number)._cells(rows)
                chances, mean, squares = chances + own[0], mean + own[1], squares + own[2] + own[1].square()
            return chances / count, mean / count, squares / count - (mean / count).square()

        return self._imputed(x, over_draws)

    def _cells(self, rows: Tensor) -> Cells:
        items = self.items()
        parts = (items.cells(z, weights) for z, weights, _ in items.posterior(rows))
        chances, mean, variance = map(torch.cat, zip(*parts, strict=True))
        return chances, mean, variance

    def _imputed(self, x: Tensor, truth_of: Callable[[Tensor, Cells], Cells]) -> tuple[Tensor, Tensor]:
        """Fill the gaps with this model's values. Their spreads are those under `truth_of` the rows and its cells."""
        rows, joined = self._rows(x), self.items().joined

        def guess(gappy: Tensor) -> tuple[Tensor, Tensor]:
            truth = truth_of(rows[gappy], stated := self._cells(rows[gappy]))
            median = graded.median_and_chance(stated[0])[0]
            chance = truth[0].gather(2, median.long()[..., None])[..., 0].clamp(max=1)
            moments = ((joined(median, mean), joined(0 * median, variance)) for _, mean, variance in (stated, truth))
            values, errors = self.value_and_error(*moments)
            return values.round() if self.kind.support == "count" else values, joined(chance, errors[:, self.real])

        return imputed(self.schema, x.to(rows.device), guess)


def factors_for(schema: Schema, kind: type[Likelihood] = Gaussian) -> LinearGaussian:
    is_gaussian = kind is Gaussian and not any(column.categories for column in schema.columns)
    return LinearGaussian(schema) if is_gaussian else ItemFactors(schema, kind)
