"""A Gaussian process that is summarized by its values u at m inducing inputs z.

With K(z, z) = L L' and v = L^-1 u ~ N(0, I), the function at x is w' v + h' beta + r. Here w = L^-1 k(z, x), h is the
mean's basis, and r is what u leaves open, with the variance k(x, x) - w' w. For a Gaussian q(v),

    log p(y) >= the sum over rows of E log p(y | f) - KL(q(v) || N(0, I))

At the best q, each row acts as a Gaussian site exp(shift f - precision f^2 / 2), so that q follows from sums over
the rows. For Gaussian noise the sites are the likelihood itself, and the bound is that of Titsias (2009). For any
other they depend on q, and renewing them is a natural-gradient step (Khan and Lin, 2017).
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import add
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from lvm_lightning.core.numerics import linalg, threads
from lvm_lightning.core.numerics.statistics import Statistics
from lvm_lightning.errors import DivergedError
from lvm_lightning.parts.likelihoods import Gaussian, Likelihood

DEFAULT_INDUCING = 512
_MOST_STEPS = 200  # of the natural gradient, for one set of hyperparameters
_PIVOTS_AT_ONCE = 16


class Cells(NamedTuple):
    """Observed targets with their inputs. A row with several targets gives a cell for each."""

    x: Tensor  # (n, coordinates)
    y: Tensor  # (n, functions), with a function for each class
    known_noise: Tensor  # (n,) variances
    gap_variance: Tensor  # (n, inputs that have gaps)

    def take(self, index: Any) -> "Cells":
        return Cells(*(part[index] for part in self))


class KernelFunction(Protocol):
    def between(self, values: Tensor, a: Tensor, b: Tensor) -> Tensor: ...
    def diagonal(self, values: Tensor, a: Tensor) -> Tensor: ...


class ProcessPrior(KernelFunction, Protocol):
    """A Gaussian process and its likelihood, as functions of the hyperparameters' values."""

    @property
    def is_thread_safe(self) -> bool: ...
    def basis(self, a: Tensor) -> Tensor: ...
    def likelihood(self, values: Tensor, cells: Cells) -> Likelihood: ...


