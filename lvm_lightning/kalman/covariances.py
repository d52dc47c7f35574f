"""A covariance is a matrix (..., d, d), or if it is diagonal may be the column (..., d, 1) of its variances.

The noise of thousands of columns is held so, which keeps a fit linear in their number.
"""

import torch
from torch import Tensor


def is_column(covariance: Tensor) -> bool:
    return covariance.shape[-1] == 1


def variances(covariance: Tensor) -> Tensor:
    return covariance[..., 0] if is_column(covariance) else covariance.diagonal(dim1=-2, dim2=-1)


def as_matrix(covariance: Tensor) -> Tensor:
    return covariance[..., 0].diag_embed() if is_column(covariance) else covariance


def diagonal_like(covariance: Tensor, entries: Tensor) -> Tensor:
    """Return the diagonal covariance with these entries, in the form of the one given."""
    return entries[..., None] if is_column(covariance) else entries.diag_embed()


def times(covariance: Tensor, matrix: Tensor) -> Tensor:
    return covariance * matrix if is_column(covariance) else covariance @ matrix


def is_singular(covariance: Tensor) -> Tensor:
    """Say whether it is not positive definite, for each of a batch."""
    if is_column(covariance):
        return ~(covariance > 0).all(-2)[..., 0]
    return torch.linalg.cholesky_ex(covariance).info > 0
