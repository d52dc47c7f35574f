"""The posterior predictive of each cluster: a Student-t for each block."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lvm_lightning.mixture.components import Components
from lvm_lightning.mixture.gaps import conditioned


class Predicted(NamedTuple):
    """The predictive of K clusters at n rows."""

    rows: Tensor
    log_density: Tensor  # (K, n), of the observed cells
    mean: Tensor  # (K, n, d) given them; it means something in the gaps alone
    variance: Tensor


class ClusterPredictive(Protocol):
    """The distribution of a new row's standardized real columns, under each cluster."""

    def predicted(self, x: Tensor, /) -> Iterator[Predicted]: ...

    def sample(self, clusters: Tensor, /) -> Tensor: ...

    def sample_given(self, x: Tensor, clusters: Tensor, /) -> Tensor: ...


def student(components: Components) -> tuple[Tensor, Tensor]:
    """Return the degrees of freedom, and the factor from the scatter to the t's scale matrix."""
    dof = components.nu - components.size + 1
    return dof, (components.kappa + 1) / (components.kappa * dof)


def log_t(distance: Tensor, log_det: Tensor, dof: Tensor, size: int | Tensor) -> Tensor:
    """Return a Student-t's log density, from the squared Mahalanobis distance and the log determinant of its scale."""
    constant = ((dof + size) / 2).lgamma() - (dof / 2).lgamma() - size / 2 * (math.pi * dof).log()
    return constant - 0.5 * (log_det + (dof + size) * torch.log1p(distance / dof))


@dataclass
class StudentPredictive:
    components: Components

    def predicted(self, x: Tensor) -> Iterator[Predicted]:
        (dof, factor), mean = student(self.components), self.components.mean
        if self.components.size == 1:
            scale, mean, dof = (factor * self.components.scatter[..., 0, 0])[:, None], mean.mT, dof[:, None]
            for rows in torch.arange(len(x), device=x.device).split(max(16, 2**19 // max(mean.numel(), 64))):
                cells = log_t((x[rows] - mean).square() / scale, scale.log(), dof, 1)
                variance = scale * dof / (dof - 2)
                yield Predicted(rows, cells.nansum(2), mean.expand_as(cells), variance.expand_as(cells))
            return
        inverse, log_det = self.components.inverse_scatter()
        log_det = log_det + self.components.size * factor.log()
        for part in conditioned(x, mean[:, 0], inverse[:, 0] / factor[..., None]):
            seen = self.components.size - part.lacking
            widening = (dof + part.distance) / (dof + seen - 2)
            spreads = widening[..., None] * part.covariance.diagonal(dim1=-2, dim2=-1)
            variance = torch.zeros_like(part.deviation).scatter(2, part.missing.expand_as(spreads), spreads)
            log_density = log_t(part.distance, log_det - part.log_det, dof, seen)
            yield Predicted(part.rows, log_density, part.deviation + mean, variance)

    def sample_given(self, x: Tensor, clusters: Tensor) -> Tensor:
        """Draw each row's gaps from its cluster's Student-t, given its observed cells."""
        if self.components.size == 1:  # a diagonal covariance's columns are independent
            return self.sample(clusters)
        (dof, factor), drawn = student(self.components), x.clone()
        for part in conditioned(
            x, self.components.mean[:, 0], self.components.inverse_scatter()[0][:, 0] / factor[..., None]
        ):
            own = clusters[part.rows], torch.arange(len(part.rows), device=x.device)
            left = dof[own[0], 0] + self.components.size - part.missing.shape[1]
            stretch = ((dof[own[0], 0] + part.distance[own]) / torch.distributions.Chi2(left).sample()).sqrt()
            noise = torch.linalg.cholesky_ex(part.covariance[own]).L @ x.new_empty(*part.missing.shape, 1).normal_()
            center = part.deviation[own] + self.components.mean[own[0], 0]
            drawn[part.rows] = center.scatter_add(1, part.missing, stretch[:, None] * noise[..., 0])
        return drawn

    def sample(self, clusters: Tensor) -> Tensor:
        """Draw a row from each of `clusters`."""
        dof, factor = student(self.components)
        cholesky = torch.linalg.cholesky(factor[..., None, None] * self.components.scatter)
        rows = self.components.mean[clusters]
        stretch = (dof[clusters] / torch.distributions.Chi2(dof[clusters]).sample()).sqrt()
        noise = torch.randn_like(rows) * stretch[..., None]
        for k in clusters.unique().tolist():
            rows[clusters == k] += torch.einsum("bij,nbj->nbi", cholesky[k], noise[clusters == k])
        return rows.flatten(1)
