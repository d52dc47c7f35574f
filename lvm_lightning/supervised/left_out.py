"""Cross-validation of a linear smoother in closed form, where the rows of a unit are left out together."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

_SINGULAR = 1e-9


def members(units: np.ndarray, device: torch.device) -> Iterator[Tensor]:
    """Yield the rows of all units of one size at a time, as (units, size)."""
    order = np.argsort(units, kind="stable")
    sizes = np.bincount(units)[units[order]]
    for size in np.unique(sizes):
        yield torch.from_numpy(order[sizes == size].reshape(-1, size)).to(device)


def given_precision(precision: Tensor, alpha: Tensor, units: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return each row's residual and variance given the other units, from a Gaussian's precision P and P (y - mean).

    A unit B has the covariance P_BB^-1 and the residual P_BB^-1 alpha_B. The variance is NaN where P_BB is singular.
    """
    residual, variance = torch.empty_like(alpha), torch.empty_like(alpha)
    for rows in members(units, alpha.device):
        values, vectors = torch.linalg.eigh(precision[rows[:, :, None], rows[:, None]])
        scaled = vectors / values.where(values > _SINGULAR * precision.diagonal().max(), torch.nan)[:, None]
        residual[rows] = (scaled @ (vectors.mT @ alpha[rows][..., None]))[..., 0]
        variance[rows] = (scaled * vectors).sum(2)
    return residual, variance


def given_leverage(root: Tensor, residuals: Tensor, units: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return the same for rows with noise of variance 1 and the hat matrix H = root root', which is not formed.

    There P = I - H, so a unit whose rows of `root` are U S V' has the covariance I + U S^2 / (1 - S^2) U'.
    """
    residual, variance = torch.empty_like(residuals), torch.empty_like(residuals)
    for rows in members(units, root.device):
        vectors, lengths, _ = torch.linalg.svd(root[rows], full_matrices=False)
        scaled = vectors * (lengths.square() / (1 - lengths.square()).clamp(min=1e-15))[:, None]
        residual[rows] = residuals[rows] + (scaled @ (vectors.mT @ residuals[rows][..., None]))[..., 0]
        variance[rows] = 1 + (scaled * vectors).sum(2)
    return residual, variance
