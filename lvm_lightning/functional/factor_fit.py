"""The chi-square test of a factor model against an unrestricted Gaussian, and the fit indices that follow."""

import math
from collections.abc import Iterator

import scipy.stats
import torch
from torch import Tensor

from lvm_lightning.functional.densities import LOG_2PI
from lvm_lightning.functional.linalg import inverse_and_log_det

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


def saturated_log_likelihood(x: Tensor, mean: Tensor, covariance: Tensor) -> float | None:
    """Return the highest log-likelihood per row of any Gaussian on rows with gaps, or None if EM does not converge."""
    last = -math.inf
    for value, _, _ in saturated_steps(x, mean, covariance):
        if not value - last > 1e-9:
            return value if abs(value - last) < 1e-7 else None
        last = value
    return None


def saturated_steps(x: Tensor, mean: Tensor, covariance: Tensor) -> Iterator[tuple[float, Tensor, Tensor]]:
    """Yield an unrestricted Gaussian's log-likelihood per row, mean and covariance at each affordable EM step."""
    (n, width), gaps = x.shape, x.isnan()
    is_gap, place = gaps.to(x.dtype).topk(int(gaps.sum(1).max()), dim=1)  # each row's gaps, padded with other cells
    pair, both = place[:, :, None] * width + place[:, None], is_gap[:, :, None] * is_gap[:, None]
    for _ in range(min(500, int(1e9 / (n * (place.shape[1] ** 3 / 10 + width**2 / 20 + 1))))):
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


def fit_indices(
    n: int, width: int, factors: int, unseen_pairs: int, fitted: float, saturated: float, unrelated: float
) -> dict[str, float]:
    """Return the test and indices from log-likelihoods per row: the model's, any Gaussian's, independent columns'."""

    def chi_square(log_likelihood: float, k: int) -> float:  # with Bartlett's correction
        return max(0.0, 2 * (saturated - log_likelihood)) * (n - 1 - (2 * width + 5) / 6 - 2 * k / 3)

    dof, statistic = degrees_of_freedom(width, factors, unseen_pairs), chi_square(fitted, factors)
    baseline = chi_square(unrelated, 0) / degrees_of_freedom(width, 0, unseen_pairs)
    return {
        "chi_square": statistic,
        "p_value": float(scipy.stats.chi2.sf(statistic, dof)),
        "rmsea": math.sqrt(max(0.0, statistic / dof - 1) / (n - 1)),
        "tli": (baseline - statistic / dof) / (baseline - 1),
    }
