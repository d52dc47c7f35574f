"""A cluster's categories and counts, under conjugate priors. Given the cluster, these columns are independent.

A category has Dirichlet(1/2, ..., 1/2) probabilities. A count is Poisson, with an exponential prior on its rate that
has the column's mean. A row's features are an indicator for each level, then each count, then whether that was seen.
A cluster's `tallies` are their sums, as (clusters, features).
"""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lvm_lightning.parts.likelihoods import NegativeBinomial

_CONCENTRATION = 0.5  # Jeffreys' prior
_FEATURES = WeakIdKeyDictionary()  # of each tensor of rows while it lives, as a search takes many steps on the same


@cache
def _layout(sizes: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return each level's column, and its number within that."""
    owner = [j for j, size in enumerate(sizes) for _ in range(size)]
    level = [k for size in sizes for k in range(size)]
    with torch.inference_mode(False):
        return torch.tensor(owner, dtype=torch.int64, device=device), torch.tensor(level, device=device)


@dataclass(frozen=True)
class Discrete:
    """The positions of a table's columns by their type."""

    real: tuple[int, ...]
    categorical: tuple[int, ...]
    sizes: tuple[int, ...]
    counted: tuple[int, ...]
    means: tuple[float, ...]  # of the counts

    def reals(self, x: Tensor) -> Tensor:
        return x[:, list(self.real)]

    def features(self, x: Tensor) -> Tensor:
        if x not in _FEATURES:
            (owner, level), counts = _layout(self.sizes, x.device), x[:, list(self.counted)]
            indicators = x[:, list(self.categorical)].index_select(1, owner) == level
            _FEATURES[x] = torch.cat([indicators.to(x), counts.nan_to_num(), (~counts.isnan()).to(x)], 1)
        return _FEATURES[x]

    def embedded(self, x: Tensor) -> Tensor:
        """Return the cells as coordinates in which clusters can be sought by distance, with gaps at the mean."""
        owner, indicators = _layout(self.sizes, x.device)[0], self.features(x)[:, : sum(self.sizes)]
        is_seen, counts = (
            ~x[:, list(self.categorical)].isnan(),
            (x[:, list(self.counted)] / x.new_tensor(self.means)).sqrt(),
        )
        shares = indicators.sum(0) / is_seen.sum(0).clamp(min=1)[owner]
        centred = (indicators - shares).mul_(is_seen[:, owner]) if not is_seen.all() else indicators - shares
        return torch.cat([centred, (counts - counts.nanmean(0)).nan_to_num()], 1) if self.counted else centred

    def log_constant(self, x: Tensor) -> Tensor:
        """Return the part of each row's log probability that is the same in every cluster."""
        return -(x[:, list(self.counted)] + 1).lgamma().nansum(1)

    def _posterior(self, tallies: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the Dirichlets' parameters and their sums by column, and the Gammas' shapes and rates."""
        levels, totals, seen = tallies.split([sum(self.sizes), len(self.counted), len(self.counted)], 1)
        own, owner = levels + _CONCENTRATION, _layout(self.sizes, tallies.device)[0]
        whole = own.new_zeros(len(own), len(self.sizes)).index_add_(1, owner, own)
        return own, whole, *((1 + totals, seen + 1 / tallies.new_tensor(self.means)) if self.counted else (seen, seen))

    def expected_log(self, tallies: Tensor) -> Tensor:
        """Return the matrix whose product with a row's features is its E log p(cells | cluster)."""
        (own, whole, shape, rate), owner = self._posterior(tallies), _layout(self.sizes, tallies.device)[0]
        of_levels = own.digamma() - whole.digamma().index_select(1, owner)
        if not self.counted:
            return of_levels
        return torch.cat([of_levels, shape.digamma() - rate.log(), -shape / rate], 1)

    def log_evidence(self, tallies: Tensor) -> Tensor:
        """Return log p(each cluster's cells), with the probabilities and rates integrated out."""
        own, whole, shape, rate = self._posterior(torch.cat([tallies, tallies.new_zeros(1, tallies.shape[1])]))
        normalizers = own.lgamma().sum(1) - whole.lgamma().sum(1)
        if self.counted:
            normalizers += (shape.lgamma() - shape * rate.log()).sum(1)
        return normalizers[:-1] - normalizers[-1]

    def expected(self, tallies: Tensor) -> tuple[Tensor, Tensor]:
        """Return each cluster's probability of each level, and its mean of each count."""
        own, whole, shape, rate = self._posterior(tallies)
        return own / whole[:, _layout(self.sizes, tallies.device)[0]], shape / rate

    def count_variances(self, tallies: Tensor) -> Tensor:
        *_, shape, rate = self._posterior(tallies)
        return shape / rate * (1 + 1 / rate)

    def log_predictive(self, x: Tensor, tallies: Tensor) -> Tensor:
        """Return log p(observed cells | cluster) as (clusters, n). A count's is negative binomial."""
        (chances, rates), shape = self.expected(tallies), self._posterior(tallies)[2]
        of_counts = NegativeBinomial(shape[:, None]).log_prob(x[:, list(self.counted)], rates.log()[:, None])
        return chances.log() @ self.features(x)[:, : chances.shape[1]].T + of_counts.nansum(2)

    def sample(self, tallies: Tensor, clusters: Tensor) -> Tensor:
        """Draw the categories, then the counts, of a row from each of `clusters`."""
        chances, (*_, shape, rate) = self.expected(tallies)[0], self._posterior(tallies)
        levels = (
            [own[clusters].multinomial(1).to(tallies) for own in chances.split(list(self.sizes), 1)]
            if self.sizes
            else []
        )
        rates = torch.distributions.Gamma(shape[clusters], rate[clusters], validate_args=False).sample()
        return torch.cat([*levels, torch.poisson(rates)], 1)

    def in_order(self, reals: Tensor, others: Tensor) -> Tensor:
        """Join the real columns and the others, as the table has them."""
        order = torch.tensor([*self.real, *self.categorical, *self.counted]).argsort()
        return torch.cat([reals, others], 1)[:, order]
