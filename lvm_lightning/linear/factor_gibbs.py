"""The posterior of a linear model's parameters, by a parameter-expanded Gibbs sampler (Ghosh and Dunson, 2009).

    x_j | f ~ N(mu_j + w_j' f, D_j)    w_j ~ N(0, D_j I)    p(mu_j, D_j) = 1 / D_j
    f ~ N(0, Phi)    Phi ~ inverse Wishart(k + 1, psi I)    psi ~ Exponential(1)

No prior has a unit. At psi = 1 a column's standardized loadings are uniform over the unit ball, and the factors'
correlations over (-1, 1). So a uniqueness of 0 gets no special weight, and the columns learn from each other how strong
a factor is. An ordinal column is a Gaussian one that is seen only through its ranks (Murray et al., 2013).

A sweep is many small operations, so it is written in NumPy. The first axis of each array runs over the chains.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr, ndtri, ndtri_exp

from lvm_lightning.parts.graded import FAR, PROBIT_VARIANCE

MOST_ROWS = 1000  # with more, a first-order term takes the draws' place
_BURN_IN, _SWEEPS = 50, 80
_FEWEST_CHAINS, _MOST_CHAINS = 2, 16
_FEWEST_DRAWS, _MOST_DRAWS = 32, 128
_WORK = 2**22  # multiplications in a sweep of all chains
_STORED = 2**20  # numbers in all draws
_LEAST_NOISE = 1e-10  # a smaller one would leave the precisions too few digits
_FEWEST_DOF = 3  # with fewer, a variance has no mean


def is_small(rows: int, width: int) -> bool:
    """Say whether a table might be sampled. `Problem.is_affordable` decides."""
    return rows <= MOST_ROWS and _FEWEST_CHAINS * rows * width <= _WORK


@dataclass
class Problem:
    """Standardized rows with NaN for missing, and a fit of them to start from."""

    rows: np.ndarray  # (n, d); an ordinal cell is its level's position
    weight: np.ndarray  # (d, k)
    noise: np.ndarray  # (d,)
    levels: np.ndarray  # (d,), 0 for a real column
    mask: np.ndarray | None  # 1 where a loading is free
    isotropic: bool
    floor: float

    @property
    def chains(self) -> int:
        (n, d), k, gappy = self.rows.shape, self.weight.shape[1], int(np.isnan(self.rows).any(1).sum())
        own_systems = (gappy + d) * k**3 + 2 * n * d * k**2 if gappy or self.mask is not None else k**3
        return min(_MOST_CHAINS, _WORK // ((n + k) * d * k + own_systems), 4 * MOST_ROWS // n)

    @property
    def draws(self) -> int:
        """Each draw of an ordinal model takes a quadrature to answer with, so it has the fewest."""
        width, factors = self.weight.shape
        return min(_FEWEST_DRAWS if self.levels.any() else _MOST_DRAWS, _STORED // (width * (factors + 2)))

    @property
    def is_affordable(self) -> bool:
        return self.chains >= _FEWEST_CHAINS and self.draws >= _FEWEST_DRAWS


class Sample(NamedTuple):
    """Draws along the first axis, for factors f = z @ axes of variance 1 and z ~ N(0, I)."""

    mean: np.ndarray  # (draws, d)
    weight: np.ndarray  # (draws, d, k), of z
    noise: np.ndarray  # (draws, d)
    axes: np.ndarray  # (draws, k, k); they mean something only under a mask
    intercepts: np.ndarray  # (draws, ordinal columns, most levels - 1), as in graded.py


def sample(problem: Problem) -> Sample:
    """Return draws from the posterior. They depend on nothing but the problem."""
    chains, kept = _Chains(problem), []
    each = math.ceil(problem.draws / problem.chains)
    for sweeps in (_BURN_IN + _SWEEPS // each, *[_SWEEPS // each] * (each - 1)):
        for _ in range(sweeps):
            chains.sweep()
        kept.append(chains.current())
    return Sample(*(np.concatenate(parts)[-problem.draws :] for parts in zip(*kept, strict=True)))


class _Chains:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.random, count = problem, np.random.default_rng(0), problem.chains
        (n, _), k = problem.rows.shape, problem.weight.shape[1]
        self.seen = (~np.isnan(problem.rows)).astype(float)
        self.gappy, self.counts = np.flatnonzero(self.seen.min(1) == 0), self.seen.sum(0).clip(min=1)
        variance, noise = np.square(problem.weight).sum(1) + problem.noise, problem.noise
        if not problem.isotropic or k >= n - 2:  # a chain would take long to leave a noise of 0
            noise = np.maximum(noise, (variance.mean() if problem.isotropic else variance) / math.sqrt(n))
        self.x = np.nan_to_num(problem.rows)[None]
        self.ranks = _Ranks(problem, np.sqrt(variance), count) if problem.levels.any() else None
        if self.ranks is not None:
            self.x = self.x.repeat(count, 0)
            self.x[..., self.ranks.columns] = self.ranks.responses
        self.mean = (self.x.sum(1) / self.counts)[:1].repeat(count, 0)
        self.weight = problem.weight[None].repeat(count, 0)
        self.noise = noise.clip(min=_LEAST_NOISE)[None].repeat(count, 0)
        self.precision, self.psi = np.eye(k)[None].repeat(count, 0), np.ones((count, 1, 1))  # the first is Phi^-1
        self.dof = k + 1

    def sweep(self) -> None:
        self._rescale()
        factors = self._factors()
        self._prior(factors)
        self._regressions(factors)
        if self.ranks is not None:
            own = self.ranks.columns
            expected = self.mean[:, None, own] + factors @ _t(self.weight[:, own])
            self.ranks.update(expected, np.sqrt(self.noise[:, None, own]), self.random)
            self.x[..., own] = self.ranks.responses

    def _rescale(self) -> None:
        """Draw the A of W A and A^-1 Phi A^-T. The likelihood does not see it, and the other steps hardly move it."""
        scatter = _t(self.weight) @ (self.weight / self.noise[..., None]) + self.psi * self.precision
        if (mask := self.problem.mask) is None:
            root = self._wishart_root(scatter, self.weight.shape[1] + self.dof)
        else:
            squares = self.random.chisquare(mask.sum(0) + self.dof, scatter.shape[:2]) / scatter.diagonal(0, 1, 2)
            root = np.sqrt(squares)[..., None] * np.eye(mask.shape[1])
        self.weight, self.precision = self.weight @ root, _t(root) @ self.precision @ root

    def _factors(self) -> np.ndarray:
        scaled = self.weight / self.noise[..., None]
        projected = ((self.x - self.mean[:, None]) * self.seen) @ scaled
        normal = self.random.standard_normal(projected.shape)
        root = _inverse_root(self.precision + _t(scaled) @ self.weight)
        factors = (projected @ _t(root) + normal) @ root
        if len(rows := self.gappy):
            root = _inverse_root(self.precision[:, None] + _sums_of_products(self.seen[rows], scaled, self.weight))
            factors[:, rows] = _times(_t(root), _times(root, projected[:, rows]) + normal[:, rows])
        return factors

    def _prior(self, factors: np.ndarray) -> None:
        """Draw Phi and psi. The factors get a mean too, which mu takes up, and are centred on it in place."""
        count, n, k = factors.shape
        factors -= factors.mean(1, keepdims=True)
        root = self._wishart_root(_t(factors) @ factors + self.psi * np.eye(k), n - 1 + self.dof)
        self.precision = root @ _t(root)
        factors += self.random.standard_normal((count, 1, k)) @ _inverse_root(self.precision) / math.sqrt(n)
        rate = 1 + self.precision.trace(0, 1, 2) / 2
        self.psi = (self.random.standard_gamma(1 + self.dof * k / 2, count) / rate)[:, None, None]

    def _regressions(self, factors: np.ndarray) -> None:
        """Draw D_j, w_j and mu_j together, from each column's regression on the factors where it is observed."""
        seen, counts = (self.seen.T, self.counts) if len(self.gappy) else (self.seen.T[:1], self.counts[:1])
        x_mean, f_mean = self.x.sum(1) / self.counts, seen @ factors / counts[:, None]
        centred = (self.x - x_mean[:, None]) * self.seen
        cross = _t(centred) @ factors
        scatter = _sums_of_products(seen, factors, factors) - counts[:, None, None] * _outer(f_mean, f_mean)
        if (mask := self.problem.mask) is not None:
            cross, scatter = cross * mask, scatter * _outer(mask, mask)
        root = _inverse_root(scatter + np.eye(factors.shape[2]))
        explained = _times(root, cross)
        squares, dof = np.square(centred).sum(1) - np.square(explained).sum(2), self.counts - 1
        if self.problem.isotropic:
            squares, dof = squares.sum(1, keepdims=True), dof.sum(keepdims=True)
        noise = squares / self.random.chisquare(dof.clip(min=_FEWEST_DOF), squares.shape)
        self.noise = np.broadcast_to(noise.clip(min=max(self.problem.floor, _LEAST_NOISE)), self.noise.shape)
        std = np.sqrt(self.noise)
        weight = _times(_t(root), explained + std[..., None] * self.random.standard_normal(cross.shape))
        self.weight = weight if mask is None else weight * mask
        error = std / np.sqrt(self.counts) * self.random.standard_normal(std.shape)
        self.mean = x_mean - (self.weight * f_mean).sum(2) + error

    def _wishart_root(self, scatter: np.ndarray, dof: int) -> np.ndarray:
        """Return an A for which A A' ~ Wishart(dof, scatter^-1), by Bartlett's decomposition."""
        k = scatter.shape[1]
        diagonal = np.sqrt(self.random.chisquare(dof - np.arange(k), scatter.shape[:2]))
        lower = np.tril(self.random.standard_normal(scatter.shape), -1) + diagonal[..., None] * np.eye(k)
        return _t(_inverse_root(scatter)) @ lower

    def current(self) -> Sample:
        root = _inverse_root(self.precision)  # Phi = root' root
        mean, weight, noise = self.mean.copy(), self.weight @ _t(root), self.noise.copy()
        intercepts = np.zeros((len(mean), 0, 0))
        if self.ranks is not None:
            own = self.ranks.columns
            logit = np.sqrt(PROBIT_VARIANCE / noise[:, own, None])
            intercepts = (logit * (mean[:, own, None] - self.ranks.thresholds)).clip(-FAR, FAR)
            mean[:, own], weight[:, own], noise[:, own] = 0, logit * weight[:, own], PROBIT_VARIANCE
        return Sample(mean, weight, noise, root / np.linalg.norm(root, axis=1, keepdims=True), intercepts)


