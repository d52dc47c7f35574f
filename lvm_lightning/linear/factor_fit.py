"""The chi-square test of a factor model against an unrestricted Gaussian, and the fit indices that follow."""

import math
from collections.abc import Iterator

import scipy.optimize
import scipy.stats
import torch
from torch import Tensor

from lvm_lightning.core.numerics.densities import LOG_2PI
from lvm_lightning.core.numerics.linalg import inverse_and_log_det

_SINGULAR = 1e-11  # an eigenvalue of a correlation matrix that is rounding error


def collinear_columns(covariance: Tensor) -> list[int]:
    """Return the columns that take part in an exact linear relation. Constant ones do not count."""
    scale = covariance.diagonal().sqrt()
    correlation = (covariance / torch.outer(scale, scale)).nan_to_num(0, 0, 0).fill_diagonal_(1)
    cholesky, failed = torch.linalg.cholesky_ex(correlation)
    if not failed and cholesky.diagonal().min() ** 2 > _SINGULAR:
        return []
    values, vectors = torch.linalg.eigh(correlation)
    return (vectors[:, values < _SINGULAR].norm(dim=1) > 1e-4).nonzero()[:, 0].tolist()


def saturated_fit(x: Tensor, mean: Tensor, covariance: Tensor) -> tuple[float, Tensor] | None:
    """Return the highest log-likelihood per row of any Gaussian on rows with gaps, and its covariance.

    Return None if EM does not converge.
    """
    last = -math.inf
    for value, _, found in saturated_steps(x, mean, covariance):
        if not value - last > 1e-9:
            return (value, found) if abs(value - last) < 1e-7 else None
        last = value
    return None


def saturated_steps(x: Tensor, mean: Tensor, covariance: Tensor) -> Iterator[tuple[float, Tensor, Tensor]]:
    """Yield an unrestricted Gaussian's log-likelihood per row, mean and covariance at each affordable EM step.

    The steps end early if the covariance becomes singular, as it does where some columns determine another.
    """
    (n, width), gaps = x.shape, x.isnan()
    is_gap, place = gaps.to(x.dtype).topk(int(gaps.sum(1).max()), dim=1)  # each row's gaps, padded with other cells
    pair, both = place[:, :, None] * width + place[:, None], is_gap[:, :, None] * is_gap[:, None]
    for _ in range(min(500, int(1e9 / (n * (place.shape[1] ** 3 / 10 + width**2 / 20 + 1))))):
        if collinear_columns(covariance):
            return
        inverse, log_det = inverse_and_log_det(covariance)
        gap_cov, gap_log_det = inverse_and_log_det(inverse.flatten()[pair] * both + torch.diag_embed(1 - is_gap))
        gap_cov, residual = gap_cov * both, (x - mean).nan_to_num()
        residual.scatter_add_(1, place, -(gap_cov @ (residual @ inverse).gather(1, place)[..., None])[..., 0])
        terms = ((residual @ inverse) * residual).sum() + n * log_det + gap_log_det.sum() + (~gaps).sum() * LOG_2PI
        if not terms.isfinite():
            return
        yield -0.5 * float(terms) / n, mean, covariance
        spread = x.new_zeros(width**2).index_add_(0, pair.flatten(), gap_cov.flatten()).view(width, width)
        mean, covariance = mean + residual.mean(0), residual.T.cov(correction=0) + spread / n


def degrees_of_freedom(width: int, factors: int, unseen_pairs: int = 0) -> int:
    """A pair of columns that are never observed together has no covariance to be fitted."""
    return ((width - factors) ** 2 - width - factors) // 2 - unseen_pairs


def fit_indices(statistic: float, dof: int, baseline: float, baseline_dof: int, size: int) -> dict[str, float]:
    """Return the test and indices, from the chi-squares of the model and of independent columns.

    `size` is the number of rows by which the RMSEA divides. Its interval is the 90% one.
    """

    def rmsea(noncentrality: float) -> float:
        return math.sqrt(max(0.0, noncentrality) / (dof * size))

    def noncentrality_at(below: float) -> float:
        """Return the one under which the statistic has that probability below it."""
        if scipy.stats.chi2.cdf(statistic, dof) <= below:
            return 0.0
        highest = statistic + 10 * math.sqrt(statistic) + 20
        return scipy.optimize.brentq(lambda value: scipy.stats.ncx2.cdf(statistic, dof, value) - below, 0, highest)

    misfit = max(0.0, statistic - dof)
    return {
        "chi_square": statistic,
        "p_value": float(scipy.stats.chi2.sf(statistic, dof)),
        "rmsea": rmsea(misfit),
        "rmsea_lower": rmsea(noncentrality_at(0.95)),
        "rmsea_upper": rmsea(noncentrality_at(0.05)),
        "tli": (baseline / baseline_dof - statistic / dof) / (baseline / baseline_dof - 1),
        "cfi": 1 - misfit / (max(misfit, baseline - baseline_dof) or 1),
    }


def srmr(covariance: Tensor, implied: Tensor) -> float:
    """Return the root mean square of the residual covariances in units of correlations, the diagonal included."""
    scale = covariance.diagonal().sqrt()
    residuals = ((covariance - implied) / torch.outer(scale, scale)).tril()
    return math.sqrt(float(residuals.square().sum()) / (len(scale) * (len(scale) + 1) / 2))


def kmo(covariance: Tensor) -> float:
    """Return Kaiser, Meyer and Olkin's share of the squared correlations among those and the squared partial ones."""
    both = covariance, inverse_and_log_det(covariance)[0]
    plain, partial = (float((m.square() / torch.outer(m.diagonal(), m.diagonal())).tril(-1).sum()) for m in both)
    return plain / (plain + partial or 1)


def alpha(signs: Tensor, covariance: Tensor) -> float:
    """Return Cronbach's alpha of a sum of items, each with its sign or 0."""
    items = float(signs.abs().sum())
    return items / (items - 1) * float(1 - signs.abs() @ covariance.diagonal() / (signs @ covariance @ signs))


def omega(signs: Tensor, weight: Tensor, noise: Tensor, factor: int | slice = slice(None)) -> float:
    """Return McDonald's omega: the share of that sum's implied variance that comes from the factors, or from one."""
    common = (signs @ weight).square()
    return float(common[factor].sum() / (common.sum() + signs.abs() @ noise))
