"""Factor analysis with any likelihood of the cells given W z: answers and categories beside numbers and counts.

z is integrated out on one grid for all rows where it has few dimensions and the numbers are Gaussian, and else at
points around each row's mode.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial, reduce
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lvm_lightning.core.numerics.densities import LOG_2PI, standard_normal_log_prob
from lvm_lightning.core.numerics.linalg import log_det_from_cholesky
from lvm_lightning.core.numerics.statistics import added
from lvm_lightning.parts import graded
from lvm_lightning.parts.likelihoods import ByColumn, Gaussian, Likelihood, NegativeBinomial, Nominal, Ordinal

GRIDS = {1: (0.1, 7.0), 2: (0.3, 5.8), 3: (0.45, 5.2)}  # the spacing and radius for each number of factors
_NODES = {1: 21, 2: 9, 3: 6}  # of a Gauss-Hermite rule, along each factor
_POINTS, _ROUGH_POINTS, _ROUGH_RULES = 512, 64, 251
_WIDENING = 1.15
_BIFACTOR_SPACING, _BIFACTOR_STEPS, _BIFACTOR_ROWS = 0.35, 15, 512
_CELLS = 2**18


@cache
def _grid(factors: int) -> tuple[Tensor, Tensor]:
    spacing, radius = GRIDS[factors]
    line = spacing * torch.arange(-(steps := int(radius / spacing)), steps + 1, dtype=torch.float64)
    nodes = torch.cartesian_prod(*[line] * factors).view(-1, factors)
    nodes = nodes[nodes.norm(dim=1) <= radius + 1e-9]
    return nodes, standard_normal_log_prob(nodes).sum(1).log_softmax(0)


@cache
def _rule(factors: int, is_rough: bool) -> tuple[Tensor, Tensor, float]:
    """Return sets of points for N(0, I), their log weights, and by how much a row's Gaussian is widened for them.

    A sum over all rows, as in a fit, needs fewer points than one row's answer does, if the rows have different sets.
    """
    if factors in _NODES:
        nodes, weights = map(torch.from_numpy, np.polynomial.hermite_e.hermegauss(_NODES[factors]))
        points, each = (torch.cartesian_prod(*[line] * factors).view(-1, factors) for line in (nodes, weights))
        return points[None], each.log().sum(1).log_softmax(0), 1.0
    sets, count = (_ROUGH_RULES, _ROUGH_POINTS) if is_rough else (1, _POINTS)
    return _sobol(sets, count, factors), torch.zeros(count).double().log_softmax(0), _WIDENING


def _sobol(sets: int, count: int, factors: int) -> Tensor:
    half = torch.quasirandom.SobolEngine(factors, scramble=True, seed=0).draw(sets * count // 2, dtype=torch.float64)
    half = half.view(sets, -1, factors)
    return torch.special.ndtri(torch.cat([half, 1 - half], 1).clamp(1e-9, 1 - 1e-9))


def even_points(count: int, factors: int) -> Tensor:
    """Return evenly spread points for N(0, I), whose mean and covariance are exact."""
    points = _sobol(1, max(count, 4 * factors), factors)[0]
    return torch.linalg.solve_triangular(
        torch.linalg.cholesky(points.T @ points / len(points)), points.T, upper=False
    ).T


class Tiers(NamedTuple):
    """Uncorrelated factors, of which a column has the general one and at most one more (Gibbons and Hedeker, 1992)."""

    general: int
    groups: Tensor  # each column's other factor, or else the general one


class Some(NamedTuple):
    """Some columns of a group that have a likelihood of their own."""

    at: Tensor  # their positions in the group
    others: Tensor
    values: Tensor


class Items(NamedTuple):
    """Rows hold a level's position in the `levelled` columns, counts or standardized numbers in the others, and NaN."""

    levelled: Tensor  # positions of columns
    real: Tensor
    weight: Tensor  # (columns, factors)
    intercepts: Tensor  # of the levelled columns
    mean: Tensor  # of the real ones
    noise: Tensor
    kind: type[Likelihood] = Gaussian  # of the real ones
    parameters: Mapping[str, Tensor] = {}  # its further ones
    unordered: "Some | None" = None  # of the levelled columns, with their categories' scores
    counted: "Some | None" = None  # of the real columns, with their negative binomials' shapes
    tiers: Tiers | None = None

    @property
    def of_answers(self) -> Likelihood:
        if (own := self.unordered) is None:
            return Ordinal(self.intercepts)
        nominal = Nominal(own.values, F.pad(self.intercepts[own.at], (1, 0)))
        return ByColumn((own.others, Ordinal(self.intercepts[own.others])), (own.at, nominal))

    @property
    def of_numbers(self) -> Likelihood:
        parameters = {"noise_variance": self.noise} if self.kind.support == "real" else {}
        if (own := self.counted) is None:
            return self.kind(**parameters, **self.parameters)
        others = self.kind(**{name: value[own.others] for name, value in {**parameters, **self.parameters}.items()})
        return ByColumn((own.others, others), (own.at, NegativeBinomial(own.values)))

    @property
    def _has_features(self) -> bool:
        return self.kind is Gaussian and self.counted is None

    @property
    def has_grid(self) -> bool:
        return self._has_features and self.weight.shape[1] in GRIDS

    @property
    def is_bifactor(self) -> bool:
        return self._has_features and self.tiers is not None

    def log_prob(self, x: Tensor, z: Tensor) -> Tensor:
        """Return log p(observed cells | z) for z (samples, n, factors), as (samples, n)."""
        return self._log_prob_of(x, z @ self.weight[self.levelled].T, z @ self.weight[self.real].T)

    def log_prob_at(self, x: Tensor, eta: Tensor) -> Tensor:
        """Return the same, given W z."""
        return self._log_prob_of(x, eta.index_select(-1, self.levelled), eta.index_select(-1, self.real))

    def _log_prob_of(self, x: Tensor, at_answers: Tensor, at_numbers: Tensor) -> Tensor:
        answers, numbers = x[:, self.levelled], x[:, self.real]
        of_answers = self.of_answers.log_prob(answers.nan_to_num(), at_answers)
        of_numbers = self.of_numbers.log_prob(numbers.nan_to_num(), self.mean + at_numbers)
        return of_answers.masked_fill(answers.isnan(), 0).sum(2) + of_numbers.masked_fill(numbers.isnan(), 0).sum(2)

    def _features(self, x: Tensor) -> Tensor:
        """Return an indicator for each level of each answer, then 1, x and x^2 for each number, with 0 in gaps."""
        levels, numbers = torch.arange(self.intercepts.shape[1] + 1, device=x.device), x[:, self.real]
        powers = torch.cat([(~numbers.isnan()).to(x), numbers, numbers.square()], 1).nan_to_num()
        return torch.cat([(x[:, self.levelled, None] == levels).flatten(1).to(x), powers], 1)

    def _owners(self) -> Tensor:
        """Return the column of each feature."""
        return torch.cat([self.levelled.repeat_interleave(self.intercepts.shape[1] + 1), self.real.repeat(3)])

    def table(self, eta: Tensor | None = None) -> Tensor:
        """Return the matrix (features, nodes) whose product with a row's features is its log p(x | node).

        `eta` is W z at the nodes, which by default are the grid's.
        """
        eta = _grid(self.weight.shape[1])[0].to(self.weight) @ self.weight.T if eta is None else eta
        mean, precision = self.mean + eta[:, self.real], (1 / self.noise).expand(len(eta), -1)
        gaussian = -0.5 * (mean.square() * precision + self.noise.log() + LOG_2PI), mean * precision, -0.5 * precision
        return torch.cat([self.of_answers.log_chances(eta[:, self.levelled]).flatten(1), *gaussian], 1).T

    def _on_grid(self, x: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield chunks of rows as their features, posterior weights (n, nodes) and log-likelihoods."""
        table, log_prior = self.table(), _grid(self.weight.shape[1])[1].to(x)
        for part in x.split(max(64, (_CELLS if x.is_cpu else 2**25) // len(log_prior))):
            joint = torch.addmm(log_prior, features := self._features(part), table)
            highest = joint.detach().amax(1, keepdim=True)
            weights = joint.sub_(highest).mul_(1 / math.log(2)).clamp_(min=-300).exp2_()
            total = weights.sum(1, keepdim=True)
            yield features, weights / total, (highest + total.log())[:, 0]

    def log_likelihoods(self, x: Tensor) -> Iterator[Callable[["Items"], Tensor]]:
        """Yield functions of the parameters, which here have the value and gradient of a chunk's likelihood."""
        if self.is_bifactor:
            yield from (lambda other, rows=rows: other._of_bifactor(rows).sum() for rows in x.split(_BIFACTOR_ROWS))
            return
        if self.has_grid:  # by Fisher's identity, the gradient is that of E log p(x | z)
            total, counts = reduce(
                added, ((own.sum(), features.T @ weights) for features, weights, own in self._on_grid(x))
            )
            yield lambda other: total + ((expected := (counts * other.table()).sum()) - expected.detach())
            return
        for rows, z, log_weights in self.at_modes(x, is_rough=True):
            yield partial(_integrated, rows, z, log_weights)

    def log_likelihood(self, x: Tensor) -> Tensor:
        if self.is_bifactor:
            return torch.cat([self._of_bifactor(rows) for rows in x.split(_BIFACTOR_ROWS)])
        return torch.cat([own for *_, own in self.posterior(x)])

    def _of_bifactor(self, x: Tensor) -> Tensor:
        """Given the general factor the groups of columns are independent, so each needs only a plane of nodes."""
        assert self.tiers is not None
        line = _BIFACTOR_SPACING * torch.arange(-_BIFACTOR_STEPS, _BIFACTOR_STEPS + 1).to(x)
        log_prior, general = standard_normal_log_prob(line).log_softmax(0), self.weight[:, self.tiers.general]
        eta = torch.cartesian_prod(line, line) @ torch.stack([general, self.weight.sum(1) - general])
        table, features, groups, joint = (
            self.table(eta),
            self._features(x),
            self.tiers.groups.to(x.device)[self._owners()],
            log_prior,
        )
        for group in self.tiers.groups.unique().tolist():
            own = (features[:, groups == group] @ (table[groups == group] / math.log(2))).view(len(x), len(line), -1)
            highest = own.detach().amax(2, keepdim=True)
            joint = joint + (own.sub_(highest).exp2_() @ log_prior.exp()).log() + math.log(2) * highest[..., 0]
        return joint.logsumexp(1)

    def _modes(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's likeliest z, and the Cholesky factor of the curvature there."""
        answers, numbers, seen = x[:, self.levelled].nan_to_num(), x[:, self.real].nan_to_num(), (~x.isnan()).to(x)
        weight, z = self.weight, x.new_zeros(len(x), self.weight.shape[1])
        curved = (
            weight[self.levelled] if self.kind.support == "real" and self.counted is None else weight
        )  # those behind a link
        for _ in range(15):  # Newton's steps, kept short
            eta = z @ weight.T
            of_answers = self.of_answers.slope_and_curvature(answers, eta[:, self.levelled])
            of_numbers = self.of_numbers.slope_and_curvature(numbers, self.mean + eta[:, self.real])
            slope, curvature = (seen * self.joined(*parts) for parts in zip(of_answers, of_numbers, strict=True))
            precision = (weight.T * curvature[:, None]) @ weight + torch.eye(z.shape[1]).to(x)
            cholesky = torch.linalg.cholesky_ex(precision).L
            step = torch.cholesky_solve((slope @ weight - z)[..., None], cholesky)[..., 0]
            step = step / torch.cat([(step @ curved.T).abs() / 2, torch.ones_like(z)], 1).amax(1, keepdim=True)
            is_safe = self.kind.slope_and_curvature is not Likelihood.slope_and_curvature
            z = z + step if is_safe else self._best_along(x, z, step)
        return z, cholesky

    def _best_along(self, x: Tensor, z: Tensor, step: Tensor) -> Tensor:
        """The curvature of a user's likelihood may vanish in its tails, where a whole step would overshoot."""
        points = z + z.new_tensor([1, 0.3, 0.1, 0.01, 0.001])[:, None, None] * step
        joint = (self.log_prob(x, points) + standard_normal_log_prob(points).sum(2)).nan_to_num(-math.inf)
        return points[joint.argmax(0), range(len(z))]

    def posterior(self, x: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield chunks of rows as points (samples, n or 1, factors), their weights (samples, n) and log p(x)."""
        if self.has_grid:
            nodes = _grid(self.weight.shape[1])[0].to(x)[:, None]
            yield from ((nodes, weights.T, own) for _, weights, own in self._on_grid(x))
            return
        for rows, z, log_weights in self.at_modes(x):
            joint = self.log_prob(rows, z) + log_weights
            yield z, joint.softmax(0), joint.logsumexp(0)

    def at_modes(self, x: Tensor, is_rough: bool = False) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield chunks of rows, with points (samples, n, factors) around their modes and log weights for the prior."""
        normal, log_weights, widening = _rule(self.weight.shape[1], is_rough)
        normal, marks = normal.to(x), 1000 * torch.arange(2, x.shape[1] + 2).to(x).sqrt()
        at_points = standard_normal_log_prob(normal).sum(2) - log_weights.to(x)
        for block in x.split(max(16, 2 * _CELLS // self.weight.numel())):
            size = max(8, _CELLS // (len(log_weights) * x.shape[1]))
            for rows, mode, cholesky in zip(*(part.split(size) for part in (block, *self._modes(block))), strict=True):
                # A row's cells choose its set, so that the order of the rows changes nothing.
                own = (rows.nan_to_num().round() @ marks).long() % len(normal)
                steps = torch.linalg.solve_triangular(cholesky / widening, normal[own], upper=False, left=False)
                z = mode + steps.transpose(0, 1)
                log_density = at_points[own].T + log_det_from_cholesky(cholesky / widening) / 2
                yield rows, z, standard_normal_log_prob(z).sum(2) - log_density

    def typical_levels(self, chances: Tensor) -> tuple[Tensor, Tensor]:
        """Return each median answer or likeliest category, and its probability."""
        level = graded.median_and_chance(chances)[0]
        if self.unordered is not None:
            level[:, self.unordered.at] = chances[:, self.unordered.at].argmax(2).to(level)
        return level, chances.gather(2, level.long()[..., None])[..., 0].clamp(max=1)

    def summary(self, z: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return each cell's median answer and its probability, or its mean and standard deviation, as (n, columns)."""
        chances, mean, variance = self.cells(z, weights)
        median, chance = self.typical_levels(chances)
        return self.joined(median, mean), self.joined(chance, variance.sqrt())

    def cells(self, z: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the answers' probabilities (n, ordinal, levels), and the numbers' means and variances (n, real)."""
        eta = z @ self.weight.T
        mean, variance = self.of_numbers.moments(self.mean + eta[..., self.real])
        both = torch.cat(
            [self.of_answers.log_chances(eta[..., self.levelled]).exp().flatten(2), mean, mean**2 + variance], 2
        )
        pooled = weights.T @ both[:, 0] if z.shape[1] == 1 else (weights[..., None] * both).sum(0)
        chances, first, second = pooled.tensor_split(
            [both.shape[2] - 2 * len(self.real), both.shape[2] - len(self.real)], 1
        )
        return (
            chances.unflatten(1, (len(self.levelled), self.intercepts.shape[1] + 1)),
            first,
            F.relu(second - first**2),
        )

    def sample(self, z: Tensor) -> Tensor:
        eta = z @ self.weight.T
        numbers = self.of_numbers.sample(self.mean + eta[:, self.real])
        return self.joined(self.of_answers.sample(eta[:, self.levelled]), numbers)

    def joined(self, answers: Tensor, numbers: Tensor) -> Tensor:
        return torch.cat([answers, numbers], 1)[:, torch.cat([self.levelled, self.real]).argsort()]


def _integrated(rows: Tensor, z: Tensor, log_weights: Tensor, items: Items) -> Tensor:
    return (items.log_prob(rows, z) + log_weights).logsumexp(0).sum()