class _Ranks:
    """The latent responses of the ordinal columns, 0 in their gaps, and the thresholds between their levels."""

    def __init__(self, problem: Problem, std: np.ndarray, chains: int) -> None:
        self.columns = np.flatnonzero(problem.levels)
        answers, std = problem.rows[:, self.columns], std[self.columns, None]
        self.seen, self.answers = ~np.isnan(answers), np.nan_to_num(answers).astype(int)
        at_level = answers[..., None] == np.arange(problem.levels.max())
        counts = at_level.sum(0)
        below = counts.cumsum(1) / counts.sum(1, keepdims=True).clip(min=1)
        self.thresholds = (std * ndtri(below[:, :-1]))[None].repeat(chains, 0)
        middles = std * ndtri(below - np.diff(below, prepend=0) / 2)
        self.responses = self._of_answers(middles[None].repeat(chains, 0), 0)
        self.responses[:, ~self.seen] = 0
        # In the order of its answers, a column's responses below a threshold come first, and its gaps last.
        self.order, self.below = answers.argsort(0, kind="stable")[None], counts.cumsum(1)[:, :-1].T[None]

    def _of_answers(self, table: np.ndarray, shift: int) -> np.ndarray:
        return table[:, np.arange(len(self.columns)), self.answers + shift]

    def update(self, expected: np.ndarray, std: np.ndarray, random: np.random.Generator) -> None:
        """Draw each response between its thresholds, and each threshold between the responses beside it."""
        edges = np.pad(self.thresholds, [(0, 0), (0, 0), (1, 1)], constant_values=(-np.inf, np.inf))
        low = np.where(self.seen, self._of_answers(edges, 0), -np.inf)
        high = np.where(self.seen, self._of_answers(edges, 1), np.inf)
        drawn = expected + std * _truncated_normal((low - expected) / std, (high - expected) / std, random)
        self.responses = np.where(self.seen, drawn, 0)
        ordered = np.take_along_axis(np.where(self.seen, drawn, np.inf), self.order, 1)
        ordered = np.pad(ordered, [(0, 0), (1, 1), (0, 0)], constant_values=(-np.inf, np.inf))
        low = np.take_along_axis(np.maximum.accumulate(ordered, 1), self.below, 1)
        high = np.take_along_axis(np.minimum.accumulate(ordered[:, ::-1], 1)[:, ::-1], self.below + 1, 1)
        share = random.uniform(1e-9, 1, (len(low), 1, low.shape[2]))  # so a level that nobody chose stays empty
        with np.errstate(invalid="ignore"):  # a column without answers
            self.thresholds = _t(np.nan_to_num(share * low + (1 - share) * high, posinf=np.inf, neginf=-np.inf))


