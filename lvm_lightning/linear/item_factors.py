"""A fitted factor model whose cells are not all Gaussian. It replaces `LinearGaussian` for those."""

from collections.abc import Callable
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from lvm_lightning.core.numerics.tracing import shows_any
from lvm_lightning.data.schema import Schema
from lvm_lightning.data.statistics.scaling import center_and_scale
from lvm_lightning.errors import InputError
from lvm_lightning.linear import confirmatory, em_steps
from lvm_lightning.linear.category_scores import category_scores
from lvm_lightning.linear.factor_errors import Draws, pooled
from lvm_lightning.linear.gaussian import LinearGaussian
from lvm_lightning.linear.items import Items, Some, Tiers
from lvm_lightning.linear.moments import Moments, SampleCovariance, is_wide
from lvm_lightning.parts import graded
from lvm_lightning.parts.likelihoods import Gaussian, Likelihood
from lvm_lightning.parts.standardizer import imputed

Cells = tuple[Tensor, Tensor, Tensor]  # as `Items.cells` gives them


class ItemFactors(LinearGaussian):
    """An ordinal column's weights are on the logit scale, and a count's on the logarithmic one. Their noise is that of
    a latent response on that scale.

    So standardized loadings and rotations follow as for real columns. An unordered category counts among the `ordinal`
    columns. Its levels have scores of variance 1, beside which its noise is 1.
    """

    intercepts: Tensor
    levels: Tensor
    ordinal: Tensor
    real: Tensor

    further: Tensor  # (parameters, real columns), of a likelihood that has some beyond the noise
    scores: Tensor  # (unordered columns, most levels)
    shapes: Tensor  # of the negative binomials of counts that stand beside other columns
    tiers: Tiers | None = None  # of a bifactor pattern

    def __init__(self, schema: Schema, kind: type[Likelihood] = Gaussian) -> None:
        super().__init__(schema)
        self.kind, kinds = kind, [column.kind for column in schema.columns]
        self._is_unordered = [column.kind == "categorical" for column in schema.columns if column.categories]
        self._is_counted = [c.kind == "count" and kind.support != "count" for c in schema.columns if not c.categories]
        self.has_sampler = kind is Gaussian and not {"categorical", "count"} & set(kinds)
        self.unordered_count, self.counted_count = sum(self._is_unordered), sum(self._is_counted)
        for name, count in ("scores", self.unordered_count), ("shapes", self.counted_count):
            self.register_buffer(name, torch.zeros(0, dtype=torch.float64), persistent=bool(count))
        self.register_buffer("further", torch.zeros(0, dtype=torch.float64), persistent=bool(kind.starts))
        levels = torch.tensor([len(column.categories) for column in schema.columns])
        self.register_buffer("intercepts", torch.zeros(0, dtype=torch.float64))
        self.register_buffer("levels", levels[levels > 0])
        self.register_buffer("ordinal", levels.nonzero()[:, 0])
        self.register_buffer("real", (levels == 0).nonzero()[:, 0])

    def items(self) -> Items:
        numbers = self.mean[self.real], self.noise[self.real], self.kind
        parameters = dict(zip(self.kind.starts, self.further, strict=True))
        own = self._some(self._is_unordered, self.scores), self._some(self._is_counted, self.shapes)
        return Items(self.ordinal, self.real, self.weight, self.intercepts, *numbers, parameters, *own, self.tiers)

    def _some(self, flags: list[bool], values: Tensor) -> Some | None:
        if not any(flags):
            return None
        at, others = ([j for j, flag in enumerate(flags) if flag == wanted] for wanted in (True, False))
        return Some(self.real.new_tensor(at), self.real.new_tensor(others), values)

    @property
    def counts(self) -> list[int]:
        """The positions of the columns of counts."""
        return [j for j, column in enumerate(self.schema.columns) if column.kind == "count"]

    @property
    def unordered(self) -> list[int]:
        return [j for j, column in enumerate(self.schema.columns) if column.kind == "categorical"]

    def items_of(
        self,
        weight: Tensor,
        raw_intercepts: Tensor,
        mean: Tensor,
        noise: Tensor,
        raw_scores: Tensor | None = None,
        shapes: Tensor | None = None,
        **further: Tensor,
    ) -> Items:
        """Return the model with these parameters. `mean` and `noise` have an entry for every column."""
        intercepts = graded.intercepts_of(raw_intercepts, self.levels)
        if unordered := self._some(self._is_unordered, self.scores if raw_scores is None else raw_scores):
            logits = raw_intercepts[unordered.at].where(intercepts[unordered.at] > -graded.FAR, -graded.FAR)
            intercepts, shares = intercepts.index_copy(0, unordered.at, logits), F.pad(logits, (1, 0)).softmax(1)
            centred = unordered.values - (shares * unordered.values).sum(1, keepdim=True)
            scores = centred / (shares * centred.square()).sum(1, keepdim=True).sqrt()
            unordered = unordered._replace(values=scores * (F.pad(logits, (1, 0)) > -graded.FAR))
        numbers, counted = (
            (mean[self.real], noise[self.real], self.kind),
            self._some(self._is_counted, self.shapes if shapes is None else shapes),
        )
        return Items(self.ordinal, self.real, weight, intercepts, *numbers, further, unordered, counted, self.tiers)

    def set_items(self, items: Items) -> None:
        zeros = items.weight.new_zeros(len(items.weight))
        of_numbers = items.noise
        if self.counts:  # that of a log-normal with the count's own relative variance, at its mean
            mean, variance = items.of_numbers.moments(items.mean + items.weight[self.real].square().sum(1) / 2)
            of_numbers = (
                (variance / mean.square())
                .log1p()
                .where(torch.isin(self.real, self.real.new_tensor(self.counts)), of_numbers)
            )
        self.scores, self.shapes = (
            zeros[:0] if own is None else own.values for own in (items.unordered, items.counted)
        )
        if items.parameters:
            self.further = torch.stack(list(items.parameters.values()))
        noise = (zeros + graded.PROBIT_VARIANCE).index_copy(0, self.real, of_numbers)
        noise[self.unordered] = 1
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

    def as_numbers(self, sample: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rows with counts as logarithms and unordered categories as scores, and those scores."""
        numbers = self.schema.modelled(sample).clone()
        numbers[:, self.counts] = (numbers[:, self.counts] + 0.5).log()
        scores = category_scores(numbers, self.unordered, int(self.levels.max()) if self.unordered else 0)
        for j, own in zip(self.unordered, scores, strict=True):
            numbers[:, j] = own[numbers[:, j].nan_to_num().long()] + 0 * numbers[:, j]
        return numbers, scores

    def start(self, sample: Tensor, factors: int, mask: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Choose the units. Return starting weights, raw intercepts, means and noise, from the cells' correlations.

        Under a `mask`, only its weights are other than 0.
        """
        center, scale = center_and_scale(numbers := self.as_numbers(sample)[0])
        scale[self.ordinal] = scale[self.ordinal].where(scale[self.ordinal] > 0, 1)  # a rare answer may be absent here
        for j in (scale == 0).nonzero()[:1, 0].tolist():
            raise InputError(
                f"The column {self.schema.value_names[j]!r} does not vary in the training rows; leave it out."
            )
        as_they_are = self.ordinal.new_tensor([*self.ordinal.tolist(), *self.counts])
        self.standardizer.center = center.index_fill(0, as_they_are, 0)
        self.standardizer.unit = scale.index_fill(0, as_they_are, 1)
        data = SampleCovariance(Moments.of(numbers, center, is_wide(numbers)), center, scale)
        if mask is None:
            weight = em_steps.ppca(data, *data.principal(factors), 1e-3)[0].weight
        else:
            weight = confirmatory.start(data, mask).loadings
        noise, mean = (1 - weight.square().sum(1)).clamp(min=0.2), 0 * center
        stretch = torch.ones_like(scale).index_copy(
            0, self.ordinal, (graded.PROBIT_VARIANCE / noise[self.ordinal]).sqrt()
        )
        stretch[self.counts], mean[self.counts], stretch[self.unordered] = scale[self.counts], center[self.counts], 1
        if not len(self.ordinal):
            return stretch[:, None] * weight, weight.new_zeros(0, 1), mean, noise
        answers = self.schema.modelled(sample)[:, self.ordinal]
        raw = graded.raw_for(answers, self.levels, noise[self.ordinal, None].rsqrt())
        if own := self._some(self._is_unordered, raw):
            tallies = (answers[:, own.at, None] == torch.arange(raw.shape[1] + 1)).sum(0) + 0.5
            raw[own.at] = (tallies[:, 1:] / tallies[:, :1]).log().to(raw)
        return stretch[:, None] * weight, raw, mean, noise

    def intercept_table(self) -> Tensor:
        """Return the intercepts with a row for every column, and NaN where no answer lies on one side of it."""
        own = self.intercepts.where(self.intercepts > -graded.FAR, torch.nan)
        for line, j in zip(own, self.ordinal.tolist(), strict=True):
            column = self.schema.columns[j]
            chosen = [k for k in range(len(column.categories)) if k not in column.unchosen]
            line[: chosen[0]] = line[chosen[-1] :] = torch.nan
        return own.new_full((len(self.weight), own.shape[1]), torch.nan).index_copy(0, self.ordinal, own)

    def thresholds(self) -> Tensor:
        thresholds = -self.intercept_table() / (self.weight.square().sum(1) + self.noise).sqrt()[:, None]
        thresholds[self.unordered] = torch.nan
        return thresholds

    def _rows(self, x: Tensor) -> Tensor:
        rows = self.standardizer(x)
        answers = rows[:, self.ordinal].nan_to_num()
        if shows_any(rows.isinf()) or shows_any((answers < 0) | (answers >= self.levels) | (answers % 1 != 0)):
            raise InputError("A cell is infinite, or an ordinal one is not the position of a level: 0, 1, 2, ...")
        if shows_any(((counts := rows[:, self.counts]) < 0) | (counts % 1 > 0)):
            raise InputError("A cell is not a count (0, 1, 2, ...); give raw counts, or use likelihood=gaussian.")
        return rows

    def log_prob(self, x: Tensor) -> Tensor:
        rows = self._rows(x)
        jacobian = self.standardizer.of_logarithms(x) - (~rows.isnan()).to(rows) @ self.unit.log()
        return self.items().log_likelihood(rows) + jacobian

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
            median = self.items().typical_levels(stated[0])[0]
            chance = truth[0].gather(2, median.long()[..., None])[..., 0].clamp(max=1)
            moments = ((joined(median, mean), joined(0 * median, variance)) for _, mean, variance in (stated, truth))
            values, errors = self.value_and_error(*moments)
            values[:, self.counts] = values[:, self.counts].round()
            return values, joined(chance, errors[:, self.real])

        return imputed(self.schema, x.to(rows.device), guess)


def factors_for(schema: Schema, kind: type[Likelihood] = Gaussian) -> LinearGaussian:
    is_gaussian = kind is Gaussian and not any(column.categories or column.kind == "count" for column in schema.columns)
    return LinearGaussian(schema) if is_gaussian else ItemFactors(schema, kind)
