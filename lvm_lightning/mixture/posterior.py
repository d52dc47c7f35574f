"""What a fitted mixture answers, all from its posterior predictive distribution."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from lvm_lightning.data.schema import Column
from lvm_lightning.mixture import predictive
from lvm_lightning.mixture.discrete import Discrete
from lvm_lightning.mixture.inference import Mixture, Shapes
from lvm_lightning.parts.graded import median_and_chance
from lvm_lightning.parts.standardizer import Standardizer

_LEAST_ROWS = 0.5  # a component with fewer is no cluster
_CHUNK = 65_536


@dataclass(frozen=True)
class MixturePosterior:
    """The clusters' posteriors, which follow from their sums. Clusters come in order of size.

    A cluster is one component, or several that a single category parts (restating.py).
    """

    mixture: Mixture
    standardizer: Standardizer
    count: Tensor
    moments: Tensor
    tallies: Tensor  # empty without discrete columns
    cluster_of: Tensor  # each component's; empty where each is its own

    @property
    def n_clusters(self) -> int:
        return len(self.sizes) if len(self.cluster_of) else self.components_in_use

    @property
    def components_in_use(self) -> int:
        return max(1, int((self.count >= _LEAST_ROWS).sum()))

    @property
    def sizes(self) -> Tensor:
        """The expected number of rows in each cluster."""
        return self._by_cluster(self._in_order(self.count))

    def _in_order(self, sums: Tensor) -> Tensor:
        return sums[self.count.argsort(descending=True, stable=True)]

    def _by_cluster(self, values: Tensor) -> Tensor:
        """Add up the values of each cluster's components, which come in order of size."""
        values = values[: self.components_in_use]
        if not len(self.cluster_of):
            return values
        cluster, count = (self._in_order(own)[: len(values)] for own in (self.cluster_of, self.count))
        members = (cluster.unique()[:, None] == cluster).to(values)
        return torch.tensordot(members[(members @ count).argsort(descending=True, stable=True)], values, 1)

    def _predictive(self) -> tuple[Tensor, predictive.ClusterPredictive]:
        return self.mixture.predictive(self.count, self.moments)

    def _ordered_tallies(self) -> Tensor:
        """Return those of the predictive's components."""
        return torch.cat([self._in_order(self.tallies), self.tallies.new_zeros(1, self.tallies.shape[1])])

    def _joint(self, x: Tensor) -> Iterator[tuple[Tensor, Tensor, predictive.Predicted]]:
        """Yield positions of rows, and their log p(row, cluster) as (clusters, n), in standardized units."""
        (weights, components), discrete = self._predictive(), self.mixture.discrete
        for start in range(0, len(x), _CHUNK):
            rows = self.standardizer(x[start : start + _CHUNK])
            for part in components.predicted(self.mixture.reals(rows)):
                joint = part.log_density + weights.log()[:, None]
                if discrete is not None:
                    joint += discrete.log_predictive(rows[part.rows], self._ordered_tallies())
                yield start + part.rows, joint, part

    def log_likelihood(self, x: Tensor) -> Tensor:
        """Return the log posterior predictive density of each row's observed cells, a mixture of Student-t's."""
        scores = torch.cat([self.standardizer.log_jacobian(part) for part in x.split(_CHUNK)])
        for rows, joint, _ in self._joint(x):
            scores[rows] += joint.logsumexp(0)
        return scores

    def cluster_probabilities(self, x: Tensor) -> Tensor:
        """Return each row's probability of each cluster: (n, d) -> (n, n_clusters)."""
        probabilities = x.to(self.count).new_empty((len(x), self.n_clusters))
        for rows, joint, _ in self._joint(x):
            probabilities[rows] = self._by_cluster(joint[: self.components_in_use].softmax(0)).T
        return probabilities

    def impute(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rows with their gaps filled, and each cell's standard deviation or probability."""
        x, discrete = x.to(self.count), self.mixture.discrete
        mean, variance = torch.empty_like(x), torch.empty_like(x)
        for rows, joint, part in self._joint(x):
            responsibility = joint.softmax(0)[..., None]
            center = (responsibility * part.mean).sum(0)
            spread = (responsibility * (part.variance + (part.mean - center).square())).sum(0)
            if discrete is not None:
                values, spreads = self._discrete_guesses(discrete, responsibility[..., 0].T)
                center, spread = discrete.in_order(center, values), discrete.in_order(spread, spreads.square())
            mean[rows], variance[rows] = center, spread
        filled, std = self.standardizer.filled(x, mean, variance)
        for j in discrete.categorical if discrete else ():
            std[:, j] = std[:, j].where(x[:, j].isnan(), 1)
        return filled, std

    def _discrete_guesses(self, discrete: Discrete, responsibility: Tensor) -> tuple[Tensor, Tensor]:
        """Return the best levels with their probabilities, then the counts with their sd."""
        chances, rates = discrete.expected(tallies := self._ordered_tallies())
        pairs = []
        for j, own in zip(
            discrete.categorical, (responsibility @ chances).split(list(discrete.sizes) or 1, 1), strict=False
        ):
            pairs.append(_best_level(self.standardizer.schema.columns[j], own))
        mean = responsibility @ rates
        variance = responsibility @ (discrete.count_variances(tallies) + rates.square()) - mean.square()
        values, spreads = zip(*pairs, (mean.round(), variance.sqrt()), strict=True)
        return torch.column_stack([part.to(mean) for part in values]), torch.column_stack(spreads)

    def sample(self, n: int) -> Tensor:
        weights, components = self._predictive()
        clusters = weights.multinomial(n, replacement=True)
        return self._with_discrete(components.sample(clusters), clusters)

    def draw_gaps(self, x: Tensor) -> Tensor:
        clusters = self.count.new_empty(len(x), dtype=torch.int64)
        for rows, joint, _ in self._joint(x):
            clusters[rows] = joint.softmax(0).T.multinomial(1)[:, 0]
        reals = self.mixture.reals(self.standardizer(x))
        return self._with_discrete(self._predictive()[1].sample_given(reals, clusters), clusters)

    def _with_discrete(self, rows: Tensor, clusters: Tensor) -> Tensor:
        """Draw the other columns beside standardized real ones, and return the rows in their own units."""
        if (discrete := self.mixture.discrete) is not None:
            rows = discrete.in_order(rows, discrete.sample(self._ordered_tallies(), clusters))
        return self.standardizer.undo(rows)

    def profiles(self) -> tuple[list[tuple[int, int | None]], Tensor]:
        """Return each column, with its level if it has any, and the clusters' means or probabilities of those."""
        means, discrete = self.shapes().mean, self.mixture.discrete
        if discrete is None:
            return [(j, None) for j in range(self.standardizer.schema.width)], means
        levels = [(j, k) for j, size in zip(discrete.categorical, discrete.sizes, strict=True) for k in range(size)]
        places = [*((j, None) for j in discrete.real), *levels, *((j, None) for j in discrete.counted)]
        values = torch.cat([means, *discrete.expected(self._by_cluster(self._ordered_tallies()))], 1)
        order = sorted(range(len(places)), key=lambda at: places[at][0])
        return [places[at] for at in order], values[:, order]

    def weights(self) -> Tensor:
        return self._by_cluster(self._predictive()[0])

    def shapes(self) -> Shapes:
        """Return the real columns' means and covariances, in their own units."""
        mean, rest, weight = self.mixture.shapes(self._by_cluster(self._in_order(self.moments)))
        center, unit = self.mixture.reals(torch.stack([self.standardizer.center, self.standardizer.unit]))
        return Shapes(
            center + unit * mean, rest * unit * (unit if rest.ndim == 2 else unit[:, None]), unit[:, None] * weight
        )

    def clusters(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the expected weights, and the real columns' means and covariances. Diagonal ones are (clusters, d)."""
        mean, rest, weight = self.shapes()
        return self.weights(), mean, rest if self.mixture.pools_sums else rest.diag_embed() + weight @ weight.mT


def _best_level(column: Column, chances: Tensor) -> tuple[Tensor, Tensor]:
    """Return the likeliest category, the median answer or the number nearest to the mean, with its probability."""
    if column.kind != "ordinal":
        return chances.argmax(1), chances.amax(1)
    if not column.is_binned:
        return median_and_chance(chances)
    levels = chances.new_tensor(column.categories)
    nearest = ((chances @ levels)[:, None] - levels).abs().argmin(1)
    return nearest, chances.gather(1, nearest[:, None])[:, 0]
