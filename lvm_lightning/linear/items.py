"""Factor analysis of ordinal columns beside real ones. With eta = W z, an answer is graded and a number Gaussian.

z is integrated out on a grid where it has few dimensions, and else at points around each row's mode.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lvm_lightning.core.numerics.densities import LOG_2PI, normal_log_prob, standard_normal_log_prob
from lvm_lightning.core.numerics.linalg import log_det_from_cholesky
from lvm_lightning.core.numerics.statistics import Statistics
from lvm_lightning.parts import graded

GRIDS = {1: (0.1, 7.0), 2: (0.3, 5.8), 3: (0.45, 5.2)}  # the spacing and radius for each number of factors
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
def _normal_points(factors: int) -> Tensor:
    half = torch.quasirandom.SobolEngine(factors, scramble=True, seed=0).draw(_POINTS // 2, dtype=torch.float64)
    return torch.special.ndtri(torch.cat([half, 1 - half]).clamp(1e-9, 1 - 1e-9))


@dataclass
class Tallies(Statistics):
    rows: int
    log_likelihood: Tensor
    expected: Tensor  # (features, nodes): the rows' features, summed with their posterior weights


class Items(NamedTuple):
    """Rows hold positions in the `ordinal` columns, standardized numbers in the others, and NaN in their gaps."""

    ordinal: Tensor  # positions of columns
    real: Tensor
    weight: Tensor  # (columns, factors)
    intercepts: Tensor  # of the ordinal columns
    mean: Tensor  # of the real ones
    noise: Tensor

    def log_prob(self, x: Tensor, z: Tensor) -> Tensor:
        """Return log p(observed cells | z) for z (samples, n, factors), as (samples, n)."""
        answers, numbers = x[:, self.ordinal], x[:, self.real]
        of_answers = graded.log_prob(answers.nan_to_num(), z @ self.weight[self.ordinal].T, self.intercepts)
        of_numbers = normal_log_prob(
            numbers.nan_to_num(), self.mean + z @ self.weight[self.real].T, self.noise.log() / 2
        )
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
        return torch.cat([graded.log_chances(eta[:, self.ordinal], self.intercepts).flatten(1), *gaussian], 1).T

    def _on_grid(self, x: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield chunks of rows as their features, posterior weights (n, nodes) and log-likelihoods."""
        table, log_prior = self.table(), _grid(self.weight.shape[1])[1].to(x)
        for part in x.split(max(64, (_CELLS if x.is_cpu else 2**25) // len(log_prior))):
            joint = torch.addmm(log_prior, features := self._features(part), table)
            highest = joint.detach().amax(1, keepdim=True)
            weights = joint.sub_(highest).mul_(1 / math.log(2)).clamp_(min=-300).exp2_()
            total = weights.sum(1, keepdim=True)
            yield features, weights / total, (highest + total.log())[:, 0]

    def e_step(self, x: Tensor) -> Tallies:
        """The log-likelihood's gradient is that of (expected * table).sum(), by Fisher's identity."""
        parts = (Tallies(len(own), own.sum(), features.T @ weights) for features, weights, own in self._on_grid(x))
        return sum(parts, next(parts))

    def _around_modes(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return points (samples, n, factors) from a widened Laplace approximation, and their log density."""
        a, w, answers, numbers = self.weight[self.ordinal], self.weight[self.real], x[:, self.ordinal], x[:, self.real]
        (upper, lower), seen = graded.edges_of(answers.nan_to_num(), self.intercepts), (~answers.isnan()).to(x)
        precision, z = (~numbers.isnan()).to(x) / self.noise, x.new_zeros(len(x), a.shape[1])
        of_numbers = (w.T * precision[:, None]) @ w + torch.eye(a.shape[1]).to(x)
        for _ in range(15):  # Newton's steps on a concave function, kept short
            p, q = (z @ a.T + upper).sigmoid(), (z @ a.T + lower).sigmoid()
            gradient = (seen * (1 - p - q)) @ a + (precision * (numbers - self.mean - z @ w.T).nan_to_num()) @ w - z
            curvature = (a.T * (seen * (p * (1 - p) + q * (1 - q)))[:, None]) @ a + of_numbers
            cholesky = torch.linalg.cholesky_ex(curvature).L
            step = torch.cholesky_solve(gradient[..., None], cholesky)[..., 0]
            z = z + step / (step @ a.T).abs().amax(1, keepdim=True).div(2).clamp(min=1)
        normal, cholesky = _normal_points(a.shape[1]).to(x), cholesky / 1.15
        points = z[:, None] + torch.linalg.solve_triangular(
            cholesky, normal.expand(len(x), -1, -1), upper=False, left=False
        )
        log_density = standard_normal_log_prob(normal).sum(1)[:, None] + log_det_from_cholesky(cholesky) / 2
        return points.transpose(0, 1), log_density

    def posterior(self, x: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield chunks of rows as points (samples, n or 1, factors), their weights (samples, n) and log p(x)."""
        if (factors := self.weight.shape[1]) in GRIDS:
            nodes = _grid(factors)[0].to(x)[:, None]
            yield from ((nodes, weights.T, own) for _, weights, own in self._on_grid(x))
            return
        for part in x.split(max(16, 2 * _CELLS // (_POINTS * x.shape[1]))):
            z, log_density = self._around_modes(part)
            joint = self.log_prob(part, z) + standard_normal_log_prob(z).sum(2) - log_density
            yield z, joint.softmax(0), joint.logsumexp(0) - math.log(_POINTS)

    def summary(self, z: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return each cell's median answer and its probability, or its mean and standard deviation, as (n, columns)."""
        chances, mean, variance = self.cells(z, weights)
        median, chance = graded.median_and_chance(chances)
        return self.joined(median, mean), self.joined(chance, variance.sqrt())

    def cells(self, z: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the answers' probabilities (n, ordinal, levels), and the numbers' means and variances (n, real)."""
        eta = z @ self.weight.T
        mean = self.mean + eta[..., self.real]
        both = torch.cat(
            [graded.log_chances(eta[..., self.ordinal], self.intercepts).exp().flatten(2), mean, mean**2], 2
        )
        pooled = weights.T @ both[:, 0] if z.shape[1] == 1 else (weights[..., None] * both).sum(0)
        chances, first, second = pooled.tensor_split(
            [both.shape[2] - 2 * len(self.real), both.shape[2] - len(self.real)], 1
        )
        return chances.unflatten(1, (len(self.ordinal), -1)), first, F.relu(second - first**2) + self.noise

    def sample(self, z: Tensor) -> Tensor:
        eta = z @ self.weight.T
        numbers = self.mean + eta[:, self.real] + self.noise.sqrt() * torch.randn_like(eta[:, self.real])
        return self.joined(graded.sample(eta[:, self.ordinal], self.intercepts), numbers)

    def joined(self, answers: Tensor, numbers: Tensor) -> Tensor:
        return torch.cat([answers, numbers], 1)[:, torch.cat([self.ordinal, self.real]).argsort()]