def _truncated_normal(low: np.ndarray, high: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Invert the distribution function in its lower tail, where it keeps its digits."""
    sign = np.where(low > 0, -1, 1)
    low, high = log_ndtr(np.minimum(sign * low, sign * high)), log_ndtr(np.maximum(sign * low, sign * high))
    share = random.uniform(1e-12, 1, low.shape)
    return sign * ndtri_exp(high + np.log(share + (1 - share) * np.exp(low - high)))


def _inverse_root(matrices: np.ndarray) -> np.ndarray:
    """Return the inverse R of each Cholesky factor, so R' R is the inverse. LAPACK is slow on many small matrices."""
    root = np.zeros_like(matrices)
    for i in range(matrices.shape[-1]):
        pivot = matrices[..., i, i]
        root[..., i, i] = 1
        if i:
            row = _times(root[..., :i, :i], matrices[..., :i, i])
            root[..., i, :i] = -_times(_t(root[..., :i, :i]), row)
            pivot = np.maximum(pivot - np.square(row).sum(-1), 1e-15 * pivot)
        root[..., i, : i + 1] /= np.sqrt(pivot)[..., None]
    return root


def _sums_of_products(shares: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return sum_j shares_ij left_j right_j' as (chains, i, k, k), for vectors (chains, j, k)."""
    count, _, k = left.shape
    if len(shares) < k:  # the smaller intermediate
        return (_t(left)[:, None] * shares[:, None]) @ right[:, None]
    return (shares @ _outer(left, right).reshape(count, -1, k * k)).reshape(count, -1, k, k)


def _times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    if matrices.ndim == 4 and matrices.shape[1] == 1:  # a chain's one matrix for all its vectors
        return vectors @ _t(matrices[:, 0])
    return np.einsum("...ij,...j->...i", matrices, vectors)


def _outer(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return left[..., None] * right[..., None, :]


def _t(matrices: np.ndarray) -> np.ndarray:
    return matrices.swapaxes(-1, -2)