@dataclass
class Projection:
    """The map from inputs to the features (w, h), for one set of hyperparameters and inducing inputs."""

    prior: ProcessPrior
    values: Tensor
    z: Tensor

    def among_inducing(self) -> Tensor:
        return self.prior.between(self.values, self.z, self.z).diagonal_scatter(
            self.prior.diagonal(self.values, self.z)
        )

    @cached_property
    def cholesky(self) -> Tensor:
        """Jitter makes u a noisy reading of the function, so the bound stays a bound."""
        matrix = self.among_inducing().detach()
        size = matrix.diagonal() + 1e-6 * matrix.diagonal().min().clamp(min=1e-100)
        for share in (1e-12, 1e-10, 1e-8, 1e-6):
            cholesky, failed = torch.linalg.cholesky_ex(matrix + (share * max(1, len(size) / 100) * size).diag())
            if not failed:
                return cholesky
        raise DivergedError("The kernel matrix is not positive definite, even with jitter; check the kernel's values.")

    def whitened(self, cross: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.cholesky.T, cross, upper=True, left=False)

    def unwhitened(self, rows: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.cholesky, rows, upper=False, left=False)

    def features(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return (w, h) as (n, m + coefficients), and the variance of r."""
        w = self.whitened(self.prior.between(self.values, x, self.z))
        left = self.prior.diagonal(self.values, x) - torch.linalg.vector_norm(w, dim=1).square()
        return torch.cat([w, self.prior.basis(x)], 1), left.clamp(min=0)

    def chunks(self, cells: Cells) -> Iterator[Cells]:
        """Yield pieces whose kernel with z fits a CPU's cache."""
        size = max(256, (2**17 if cells.x.is_cpu else 2**24) // len(self.z))
        return (cells.take(slice(start, start + size)) for start in range(0, len(cells.x), size))

    def total(self, function: Callable[[Cells], Any], cells: Cells) -> Any:
        """Sum a function over the chunks. Threads that each take their own are twice as fast as ones that share."""
        first, *others = self.chunks(cells)
        if len(others) < 3 or not (cells.x.is_cpu and self.prior.is_thread_safe):
            return reduce(add, map(function, (first, *others)))
        return function(first) + threads.sum_of(function, others)  # the first fills the caches


@dataclass
class SiteSums(Statistics):
    precision: Tensor  # (functions, p, p): of precision phi phi', with phi = (w, h)
    shift: Tensor  # (functions, p): of shift phi
    expected: Tensor  # of E log p(y | f), under the posterior that gave the sites; without one, of log p(y | 0)
    lost: Tensor  # of precision Var(r) / 2, which is what the bound loses to too few inducing inputs


@dataclass
class SparsePosterior:
    """q(v) = N(mean, P^-1) for each function, with P = I + the sites' precision. beta maximizes the bound."""

    projection: Projection
    precision: Tensor
    shift: Tensor
    cholesky: Tensor  # (functions, m, m), of P
    mean: Tensor  # (functions, p): of v, then beta
    mean_effect: Tensor  # (functions, p, coefficients): E, such that beta's uncertainty adds |E' phi|^2

    @classmethod
    def of(cls, projection: Projection, precision: Tensor, shift: Tensor) -> Self:
        m, identity = len(projection.z), torch.eye(shift.shape[1]).to(shift)
        cholesky, failed = torch.linalg.cholesky_ex(precision[:, :m, :m] + identity[:m, :m])
        if failed.any() or not (shift.sum() + cholesky.diagonal(dim1=1, dim2=2).sum()).isfinite():
            raise DivergedError("The latent function has no posterior that can be found; check the kernel's values.")
        solved = torch.cholesky_solve(torch.cat([precision[:, :m, m:], shift[:, :m, None]], 2), cholesky)
        # A change in beta moves v's mean against it. Along these directions, beta's precision is a Schur complement.
        directions = torch.cat([-solved[..., :-1], identity[m:, m:].expand(len(shift), -1, -1)], 1)
        values, vectors = torch.linalg.eigh(precision[:, m:] @ directions)
        is_decided = values > 1e-13 * precision[:, m:, m:].diagonal(dim1=1, dim2=2).sum(1, keepdim=True)
        effect = directions @ (vectors * values.rsqrt().where(is_decided, 0)[:, None])
        mean = (effect @ (effect.mT @ shift[..., None]))[..., 0]
        mean[:, :m] += solved[..., -1]
        return cls(projection, precision, shift, cholesky, mean, effect)

    def spread(self, features: Tensor) -> Tensor:
        """Return A (functions, n, m), such that A A' is the covariance of w' v."""
        w = features[None, :, : len(self.projection.z)]
        return torch.linalg.solve_triangular(self.cholesky.mT, w, upper=True, left=False)

    def marginals(self, features: Tensor, left: Tensor) -> tuple[Tensor, Tensor]:
        """Return the functions' means and variances (n, functions), with beta held."""
        return features @ self.mean.T, left[:, None] + torch.linalg.vector_norm(self.spread(features), dim=2).T.square()

    @cached_property
    def covariance(self) -> Tensor:
        return linalg.inverse_from_cholesky(self.cholesky)

    def divergence(self) -> Tensor:
        """Return KL(q(v) || N(0, I))."""
        v, trace = self.mean[:, : len(self.projection.z)], self.covariance.diagonal(dim1=1, dim2=2).sum()
        return 0.5 * (trace + v.square().sum() - v.numel() + linalg.log_det_from_cholesky(self.cholesky).sum())

    def collapsed_bound(self, sums: SiteSums) -> Tensor:
        """Return log N(y; H beta, W W' + noise) - tr(K - W W') / (2 noise), for Gaussian noise."""
        explained = (self.shift * self.mean).sum() - linalg.log_det_from_cholesky(self.cholesky).sum()
        return sums.expected - sums.lost + 0.5 * explained

    @cached_property
    def dual(self) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Return a and the map k -> C k, such that the mean is k' a + h' beta and the variance k(x, x) - k' C k.

        C = L^-T (I - P^-1) L^-1 is formed only where K(z, z) is far from singular. That saves a solve for each row.
        """
        projection, cholesky = self.projection, self.projection.cholesky
        both = torch.cat(
            [self.mean[:, None, : len(cholesky)], torch.eye(len(cholesky)).to(cholesky) - self.covariance], 1
        )
        a, half = projection.unwhitened(both).tensor_split([1], dim=1)
        if (cholesky.diagonal() < 1e-3 * cholesky.norm(dim=1)).any():
            return a[:, 0], lambda cross: projection.whitened(cross) @ half
        whole = projection.unwhitened(half.mT)
        return a[:, 0], lambda cross: cross @ whole


def sites(likelihood: Likelihood, y: Tensor, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return E log p(y | f), and the precision and shift of the sites that have its gradient in mean and variance."""
    with torch.inference_mode(False), torch.enable_grad():
        moments = [part.detach().clone().requires_grad_() for part in (mean, _positive(variance))]
        expected = likelihood.expected_log_prob(y.clone(), *moments).sum()
        by_mean, by_variance = torch.autograd.grad(expected, moments)
    return expected.detach(), -2 * by_variance, by_mean - 2 * by_variance * mean


def _positive(variance: Tensor) -> Tensor:
    return variance.clamp(min=1e-14 * variance.detach().max() + 1e-200)


@torch.no_grad()
def site_sums(projection: Projection, posterior: SparsePosterior | None, cells: Cells) -> SiteSums:
    """Sum the sites that follow from `posterior`, which may be of other hyperparameters, or else rough ones."""

    def of(chunk: Cells) -> SiteSums:
        likelihood, y = projection.prior.likelihood(projection.values, chunk), chunk.y
        features, left = projection.features(chunk.x)
        if posterior is None or isinstance(likelihood, Gaussian):
            center, width = likelihood.first_site(y, projection.prior.diagonal(projection.values, chunk.x)[:, None])
            expected = likelihood.expected_log_prob(y, torch.zeros_like(y), torch.zeros_like(y)).sum()
            precision, shift = width**-2, center * width**-2
        else:
            known = (features, left) if posterior.projection is projection else posterior.projection.features(chunk.x)
            expected, precision, shift = sites(likelihood, y, *posterior.marginals(*known))
        products = torch.stack([linalg.weighted_products(features, weights) for weights in precision.T])
        return SiteSums(products, shift.T @ features, expected, 0.5 * (left @ precision).sum())

    return projection.total(of, cells)


def cavity(posterior: SparsePosterior, cells: Cells) -> tuple[Tensor, Tensor]:
    """Return one function's mean and variance at training cells, each with its own site divided out of q."""
    projection = posterior.projection
    features, left = projection.features(cells.x)
    mean, variance = posterior.marginals(features, left)
    _, precision, shift = sites(projection.prior.likelihood(projection.values, cells), cells.y, mean, variance)
    shared = variance[:, 0] - left + (features @ posterior.mean_effect[0]).square().sum(1)
    without = shared / (1 - shared * precision[:, 0]).clamp(min=1e-12)
    return mean[:, 0] - without * (shift - precision * mean)[:, 0], without + left


def stand_in_by_rows(posterior: SparsePosterior, moving: Projection, cells: Cells) -> Tensor:
    """Return a value with the gradient of the rows' E log p(y | f) in all that `moving` and the cells depend on.

    At the best q, the bound's gradient is that with q held, and it is held in its `dual` form.
    """
    prior, values, (a, times_c) = moving.prior, moving.values, posterior.dual
    cross = prior.between(values, cells.x, moving.z)
    explained = (cross * times_c(cross.detach())).sum(2).T
    mean = cross @ a.T + prior.basis(cells.x) @ posterior.mean[:, len(moving.z) :].T
    variance = prior.diagonal(values, cells.x)[:, None] - 2 * explained + explained.detach()
    floored = variance + (_positive(variance) - variance).detach()
    return prior.likelihood(values, cells).expected_log_prob(cells.y, mean, floored).sum()


def stand_in_for_divergence(posterior: SparsePosterior, moving: Projection) -> Tensor:
    """Return a value with the gradient of -KL, which in K(z, z) is -L^-T (v v' + P + P^-1 - 2 I) L^-1 / 2."""
    m, unwhitened = len(moving.z), posterior.projection.unwhitened
    v = posterior.mean[:, :m]
    inner = v.T @ v + (posterior.precision[:, :m, :m] + posterior.covariance - torch.eye(m).to(v)).sum(0)
    return -0.5 * (moving.among_inducing() * unwhitened(unwhitened(inner).T)).sum()


class BoundedPosterior(NamedTuple):
    posterior: SparsePosterior
    bound: float
    lost: float


class PosteriorSearch:
    """Finds the best q by passes over the cells, until a step gains under `tol` nats. A step that loses is halved."""

    def __init__(self, projection: Projection, is_gaussian: bool, start: SparsePosterior | None, tol: float) -> None:
        self.projection, self.is_gaussian, self.tol = projection, is_gaussian, tol
        self._trial = start  # the posterior whose sites the next pass sums
        self._best: BoundedPosterior | None = None
        self._aim: SiteSums | None = None  # the sites that follow from the best posterior
        self._length, self._steps = 1.0, 0

    @property
    def result(self) -> BoundedPosterior:
        if self._best is None:
            raise DivergedError("The latent function has no posterior that can be found; check the kernel's values.")
        return self._best

    def statistics(self, cells: Cells) -> SiteSums:
        return site_sums(self.projection, self._trial, cells)

    def update(self, sums: SiteSums) -> bool:
        """Take in the sums over all cells, and say whether the search is over."""
        if self.is_gaussian:
            posterior = SparsePosterior.of(self.projection, sums.precision, sums.shift)
            self._best = BoundedPosterior(posterior, float(posterior.collapsed_bound(sums)), float(sums.lost))
            return True
        if self._aim is None:
            self._aim = sums
        elif self._is_last(self._gain_of_trial(sums)):
            return True
        while not self._step_towards(self._aim):
            if self._is_last(-math.inf):
                return True
        return False

    def _gain_of_trial(self, sums: SiteSums) -> float:
        assert self._trial is not None
        if not math.isfinite(bound := float(sums.expected - self._trial.divergence())):
            return -math.inf
        gain = math.inf if self._best is None else bound - self._best.bound
        if gain > 0:
            self._best, self._aim = BoundedPosterior(self._trial, bound, float(sums.lost)), sums
        return gain

    def _is_last(self, gain: float) -> bool:
        """Judge a step, and set the length of the next."""
        self._steps += 1
        is_last = abs(gain) < self.tol * self._length or self._length < 1e-3 or self._steps >= _MOST_STEPS
        self._length = min(1.0, 1.3 * self._length) if gain > 0 else self._length / 2
        return is_last

    def _step_towards(self, aim: SiteSums) -> bool:
        """Choose the next trial. That fails where an outlier's site has a negative precision."""
        precision, shift = torch.zeros_like(aim.precision), torch.zeros_like(aim.shift)
        if self._best is not None:
            precision, shift = self._best.posterior.precision, self._best.posterior.shift
        try:
            moved = precision.lerp(aim.precision, self._length), shift.lerp(aim.shift, self._length)
            self._trial = SparsePosterior.of(self.projection, *moved)
        except DivergedError:
            return False
        return True


def run_on(cells: Cells, search: Any) -> Any:
    """Carry a search out on cells that are in memory, and return its result."""
    while not search.update(search.statistics(cells)):
        pass
    return search.result


def choose_inducing(prior: KernelFunction, values: Tensor, x: Tensor, count: int) -> Tensor:
    """Return `count` of the rows x, by the randomly pivoted Cholesky factorization (Chen et al., 2025).

    Each is drawn in proportion to the share of its variance that those before it leave open. Taking the largest
    share instead would spend them on outliers.
    """
    if count >= len(x):
        return x
    generator, unit = torch.Generator().manual_seed(0), prior.diagonal(values, x).clamp(min=1e-200).rsqrt()
    factor, left, chosen = x.new_zeros(len(x), count), torch.ones_like(unit), torch.zeros(0, dtype=torch.int64)
    while (done := len(chosen)) < count:
        chances = (left.cpu().clamp(min=0) + 1e-10).index_fill(0, chosen, 0)
        new = torch.multinomial(chances, min(count - done, _PIVOTS_AT_ONCE, 1 + done // 8), generator=generator)
        columns = prior.between(values, x, x[new]) * unit[:, None] * unit[new] - factor[:, :done] @ factor[new, :done].T
        sizes, axes = torch.linalg.eigh(columns[new])
        factor[:, done : done + len(new)] = added = columns @ (axes * sizes.rsqrt().where(sizes > 1e-10, 0))
        left, chosen = left - added.square().sum(1), torch.cat([chosen, new])
    return x[chosen]
