"""Confirmatory factor analysis: x ~ N(mu, Lambda Phi Lambda' + D), where a mask says which loadings are not 0.

With Phi = L L', this is the linear-Gaussian model with W = Lambda L, so it takes the same E-step.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from lvm_lightning.core.numerics.ascent import value_and_gradient
from lvm_lightning.linear import em_steps
from lvm_lightning.linear.em_steps import Expected, Parameters
from lvm_lightning.linear.moments import SampleCovariance


class FactorStructure(NamedTuple):
    mean: Tensor
    loadings: Tensor
    cholesky: Tensor  # L
    noise: Tensor

    def parameters(self) -> Parameters:
        return Parameters(self.mean, self.loadings @ self.cholesky, self.noise)

    def as_vector(self) -> Tensor:
        """Return the coordinates in which EM is accelerated. A straight line in them keeps the zeros."""
        return torch.cat([Parameters(self.mean, self.loadings, self.noise).as_vector(), self.cholesky.flatten()])

    @classmethod
    def of_vector(cls, vector: Tensor, mask: Tensor, floor: float) -> "FactorStructure":
        width, factors = mask.shape
        mean, loadings, noise, _ = Parameters.of_vector(vector[: -(factors**2)], width, floor)
        return cls(mean, loadings, vector[-(factors**2) :].view(factors, factors), noise)


def start(data: SampleCovariance, mask: Tensor) -> FactorStructure:
    """Start each factor along the first principal component of its own columns, with the factors uncorrelated.

    Larger factors come first, and a later one has only what they leave of its columns' covariance.
    """
    loadings, identity = torch.zeros_like(mask), torch.eye(len(mask)).to(mask)
    for factor in mask.sum(0).argsort(descending=True, stable=True).tolist():
        own = mask[:, factor] > 0
        values, vectors = torch.linalg.eigh(data.times(identity[:, own])[own] - loadings[own] @ loadings[own].T)
        loadings[own, factor] = 0.7 * values[-1].sqrt() * vectors[:, -1]
    return FactorStructure(data.mean, loadings, torch.eye(mask.shape[1]).to(mask), (data.variance / 2).clamp(min=1e-3))


def m_step(
    expected: Expected, before: FactorStructure, mask: Tensor, floor: float, is_orthogonal: bool
) -> FactorStructure:
    """Regress each column on its own factors L z. Their covariance is fitted too, and then scaled to a correlation."""
    of_factors = expected.turned(before.cholesky.T)
    mean, loadings, noise, cholesky = em_steps.regressions(of_factors, mask)
    scale = cholesky.norm(dim=1)
    cholesky = scale.diag() if is_orthogonal else cholesky
    return FactorStructure(mean, loadings * scale, cholesky / scale[:, None], noise.clamp(min=floor))


class Free:
    """The free parameters as one vector: the loadings, the correlations, the means, and the noise's logarithms."""

    def __init__(self, mask: Tensor, is_orthogonal: bool) -> None:
        self.mask, self.at = mask, tuple(mask.nonzero().T)
        self.below = tuple(
            torch.tril_indices(size := 0 if is_orthogonal else mask.shape[1], size, -1, device=mask.device)
        )
        self.sizes = [len(self.at[0]), len(self.below[0]), len(mask), len(mask)]

    def vector(self, model: FactorStructure) -> Tensor:
        correlations = (model.cholesky @ model.cholesky.T)[self.below]
        return torch.cat([model.loadings[self.at], correlations, model.mean, model.noise.log()])

    def structure(self, vector: Tensor) -> FactorStructure:
        loadings, correlations, mean, log_noise = vector.split(self.sizes)
        lower = vector.new_zeros(self.mask.shape[1], self.mask.shape[1]).index_put(self.below, correlations)
        cholesky = torch.linalg.cholesky_ex(lower + lower.T + torch.eye(len(lower)).to(lower)).L
        return FactorStructure(
            mean, torch.zeros_like(self.mask).index_put(self.at, loadings), cholesky, log_noise.exp()
        )


