"""The standard errors of a confirmatory model of answers, and the test of its fit.

The table of all patterns of answers is too sparse for a chi-square. So the test is Cai and Monroe's (2014) C2, which
compares each column's margin and each pair's mean product with the model's.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from lvm_lightning.core.training.global_state import seeded
from lvm_lightning.data.splits.parts import Part
from lvm_lightning.linear import confirmatory, factor_fit
from lvm_lightning.linear.item_coordinates import Coordinates
from lvm_lightning.linear.items import Items, even_points

MOST_TESTED_COLUMNS = 60
_POINTS, _FEWER_POINTS = 2**13, 2**8  # for the expected moments, and for their derivatives
_SIMULATED_ROWS = 20_000  # at least, and 20 for each moment
_IDLE = 1e-6  # the information, for each row, of a coordinate that changes nothing


def standard_errors(coordinates: Coordinates, point: Tensor, train: Part) -> list[Tensor] | None:
    part = coordinates.part
    information = torch.stack(
        [coordinates.row_products(point, part.standardizer(rows)) for rows in train.blocks()]
    ).sum(0)

    def structure(vector: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        noise = part.noise.index_copy(0, part.real, coordinates.items(vector).noise)
        noise[part.counts] = part.noise[part.counts]
        return *coordinates.structure(vector), noise

    return confirmatory.standard_errors(structure, point, information, information.diagonal() > _IDLE * train.size)


class _Margins:
    """A row's statistics: an indicator of each level or the powers of a number, then the products of centred pairs."""

    def __init__(self, items: Items, rows: Tensor) -> None:
        self.items, self.center = items, rows.nanmean(0)
        self.pairs = tuple(torch.tril_indices(len(self.center), len(self.center), -1, device=rows.device))
        self.levels = torch.arange(items.intercepts.shape[1] + 1).to(rows)
        is_chosen = (rows[:, items.levelled, None] == self.levels).any(0)
        self.kept = is_chosen & (is_chosen.cumsum(1) > 1)

    def _joined(self, chances: Tensor, mean: Tensor, squares: Tensor) -> Tensor:
        values = self.items.joined(chances @ self.levels, mean) - self.center
        return torch.cat([chances[:, self.kept], mean, squares, values[:, self.pairs[0]] * values[:, self.pairs[1]]], 1)

    def of_rows(self, x: Tensor) -> Tensor:
        """Return them with NaN where a cell is missing."""
        answers, numbers = x[:, self.items.levelled, None], x[:, self.items.real]
        return self._joined((answers == self.levels) + 0 * answers, numbers, numbers.square())

    def expected(self, items: Items, z: Tensor) -> Tensor:
        eta = z @ items.weight.T
        mean, variance = items.of_numbers.moments(items.mean + eta[:, items.real])
        return self._joined(
            items.of_answers.log_chances(eta[:, items.levelled]).exp(), mean, mean.square() + variance
        ).mean(0)


def _chunks(blocks: Iterable[Tensor], convert: Callable[[Tensor], Tensor]) -> Iterable[Tensor]:
    return (convert(rows) for block in blocks for rows in block.split(2048))


def tested(coordinates: Coordinates, point: Tensor, train: Part) -> dict[str, float]:
    """Return the test, its indices and the SRMR. The statistics' covariance is of simulated rows with the same gaps."""
    part, items = coordinates.part, coordinates.items(point)
    margins = _Margins(items, sample := part.standardizer(train.rows))
    expected, few = (
        margins.expected(items, even_points(_POINTS, items.weight.shape[1]).to(point)),
        even_points(_FEWER_POINTS, items.weight.shape[1]).to(point),
    )
    residual, seen = torch.zeros_like(expected), torch.zeros_like(expected)
    for own in _chunks(train.blocks(), lambda rows: margins.of_rows(part.standardizer(rows))):
        residual, seen = residual + (own - expected).nansum(0), seen + (~own.isnan()).sum(0)

    count, covariance = max(_SIMULATED_ROWS, 20 * len(expected)), residual.new_zeros(len(expected), len(expected))
    with seeded(0, point.device):
        for at in (torch.arange(count) % len(sample)).split(2048):
            rows = items.sample(point.new_empty(len(at), items.weight.shape[1]).normal_()) + 0 * sample[at]
            covariance.addmm_((own := (margins.of_rows(rows) - expected).nan_to_num()).T, own)
    kept = (seen > 0) & (covariance.diagonal() > 0)
    cholesky, failed = torch.linalg.cholesky_ex(
        covariance[kept][:, kept] * (train.size / (count - int(kept.sum()) - 1))
    )
    if failed:
        return {}

    here, steps = margins.expected(items, few), 1e-6 * torch.eye(len(point)).to(point)
    slopes = torch.stack([margins.expected(coordinates.items(point + step), few) - here for step in steps], 1) / 1e-6
    whitened = torch.linalg.solve_triangular(
        cholesky, torch.column_stack([residual, seen[:, None] * slopes])[kept], upper=False
    )
    axes, sizes, _ = torch.linalg.svd(whitened[:, 1:], full_matrices=False)
    axes = axes[:, sizes.square() > _IDLE * train.size]
    statistic, dof = (
        float(whitened[:, 0].square().sum() - (whitened[:, 0] @ axes).square().sum()),
        len(axes) - axes.shape[1],
    )

    pairs, scale = (
        slice(len(expected) - len(margins.pairs[0]), None),
        (sample - margins.center).square().nanmean(0).sqrt(),
    )
    unit, has_rows = (scale[margins.pairs[0]] * scale[margins.pairs[1]]), seen[pairs] > 0
    misfit = (residual / seen)[pairs][has_rows] / unit[has_rows]
    correlation = misfit + (expected[pairs] / unit)[has_rows]
    figures = {"dof": dof, "srmr": float(misfit.square().mean().sqrt())}
    if dof <= 0:
        return figures
    baseline = float(seen[pairs][has_rows] @ correlation.square()), len(correlation)
    return figures | factor_fit.fit_indices(statistic, dof, *baseline, train.size)
