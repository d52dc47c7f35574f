"""The parameters of `ItemFactors` as one vector without constraints."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lvm_lightning.linear.item_factors import ItemFactors
from lvm_lightning.linear.items import Items
from lvm_lightning.linear.pattern import Pattern
from lvm_lightning.parts.likelihoods import NegativeBinomial, free_starts, of_free

_LEAST_NOISE = 0.01  # of a standardized column; a narrower one would slip through the grid
_MOST_LOG_SHAPE = 9.0  # by then a negative binomial is a Poisson


@dataclass
class Coordinates:
    """A point has the weights, the raw intercepts, the means, the log noise scales, and any further parameters.

    Under a pattern, its free loadings and the entries of a triangular root of the correlations stand for the weights.
    """

    part: ItemFactors
    pattern: Pattern | None

    def start(self, sample: Tensor, factors: int) -> Tensor:
        part, pattern = self.part, self.pattern
        weight, raw, mean, noise = part.start(sample, factors, None if pattern is None else pattern.mask)
        if pattern is not None:
            weight = torch.cat([weight[pattern.free.at], weight.new_zeros(pattern.free.sizes[1])])
        further = [mean.new_full(part.real.shape, start) for start in free_starts(part.kind).values()]
        shapes = mean.new_full((part.counted_count,), math.log(NegativeBinomial.starts["shape"]))
        scores = part.as_numbers(sample)[1].flatten()
        return torch.cat([weight.flatten(), raw.flatten(), mean, noise.log() / 2, *further, shapes, scores])

    def structure(self, point: Tensor) -> tuple[Tensor, Tensor]:
        """Return a pattern's loadings, and the Cholesky factor of its factors' correlations."""
        assert self.pattern is not None
        free, identity = self.pattern.free, torch.eye(self.pattern.mask.shape[1]).to(point)
        loadings, below = point[: sum(free.sizes[:2])].split(free.sizes[:2])
        at, pairs = (tuple(index.to(point.device) for index in own) for own in (free.at, free.below))
        root = identity.index_put(pairs, below)
        return point.new_zeros(free.mask.shape).index_put(at, loadings), root / root.norm(dim=1, keepdim=True)

    def items(self, point: Tensor) -> Items:
        part, names, width = self.part, [*free_starts(self.part.kind)], self.part.schema.width
        levels = max(2, *(len(column.categories) for column in part.schema.columns), 2)
        sizes = [len(part.ordinal) * (levels - 1), width, width, *[len(part.real)] * len(names)]
        sizes += [part.counted_count, part.unordered_count * levels]
        weight, raw, mean, log_std, *free, log_shapes, scores = point.split([len(point) - sum(sizes), *sizes])
        weight = weight.view(width, -1) if self.pattern is None else torch.matmul(*self.structure(point))
        noise, further = (2 * log_std).exp() + _LEAST_NOISE, of_free(part.kind, dict(zip(names, free, strict=True)))
        own = scores.view(-1, levels), log_shapes.clamp(max=_MOST_LOG_SHAPE).exp()
        return part.items_of(weight, raw.view(-1, levels - 1), mean, noise, *own, **further)

    def adopt(self, point: Tensor) -> None:
        """Give the model the parameters at this point."""
        self.part.set_items(self.items(point.clone()))
        if self.pattern is not None:
            self.part.axes = self.structure(point)[1].T.contiguous()

    def row_products(self, point: Tensor, rows: Tensor) -> Tensor:
        """Return the sum of the outer products of the rows' gradients, which estimates the information."""

        def of_row(at: Tensor, row: Tensor, z: Tensor, log_weights: Tensor) -> Tensor:
            return (self.items(at).log_prob(row[None], z[:, None])[:, 0] + log_weights).logsumexp(0)

        gradients = torch.vmap(torch.func.grad(of_row), (None, 0, 1, 1))
        total = point.new_zeros(len(point), len(point))
        with torch.inference_mode(False):
            for chunk in self.items(point).at_modes(rows, is_rough=True):
                total.addmm_((each := gradients(point, *chunk)).T, each)
        return total
