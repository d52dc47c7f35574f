"""How far a linear model's stated scores and imputations lie from the truth, where its parameters are uncertain.

That is a mean squared error over draws of the parameters, or without draws its term of the order 1 / n.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lvm_lightning.core.numerics.linalg import outer
from lvm_lightning.linear import rotations
from lvm_lightning.linear.em_steps import Parameters

_CELLS = 2**20


class Draws(NamedTuple):
    """Draws of the parameters along the first axis. The reported factors are z @ axes, with z ~ N(0, I)."""

    mean: Tensor  # (draws, d)
    weight: Tensor  # (draws, d, k)
    noise: Tensor  # (draws, d)
    axes: Tensor  # (draws, k, k)
    intercepts: Tensor  # (draws, ordinal columns, most levels - 1)

    def turned_to(self, fitted: Parameters, axes: Tensor, is_confirmatory: bool) -> "Draws":
        """Rotate each draw's standardized loadings onto the fitted ones. A pattern leaves only the signs open."""
        own, target = (_standardized(model.weight, model.noise) for model in (self, fitted))
        if is_confirmatory:
            agreement = (torch.linalg.solve(self.axes, own.mT) * rotations.pattern(target, axes).T).sum(2)
            return self._replace(axes=self.axes.where(agreement[:, None] >= 0, -self.axes))
        left, _, right = torch.linalg.svd(own.mT @ target)
        return self._replace(axes=left @ right @ axes)

    def _posteriors(self, x: Tensor, has_gaps: bool) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield p(z | x) under each draw for chunks of rows, as means (draws, n, k) and roots R of covariances R' R."""
        (count, width, k), scaled = self.weight.shape, self.weight / self.noise[..., None]
        identity = torch.eye(k).to(x)
        for part in x.split(max(1, _CELLS // (count * max(width, k * k if has_gaps else k)))):
            seen = (~part.isnan() if has_gaps else ~part[:1].isnan()).to(x)
            if len(seen) < k:  # the smaller intermediate
                precision = (scaled.mT[:, None] * seen[:, None]) @ self.weight[:, None]
            else:
                precision = (seen @ outer(scaled, self.weight).flatten(2)).unflatten(2, (k, k))
            root = torch.linalg.solve_triangular(
                torch.linalg.cholesky_ex(precision + identity).L, identity, upper=False
            )
            projected = (part - self.mean[:, None]).nan_to_num() @ scaled
            if has_gaps:
                yield ((root * projected[..., None, :]).sum(3, keepdim=True) * root).sum(2), root
            else:
                yield projected @ root[:, 0].mT @ root[:, 0], root

    def scores(self, x: Tensor, has_gaps: bool) -> tuple[Tensor, Tensor]:
        """Return the mean and variance of each row's reported factors, over the draws: (n, k) each."""
        parts = (
            pooled(mean @ self.axes, (root @ self.axes[:, None]).square().sum(2))
            for mean, root in self._posteriors(x, has_gaps)
        )
        mean, variance = map(torch.cat, zip(*parts, strict=True))
        return mean, variance

    def cells(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and variance of each cell, were it missing, over the draws: (n, d) each."""
        parts = []
        for mean, root in self._posteriors(x, has_gaps=True):
            spread = (root.flatten(1, 2) @ self.weight.mT).square().unflatten(1, root.shape[1:3]).sum(2)
            parts.append(pooled(self.mean[:, None] + mean @ self.weight.mT, self.noise[:, None] + spread))
        mean, variance = map(torch.cat, zip(*parts, strict=True))
        return mean, variance


def _standardized(weight: Tensor, noise: Tensor) -> Tensor:
    return weight / (weight.square().sum(-1) + noise).sqrt()[..., None]


def pooled(means: Tensor, variances: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and variance of an even mixture along the first axis."""
    mean = means.mean(0)
    return mean, (variances + (means - mean).square()).mean(0)


def score_error(mean: Tensor, variance: Tensor, seen: Tensor) -> Tensor:
    """Return what the parameters add to the variance of scores (n, k), given each column's number of observed cells.

    The factors' origin and scale are those of n rows, which adds (1 + (z_i^2 + |z|^2) / 4) / n. An error in each of the
    d columns' loadings adds variance^2 / n.
    """
    n = seen.max().clamp(min=1)
    of_frame = (1 + (mean.square() + mean.square().sum(1, keepdim=True)) / 4) / n
    return of_frame + (variance.square() * len(seen) / n).minimum(variance)


def cell_inflation(seen: Tensor, factors: int, isotropic: bool) -> Tensor:
    """Return the factor on the variance of each column's imputations, which is that of a regression on k factors.

    With m observed cells, the k + 1 coefficients add (k + 1) / m of the noise, whose posterior mean is above its fit.
    """
    cells, dof = _cells_and_dof(seen, factors, isotropic)
    return (1 + (factors + 1) / seen.clamp(min=1)) * (cells / (dof - 2)).clamp(min=1)


def unspanned_noise(weight: Tensor, rows: int) -> Tensor:
    """Return the noise variance of a model whose components span all its rows, and so leave none of their own.

    A row lies at the squared distance 1 / (G^-1)_ii from the others' span, where G is their Gram matrix. That is
    shared among the directions outside the span.
    """
    values = torch.linalg.svdvals(weight).square()
    values = values[values > 1e-12 * values[0]]
    return rows / values.reciprocal().mean() / (len(weight) - len(values) + 1)


def perturbed(model: Parameters, seen: Tensor, isotropic: bool) -> Parameters:
    """Return a draw of the parameters from the posterior of those regressions."""
    cells, dof = _cells_and_dof(seen, model.weight.shape[1], isotropic)
    noise = model.noise * cells / torch.distributions.Chi2(dof, validate_args=False).sample()
    std = (noise / seen.clamp(min=1)).sqrt()
    mean = model.mean + std * torch.randn_like(std)
    return Parameters(mean, model.weight + std[:, None] * torch.randn_like(model.weight), noise)


def _cells_and_dof(seen: Tensor, factors: int, isotropic: bool) -> tuple[Tensor, Tensor]:
    """Return the cells behind each noise variance, and its degrees of freedom. With under three it has no mean."""
    cells, dof = seen.clamp(min=1), (seen - factors - 1).clamp(min=3)
    return (cells.sum(), dof.sum()) if isotropic else (cells, dof)
