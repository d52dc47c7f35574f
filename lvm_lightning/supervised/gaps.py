"""The distribution of a predicting model's missing inputs, and averages of its answers over that distribution."""

from collections.abc import Callable, Iterator
from functools import cache

import torch
from torch import Tensor, nn

from lvm_lightning.core.numerics.linalg import outer
from lvm_lightning.core.numerics.tracing import shows_any
from lvm_lightning.data.schema import Schema
from lvm_lightning.data.statistics.sampling import thin
from lvm_lightning.errors import InputError
from lvm_lightning.linear import em_steps
from lvm_lightning.linear.moments import Moments, SampleCovariance, is_wide
from lvm_lightning.parts.inputs import Inputs

DRAWS = 32
_MOST_FACTORS, _ROWS, _CELLS = 32, 5000, 2**19
_FLOOR = 1e-6


class Gaps(nn.Module):
    """Probabilistic PCA of the standardized inputs. Given a row's other inputs, its gaps are jointly Gaussian.

    A missing category is drawn with the expected values of its indicators as its probabilities.
    """

    mean: Tensor
    weight: Tensor
    noise: Tensor

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self._inputs, self._takes_images = (Inputs(schema),), bool(schema.picture)  # its buffers follow from the schema
        for name in ("mean", "weight", "noise"):
            self.register_buffer(name, torch.zeros(0, dtype=torch.float64))

    @property
    def inputs(self) -> Inputs:
        return self._inputs[0].to(self.mean.device)

    def fit(self, x: Tensor) -> None:
        """Fit by EM. With rows enough and up to 33 coordinates, the covariance is unrestricted."""
        if self._takes_images:
            return
        rows = self.inputs.standardized(thin(x, min(_ROWS, max(100, _CELLS // len(self.inputs.owner)))))
        (n, width), seen = rows.shape, ~rows.isnan()
        rows[:, ~seen.any(0)] = 0
        data = SampleCovariance(Moments.of(rows, zeros := rows.new_zeros(width), is_wide(rows)), zeros, zeros + 1)
        model = em_steps.ppca(data, *data.principal(max(1, min(width - 1, n // 5, _MOST_FACTORS))), _FLOOR)[0]
        reached = -torch.inf
        for _ in range(0 if seen.all() else 100):
            expected = em_steps.Expected.of_rows(rows, model)
            before, reached = reached, float(expected.log_likelihood) / n
            if reached < before + 1e-4:
                break
            model = em_steps.m_step(expected, isotropic=True, floor=_FLOOR)
        self.mean, self.weight, self.noise = (part.contiguous() for part in model[:3])

    def _draws(self, x: Tensor) -> Tensor:
        """Return completed rows (n, DRAWS, inputs). They are quasi-random, so a row always gets the same ones."""
        inputs, model = self.inputs, em_steps.Parameters(self.mean, self.weight, self.noise)
        rows = inputs.standardized(x)
        z, first = em_steps.posterior(rows, model, has_gaps=True), torch.searchsorted(inputs.owner, inputs.owner)
        mean, places = self.mean + z.mean @ self.weight.T, torch.arange(len(first), device=x.device)
        # Only a category's first coordinate is read, and the covariance of thousands would cost their square.
        kept = places[(places == first) | (inputs.owner.bincount()[inputs.owner] <= DRAWS)]
        gaps, read = rows[:, kept].isnan(), torch.searchsorted(kept, first.unique())
        count = int(gaps.sum(1).max())
        at = gaps.byte().argsort(dim=1, descending=True, stable=True)[:, :count]  # the gaps come first
        weight, normal = self.weight[kept[at]], _normal_points(count).to(x).expand(len(x), -1, -1)
        cholesky = torch.linalg.cholesky_ex(weight @ z.cov @ weight.mT + self.noise[kept[at]].diag_embed()).L
        at, empty = at[:, None].expand_as(normal), rows.new_zeros(len(x), DRAWS, len(kept))
        drawn = mean[:, None, kept[read]] + empty.scatter(2, at, normal @ cholesky.mT)[..., read]
        cells, uniform = (
            drawn * inputs.scale + inputs.center,
            torch.special.ndtr(empty.scatter(2, at, normal)[..., read]),
        )
        expected = (mean * inputs.scale[inputs.owner] + inputs.center[inputs.owner]) / inputs.step()
        for j, column in enumerate(inputs.columns):
            if column.categories:
                shares = expected[:, inputs.owner == j]
                shares = (torch.cat([1 - shares, shares], 1) if column.kind == "binary" else shares).clamp(min=0.02)
                limits = (shares / shares.sum(1, keepdim=True)).cumsum(1)[:, :-1].contiguous()
                cells[..., j] = torch.searchsorted(limits, uniform[..., j].contiguous())
        return cells.where(x.isnan()[:, None], x[:, None])

    def _answers(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the numbers of some rows, and the function's answers for their draws as (rows, draws, ...)."""
        if self._takes_images:
            raise InputError("An image has holes (NaN); fill them, as the task impute of a VAE does.")
        if not len(self.mean):
            raise InputError("An input is missing, and this model was stored without a model of gaps; fit it again.")
        has_gaps, size = x.isnan().any(1), max(1, min(512, _CELLS // len(self.mean) // DRAWS * 4))
        if not has_gaps.all():
            yield (~has_gaps).nonzero()[:, 0], function(x[~has_gaps])[:, None]
        for index in has_gaps.nonzero()[:, 0].split(size):
            yield index, function(self._draws(x[index].double()).flatten(0, 1)).unflatten(0, (len(index), DRAWS))

    def averaged(
        self, function: Callable[[Tensor], Tensor], x: Tensor, pool: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        """Return the mean of a function of complete rows over each row's gaps, or what `pool` makes of its draws."""
        if x.requires_grad or not shows_any(x.isnan()):
            return function(x) if pool is None else pool(function(x)[:, None])
        answers = self._answers(function, x.to(self.mean.device))
        rows, parts = zip(*((at, own.mean(1) if pool is None else pool(own)) for at, own in answers), strict=True)
        return torch.cat(parts)[torch.cat(rows).argsort()]

    def variance(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Return the variance of a function over each row's gaps, which is 0 for a complete row."""
        return self.averaged(function, x, lambda answers: answers.var(1, correction=0))

    def by_column(self, x: Tensor) -> Tensor:
        """Return the variance of each standardized input, which is 0 where it is observed: (n, inputs)."""
        is_category = torch.tensor([column.kind == "categorical" for column in self.inputs.columns], device=x.device)

        def pool(draws: Tensor) -> Tensor:  # two levels are at a distance of 1
            spread = (draws / self.inputs.scale).var(1, correction=0).nan_to_num()
            levels = draws[..., is_category]
            spread[:, is_category] = (levels[:, None] != levels[:, :, None]).to(spread).mean((1, 2)) / 2
            return spread

        return self.averaged(lambda rows: rows, x, pool)

    def moments(self, latent: Callable[[Tensor], tuple[Tensor, Tensor]], x: Tensor) -> tuple[Tensor, Tensor]:
        """Return a mean (n, t) and covariance (n, t, t) that include the gaps, by the law of total covariance.

        Both may have further axes after the first.
        """

        def joined(rows: Tensor) -> Tensor:
            mean, covariance = latent(rows)
            return torch.cat([mean[..., None, :], covariance], -2)

        def pool(answers: Tensor) -> Tensor:
            pooled = answers.mean(1)
            deviation = answers[..., 0, :] - pooled[:, None, ..., 0, :]
            return torch.cat([pooled[..., :1, :], pooled[..., 1:, :] + outer(deviation, deviation).mean(1)], -2)

        both = self.averaged(joined, x, pool)
        return both[..., 0, :], both[..., 1:, :]


@cache
def _normal_points(dimensions: int) -> Tensor:
    """Return Sobol points as normal scores of variance 1. More dimensions leave the first ones as they are."""
    uniform = torch.quasirandom.SobolEngine(dimensions).draw(DRAWS, dtype=torch.float64)
    # A digital shift keeps the points even, and parts the dimensions' first points, which would all be 0.
    shifts = (torch.arange(dimensions) * 0.618034 % 1 * DRAWS).long()
    points = torch.special.ndtri((((uniform * DRAWS).long() ^ shifts).double() + 0.5) / DRAWS)
    return points / points.std(0, correction=0)
