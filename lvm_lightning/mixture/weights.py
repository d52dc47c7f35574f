"""Priors on a mixture's weights. They need only the clusters' expected sizes N_k, which are a short NumPy array."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import betaln, digamma, gammaln
from torch import Tensor


class Weights(NamedTuple):
    elbo_term: float  # the weights' part of the ELBO
    expected_log: np.ndarray
    expected: np.ndarray  # what they lack of 1 belongs to clusters without rows
    alpha: float


@dataclass(frozen=True)
class Sticks:
    """Stick-breaking: pi_k = V_k prod_{j<k} (1 - V_j), with V_k ~ Beta(1, alpha).

    Where `alpha` is None it is learned under alpha ~ Gamma(shape, rate). Sticks beyond the clusters keep their prior.
    """

    alpha: float | None
    shape: float = 1.0
    rate: float = 1.0

    def update(self, counts: np.ndarray) -> Weights:
        """Update the sticks: q(V_k) = Beta(a_k, b_k), with a_k = 1 + N_k and b_k = alpha + sum_{j>k} N_j.

            E log pi_k = E log V_k + sum_{j<k} E log(1 - V_j), where E log V = digamma(a) - digamma(a + b)

        Their part of the ELBO is then sum_k (log B(a_k, b_k) + E log alpha) - KL(q(alpha) || p(alpha)), as the prior's
        normalizer is 1 / B(1, alpha) = alpha (Blei and Jordan, 2006).
        """
        later = np.append(np.cumsum(counts[:0:-1])[::-1], 0)
        alpha, log_alpha, divergence = self._concentration(counts, later)
        a, b = 1 + counts, alpha + later
        log_remaining = np.append(0, np.cumsum(digamma(b) - digamma(a + b))[:-1])
        remaining = np.append(1, np.cumprod(b / (a + b))[:-1])
        elbo_term = float((betaln(a, b) + log_alpha).sum()) - divergence
        return Weights(elbo_term, digamma(a) - digamma(a + b) + log_remaining, a / (a + b) * remaining, alpha)

    def expected_log(self, counts: Tensor, alpha: float) -> Tensor:
        """Return `update`'s E log pi at a given concentration, on the counts' device."""
        a, b = 1 + counts, alpha + counts.flip(0).cumsum(0).flip(0) - counts
        log_rest = b.digamma() - (a + b).digamma()
        return a.digamma() - (a + b).digamma() + log_rest.cumsum(0) - log_rest

    def _concentration(self, counts: np.ndarray, later: np.ndarray) -> tuple[float, float, float]:
        """Update q(alpha) = Gamma(shape + K, rate - sum E log(1 - V_k)). Return E alpha, E log alpha and its KL."""
        if self.alpha is not None:
            return self.alpha, math.log(self.alpha), 0.0
        shape, log_alpha, step, miss, slope = self.shape + len(counts), 0.0, 0.0, 0.0, 1.0
        for _ in range(200):  # the sticks depend on E alpha too, so secant steps solve alpha rate(alpha) = shape
            alpha = math.exp(log_alpha := log_alpha + step)
            rate = self.rate + float((digamma(1 + counts + alpha + later) - digamma(alpha + later)).sum())
            miss, before = math.log(alpha * rate / shape), miss
            if not abs(miss) > 1e-12:
                break
            slope = min(1.0, max(1e-3, (miss - before) / step)) if step else slope
            step = min(2.0, max(-2.0, -miss / slope))
        divergence = (shape - self.shape) * digamma(shape) - gammaln(shape) + gammaln(self.shape)
        divergence += self.shape * math.log(rate / self.rate) + shape * (self.rate - rate) / rate
        return alpha, digamma(shape) - math.log(rate), float(divergence)


@dataclass(frozen=True)
class Dirichlet:
    """pi ~ Dirichlet(alpha, ..., alpha) over `size` clusters, of which some may have no rows."""

    alpha: float
    size: int

    def update(self, counts: np.ndarray) -> Weights:
        """Update the weights: q(pi) = Dirichlet(alpha + N_k)."""
        own, whole = self.alpha + counts, self.size * self.alpha + counts.sum()
        elbo_term = (gammaln(own) - gammaln(self.alpha)).sum() + gammaln(self.size * self.alpha) - gammaln(whole)
        return Weights(float(elbo_term), digamma(own) - digamma(whole), own / whole, self.alpha)

    def expected_log(self, counts: Tensor, alpha: float) -> Tensor:
        """Return `update`'s E log pi on the counts' device."""
        return (alpha + counts).digamma() - (self.size * alpha + counts.sum()).digamma()
