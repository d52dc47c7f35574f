"""Several targets as mixtures of shared latent functions: Cov(f_s(x), f_t(x')) = B_st k(x, x')."""

import torch
from torch import Tensor

from lvm_lightning.gp.hyperparameters import Hyperparameters

_PRIOR_SD = 1.5  # without a prior, the correlation of a target that is all noise runs to 1 or -1


class Coregionalization:
    """B has full rank. It is a correlation matrix, times each target's variance relative to the first one's."""

    def __init__(self, vector: Hyperparameters, names: list[str], variances: list[float]) -> None:
        relative = [variance / variances[0] for variance in variances[1:]]
        self._variances = vector.add("targets", "relative_variance", None, relative, names[1:])
        self._below = torch.tril_indices(len(names), len(names), -1)
        zeros = vector.start.new_zeros(self._below.shape[1])
        self._weights = vector.add_weights(zeros, torch.ones_like(zeros, dtype=torch.bool))
        vector.prior_precision[-len(zeros) :] = _PRIOR_SD**-2

    def correlation(self, values: Tensor) -> Tensor:
        """Normalize the rows of a unit triangle. The sinh brings correlations near 1 within a few steps."""
        identity = torch.eye(len(values[self._variances.at]) + 1).to(values)
        rows = identity.index_put(tuple(self._below.to(values.device)), values[self._weights].sinh())
        rows = rows / rows.norm(dim=1, keepdim=True)
        return rows @ rows.T

    def matrix(self, values: Tensor) -> Tensor:
        scale = torch.cat([values.new_ones(1), values[self._variances.at].sqrt()])
        return scale[:, None] * self.correlation(values) * scale
