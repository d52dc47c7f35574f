"""Fixed features phi(x) of standardized inputs."""

import math
from itertools import combinations_with_replacement, groupby
from typing import Literal

import torch
from sklearn.cluster import kmeans_plusplus
from torch import Tensor, nn

from lvm_lightning.core.numerics.linalg import squared_distances
from lvm_lightning.data.schema import Schema
from lvm_lightning.errors import InputError
from lvm_lightning.parts.inputs import Inputs

FeatureKind = Literal["linear", "polynomial", "radial"]

MOST_FEATURES = 5000


class Features(nn.Module):
    """Every product of up to `degree` inputs, or Gaussian bumps on rows that lie far apart."""

    centers: Tensor
    width: Tensor

    def __init__(self, schema: Schema, kind: FeatureKind, degree: int) -> None:
        super().__init__()
        self.inputs, self.kind, self.degree = Inputs(schema), kind, degree if kind == "polynomial" else 1
        size = len(self.inputs.owner)
        if kind != "radial" and (count := math.comb(size + self.degree, size) - 1) > MOST_FEATURES:
            remedy = "lower degree" if self.degree > 1 else "use gp with kernel=linear"
            raise InputError(f"There would be {count:,} features, and the limit is {MOST_FEATURES:,}; {remedy}.")
        self._products = [list(combinations_with_replacement(range(size), d + 1)) for d in range(self.degree)]
        self.register_buffer("centers", torch.zeros(0, dtype=torch.float64))
        self.register_buffer("width", torch.ones((), dtype=torch.float64))

    def place(self, standardized: Tensor, count: int, width: float | None) -> None:
        """Without a `width`, a bump reaches twice the usual distance to the next one."""
        points = standardized.unique(dim=0)
        self.centers = torch.from_numpy(kmeans_plusplus(points.numpy(), min(count, len(points)), random_state=0)[0])
        gaps = torch.cdist(self.centers, self.centers).fill_diagonal_(math.inf).amin(1)
        self.width.fill_(width or (2 * gaps.mean().item() if len(gaps) > 1 else 1.0))

    def forward(self, x: Tensor, is_checked: bool = True) -> Tensor:
        x = self.inputs.standardized(x, is_checked)
        if self.kind == "radial":
            return squared_distances(x, self.centers).div_(-2 * self.width**2).clamp_(-230, 0).exp_()
        return torch.cat([x, *(x[:, torch.tensor(factors)].prod(2) for factors in self._products[1:])], 1)

    def names(self) -> list[str]:
        if self.kind == "radial":
            return [f"bump {j + 1}" for j in range(len(self.centers))]
        names = self.inputs.names()
        powers = ([(j, len(list(run))) for j, run in groupby(term)] for terms in self._products for term in terms)
        return [" * ".join(names[j] + (f"^{power}" if power > 1 else "") for j, power in term) for term in powers]