def undetermined_factors(free: Free) -> list[int]:
    """Return the factors whose parameters can change without changing the covariance, at a point in general position.

    To first order Sigma changes by A B' + B A' + dD, with B = Lambda Phi and A = dLambda, and by Lambda dPhi Lambda'.
    """
    mask, generator = free.mask, torch.Generator().manual_seed(0)
    point = torch.rand(sum(free.sizes), generator=generator, dtype=torch.float64) + 0.5
    point[free.sizes[0] : sum(free.sizes[:2])] *= 0.5 / mask.shape[1]
    _, loadings, cholesky, _ = free.structure(point)
    left = torch.cat([torch.eye(len(mask)).to(mask)[:, free.at[0]], loadings[:, free.below[0]]], 1)
    right = torch.cat([(loadings @ cholesky @ cholesky.T)[:, free.at[1]], loadings[:, free.below[1]]], 1)
    # The inner products of those changes off the diagonal, as D takes up whatever happens on it.
    gram = (
        (left.T @ left) * (right.T @ right)
        + (left.T @ right) * (right.T @ left)
        - 2 * (left * right).T @ (left * right)
    )
    values, vectors = torch.linalg.eigh(gram)
    is_loose = vectors[:, values < 1e-11 * values[-1].clamp(min=1)].norm(dim=1) > 1e-4
    return free.at[1][is_loose[: free.sizes[0]]].unique().tolist()


def observed_information(free: Free, point: Tensor, e_steps: Iterable[Callable[[Parameters], Expected]]) -> Tensor:
    """Return minus the log-likelihood's Hessian, by central differences of its gradient, summed over blocks of rows.

    By Fisher's identity that gradient is the one of the expected complete-data log-likelihood, so gaps are included.
    """

    def gradient(at: Tensor, e_step: Callable[[Parameters], Expected]) -> Tensor:
        sums = e_step(free.structure(at).parameters())
        return value_and_gradient(
            lambda vector: _expected_log_likelihood(sums, free.structure(vector).parameters()), at
        )[1]

    total, step = point.new_zeros(len(point), len(point)), 1e-5
    for e_step in e_steps:
        for j, move in enumerate(step * torch.eye(len(point)).to(point)):
            total[j] += (gradient(point - move, e_step) - gradient(point + move, e_step)) / (2 * step)
    return (total + total.T) / 2


def _expected_log_likelihood(sums: Expected, model: Parameters) -> Tensor:
    mean, weight, noise, _ = model
    explained = (weight[:, None] @ sums.zz @ weight[..., None]).flatten() + 2 * mean * (weight * sums.z).sum(1)
    squares = sums.xx - 2 * mean * sums.x - 2 * (weight * sums.xz).sum(1) + sums.seen * mean.square() + explained
    return -0.5 * (squares / noise + sums.seen * noise.log()).sum()


def standard_errors(
    structure: Callable[[Tensor], tuple[Tensor, Tensor, Tensor]], point: Tensor, information: Tensor, kept: Tensor
) -> list[Tensor] | None:
    """Return those of the loadings, of the standardized loadings and of the correlations, by the delta method.

    `structure` gives the loadings, L and the noise at a point. Only its `kept` coordinates count as uncertain. Without
    a maximum there are no errors.
    """
    cholesky, failed = torch.linalg.cholesky_ex(information[kept][:, kept])
    if failed or not information.isfinite().all():
        return None

    def reported(vector: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        loadings, root, noise = structure(vector)
        return loadings, loadings / ((loadings @ root).square().sum(1) + noise).sqrt()[:, None], root @ root.T

    steps = 1e-6 * torch.eye(len(point)).to(point)[kept]
    changes = ([(a - b) / 2e-6 for a, b in zip(reported(point + s), reported(point - s), strict=True)] for s in steps)
    jacobians = map(torch.stack, zip(*changes, strict=True))
    return [
        torch.linalg.solve_triangular(cholesky, j.flatten(1), upper=False).norm(dim=0).view_as(j[0]) for j in jacobians
    ]
