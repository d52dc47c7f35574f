"""Factor analysis with any likelihood of the cells given W z: ordinal answers beside numbers or counts.

z is integrated out on one grid for all rows where it has few dimensions and the numbers are Gaussian, and else at
points around each row's mode.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cache, reduce
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lvm_lightning.core.numerics.densities import LOG_2PI, standard_normal_log_prob
from lvm_lightning.core.numerics.linalg import log_det_from_cholesky
from lvm_lightning.core.numerics.statistics import added
from lvm_lightning.parts import graded
from lvm_lightning.parts.likelihoods import Gaussian, Likelihood, Ordinal

GRIDS = {1: (0.1, 7.0), 2: (0.3, 5.8), 3: (0.45, 5.2)}  # the spacing and radius for each number of factors
_NODES = {1: 21, 2: 9, 3: 6}  # of a Gauss-Hermite rule, along each factor
_POINTS = 512
_CELLS = 2**18


@cache
def _grid(factors: int) -> tuple[Tensor, Tensor]:
    spacing, radius = GRIDS[factors]
    line = spacing * torch.arange(-(steps := int(radius / spacing)), steps + 1, dtype=torch.float64)
    nodes = torch.cartesian_prod(*[line] * factors).view(-1, factors)
    nodes = nodes[nodes.norm(dim=1) <= radius + 1e-9]
    return nodes, standard_normal_log_prob(nodes).sum(1).log_softmax(0)


@cache
def _rule(factors: int) -> tuple[Tensor, Tensor, float]:
    """Return points for N(0, I) with their log weights, and by how much a row's Gaussian is widened for them."""
    if factors in _NODES:
        nodes, weights = map(torch.from_numpy, np.polynomial.hermite_e.hermegauss(_NODES[factors]))
        points, each = (torch.cartesian_prod(*[line] * factors).view(-1, factors) for line in (nodes, weights))
        return points, each.log().sum(1).log_softmax(0), 1.0
    half = torch.quasirandom.SobolEngine(factors, scramble=True, seed=0).draw(_POINTS // 2, dtype=torch.float64)
    points = torch.special.ndtri(torch.cat([half, 1 - half]).clamp(1e-9, 1 - 1e-9))
    return points, points.new_zeros(_POINTS).log_softmax(0), 1.15


class Items(NamedTuple):
    """Rows hold positions in the `ordinal` columns, standardized numbers in the others, and NaN in their gaps."""

    ordinal: Tensor  # positions of columns
    real: Tensor
    weight: Tensor  # (columns, factors)
    intercepts: Tensor  # of the ordinal columns
    mean: Tensor  # of the real ones
    noise: Tensor
    kind: type[Likelihood] = Gaussian  # of the real ones
    parameters: Mapping[str, Tensor] = {}  # its further ones

    @property
    def of_answers(self) -> Likelihood:
        return Ordinal(self.intercepts)

    @property
    def of_numbers(self) -> Likelihood:
        return self.kind(**{"noise_variance": self.noise} if self.kind.support == "real" else {}, **self.parameters)

    @property
    def has_grid(self) -> bool:
        return self.kind is Gaussian and self.weight.shape[1] in GRIDS

    def log_prob(self, x: Tensor, z: Tensor) -> Tensor:
        """Return log p(observed cells | z) for z (samples, n, factors), as (samples, n)."""
        return self.log_prob_at(x, z @ self.weight.T)

    def log_prob_at(self, x: Tensor, eta: Tensor) -> Tensor:
        """Return the same, given W z."""
        answers, numbers = x[:, self.ordinal], x[:, self.real]
        of_answers = self.of_answers.log_prob(answers.nan_to_num(), eta.index_select(-1, self.ordinal))
        of_numbers = self.of_numbers.log_prob(numbers.nan_to_num(), self.mean + eta.index_select(-1, self.real))
        return of_answers.masked_fill(answers.isnan(), 0).sum(2) + of_numbers.masked_fill(numbers.isnan(), 0).sum(2)

    def _features(self, x: Tensor) -> Tensor:
        """Return an indicator for each level of each answer, then 1, x and x^2 for each number, with 0 in gaps."""
        levels, numbers = torch.arange(self.intercepts.shape[1] + 1, device=x.device), x[:, self.real]
        powers = torch.cat([(~numbers.isnan()).to(x), numbers, numbers.square()], 1).nan_to_num()
        return torch.cat([(x[:, self.ordinal, None] == levels).flatten(1).to(x), powers], 1)

    def table(self) -> Tensor:
        """Return the matrix (features, nodes) whose product with a row's features is its log p(x | node)."""
        eta = _grid(self.weight.shape[1])[0].to(self.weight) @ self.weight.T
        mean, precision = self.mean + eta[:, self.real], (1 / self.noise).expand(len(eta), -1)
        gaussian = -0.5 * (mean.square() * precision + self.noise.log() + LOG_2PI), mean * precision, -0.5 * precision
        return torch.cat([self.of_answers.log_chances(eta[:, self.ordinal]).flatten(1), *gaussian], 1).T

    def _on_grid(self, x: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield chunks of rows as their features, posterior weights (n, nodes) and log-likelihoods."""
        table, log_prior = self.table(), _grid(self.weight.shape[1])[1].to(x)
        for part in x.split(max(64, (_CELLS if x.is_cpu else 2**25) // len(log_prior))):
            joint = torch.addmm(log_prior, features := self._features(part), table)
            highest = joint.detach().amax(1, keepdim=True)
            weights = joint.sub_(highest).mul_(1 / math.log(2)).clamp_(min=-300).exp2_()
            total = weights.sum(1, keepdim=True)
            yield features, weights / total, (highest + total.log())[:, 0]

    def expectations(self, x: Tensor) -> Iterator[tuple[Tensor, Callable[["Items"], Tensor]]]:
        """Yield the log-likelihood of chunks of rows, and E log p(x | z) under their posteriors for other parameters.

        At these parameters the two have the same gradient, by Fisher's identity.
        """
        if self.has_grid:
            sums = ((own.sum(), features.T @ weights) for features, weights, own in self._on_grid(x))
            total, counts = reduce(added, sums)
            yield total, lambda other: (counts * other.table()).sum()
            return
        start = 0
        for z, weights, own in self.posterior(x):
            rows, start = x[start : start + len(own)], start + len(own)
            yield own.sum(), lambda other, rows=rows, z=z, weights=weights: (weights * other.log_prob(rows, z)).sum()  # type: ignore[misc]

    def _around_modes(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return points (samples, n, factors) from a Laplace approximation, and their log density over their weight."""
        answers, numbers, seen = x[:, self.ordinal].nan_to_num(), x[:, self.real].nan_to_num(), (~x.isnan()).to(x)
        weight, z = self.weight, x.new_zeros(len(x), self.weight.shape[1])
        curved = weight[self.ordinal] if self.kind.support == "real" else weight  # those behind a link
        for _ in range(15):  # Newton's steps, kept short
            eta = z @ weight.T
            of_answers = self.of_answers.slope_and_curvature(answers, eta[:, self.ordinal])
            of_numbers = self.of_numbers.slope_and_curvature(numbers, self.mean + eta[:, self.real])
            slope, curvature = (seen * self.joined(*parts) for parts in zip(of_answers, of_numbers, strict=True))
            precision = (weight.T * curvature[:, None]) @ weight + torch.eye(z.shape[1]).to(x)
            cholesky = torch.linalg.cholesky_ex(precision).L
            step = torch.cholesky_solve((slope @ weight - z)[..., None], cholesky)[..., 0]
            step = step / torch.cat([(step @ curved.T).abs() / 2, torch.ones_like(z)], 1).amax(1, keepdim=True)
            is_safe = self.kind.slope_and_curvature is not Likelihood.slope_and_curvature
            z = z + step if is_safe else self._best_along(x, z, step)
        normal, log_weights, widening = _rule(z.shape[1])
        normal, cholesky = normal.to(x), cholesky / widening
        points = z[:, None] + torch.linalg.solve_triangular(
            cholesky, normal.expand(len(x), -1, -1), upper=False, left=False
        )
        at_points = standard_normal_log_prob(normal).sum(1) - log_weights.to(x)
        return points.transpose(0, 1), at_points[:, None] + log_det_from_cholesky(cholesky) / 2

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
        for part in x.split(max(16, 2 * _CELLS // (len(_rule(self.weight.shape[1])[0]) * x.shape[1]))):
            z, log_density = self._around_modes(part)
            joint = self.log_prob(part, z) + standard_normal_log_prob(z).sum(2) - log_density
            yield z, joint.softmax(0), joint.logsumexp(0)

    def summary(self, z: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return each cell's median answer and its probability, or its mean and standard deviation, as (n, columns)."""
        chances, mean, variance = self.cells(z, weights)
        median, chance = graded.median_and_chance(chances)
        return self.joined(median, mean), self.joined(chance, variance.sqrt())

    def cells(self, z: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the answers' probabilities (n, ordinal, levels), and the numbers' means and variances (n, real)."""
        eta = z @ self.weight.T
        mean, variance = self.of_numbers.moments(self.mean + eta[..., self.real])
        both = torch.cat(
            [self.of_answers.log_chances(eta[..., self.ordinal]).exp().flatten(2), mean, mean**2 + variance], 2
        )
        pooled = weights.T @ both[:, 0] if z.shape[1] == 1 else (weights[..., None] * both).sum(0)
        chances, first, second = pooled.tensor_split(
            [both.shape[2] - 2 * len(self.real), both.shape[2] - len(self.real)], 1
        )
        return chances.unflatten(1, (len(self.ordinal), self.intercepts.shape[1] + 1)), first, F.relu(second - first**2)

    def sample(self, z: Tensor) -> Tensor:
        eta = z @ self.weight.T
        numbers = self.of_numbers.sample(self.mean + eta[:, self.real])
        return self.joined(self.of_answers.sample(eta[:, self.ordinal]), numbers)

    def joined(self, answers: Tensor, numbers: Tensor) -> Tensor:
        return torch.cat([answers, numbers], 1)[:, torch.cat([self.ordinal, self.real]).argsort()]
