"""What makes a VAE's sampled rows look like its table's.

Two things give plain samples away. A column's noise is Gaussian, where real cells are skewed, heaped or bounded. And
the prior has mass where no row's posterior lies, which the decoder has never seen. Both are measured after the fit.
"""

import warnings
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from sklearn.mixture import GaussianMixture
from torch import Tensor

from lvm_lightning.data.schema import Schema
from lvm_lightning.data.splits.parts import Part
from lvm_lightning.parts.posteriors import ACTIVE_VARIANCE
from lvm_lightning.parts.priors import Prior

FEWEST_ROWS, MOST_COLUMNS = 100, 1000
_DRAWS = 4000  # from the rows' posteriors
_ROWS_FOR_A_COMPONENT, _MOST_COMPONENTS = 20, 40
_GROUP = 5  # rows; no fewer decide a stored value, so that a checkpoint gives no cell away
_KNOTS = 256


@dataclass
class Occupied:
    """A Gaussian mixture over the latent dimensions in use, fitted to draws from the training rows' posteriors."""

    dimensions: Tensor
    weights: Tensor
    means: Tensor
    cholesky: Tensor

    @classmethod
    def of(cls, z: Tensor, is_active: Tensor, rows: int) -> Self:
        count = min(_MOST_COMPONENTS, rows // _ROWS_FOR_A_COMPONENT)
        mixture = GaussianMixture(count, init_params="k-means++", max_iter=40, random_state=0)
        with warnings.catch_warnings(action="ignore"):  # a mixture that is still moving serves as well
            mixture.fit(z[:, is_active].double().numpy())
        parts = mixture.weights_, mixture.means_, np.linalg.cholesky(mixture.covariances_)
        return cls(is_active.nonzero()[:, 0], *map(torch.from_numpy, parts))

    def redrawn(self, z: Tensor) -> Tensor:
        """Return draws from the prior with those dimensions drawn from the mixture instead."""
        chosen, points = (
            self.weights.multinomial(len(z), replacement=True),
            self.means.new_empty(len(z), len(self.dimensions)),
        )
        for k, (mean, cholesky) in enumerate(zip(self.means, self.cholesky, strict=True)):
            points[chosen == k] = mean + torch.randn_like(points[chosen == k]) @ cholesky.T
        return z.index_copy(1, self.dimensions.to(z.device), points.to(z))


@dataclass
class Marginals:
    """For each column of numbers, the rising map that takes the quantiles of the model's cells to the table's."""

    columns: Tensor
    modelled: Tensor  # (columns, knots)
    observed: Tensor

    @classmethod
    def of(cls, schema: Schema, rows: Tensor, replicas: Tensor) -> Self:
        """`replicas` (draws, n, columns) are the rows drawn again. Those of gaps do not count, so gaps bias nothing."""
        is_seen, knots = ~rows.isnan(), []
        columns = [
            j for j, c in enumerate(schema.columns) if not c.categories and is_seen[:, j].sum() >= FEWEST_ROWS / 2
        ]
        for j in columns:
            cells = _without_single_cells(rows[is_seen[:, j], j].numpy())
            places = np.linspace(_GROUP // 2, len(cells) - 1 - _GROUP // 2, _KNOTS)
            modelled = np.quantile(_without_ties(schema, j, replicas[:, is_seen[:, j], j]), (places + 0.5) / len(cells))
            knots.append([modelled, np.interp(places, np.arange(len(cells)), cells)])
        return cls(torch.tensor(columns, dtype=torch.long), *torch.tensor(np.reshape(knots, (-1, 2, _KNOTS))).unbind(1))

    def applied(self, schema: Schema, rows: Tensor) -> Tensor:
        """Beyond the last knots a column keeps the model's own tail, at the map's slope near there."""
        result, edge = rows.cpu().clone(), _KNOTS // 25
        for j, before, after in zip(self.columns.tolist(), self.modelled.numpy(), self.observed.numpy(), strict=True):
            cells = _without_ties(schema, j, result[:, j])
            slopes = (after[[edge, -1]] - after[[0, -1 - edge]]) / (
                before[[edge, -1]] - before[[0, -1 - edge]] + 1e-300
            )
            tails = slopes[0] * (cells - before[0]).clip(max=0) + slopes[1] * (cells - before[-1]).clip(min=0)
            if after[0] >= 0:  # a column without negative cells gets none
                tails = tails.clip(min=-after[0])
            cells = np.interp(cells, before, after) + tails
            result[:, j] = torch.from_numpy(cells.round() if schema.columns[j].kind == "count" else cells)
        return result.to(rows)


def _without_ties(schema: Schema, column: int, cells: Tensor) -> np.ndarray:
    return (cells + torch.rand_like(cells) if schema.columns[column].kind == "count" else cells).numpy()


def _without_single_cells(cells: np.ndarray) -> np.ndarray:
    """Return the cells in order. A value that few rows share gives way to a line through the means of small groups."""
    cells = np.sort(cells)
    _, which, counts = np.unique(cells, return_inverse=True, return_counts=True)
    places = np.flatnonzero(counts[which] < _GROUP)
    if len(places) < _GROUP:  # too few to hide among each other, so each takes the nearest common value
        common = np.delete(np.arange(len(cells)), places)
        return np.interp(np.arange(len(cells)), common, cells[common])
    groups = np.array_split(np.arange(len(places)), len(places) // _GROUP)
    middles, means = zip(*((group.mean(), cells[places[group]].mean()) for group in groups), strict=True)
    cells[places] = np.interp(np.arange(len(places)), middles, means)
    return np.sort(cells)


@dataclass
class Calibration:
    marginals: Marginals
    occupied: Occupied | None  # None where the prior is learned, or no dimension is in use

    @classmethod
    def of(cls, model: Any, train: Part) -> Self:
        """Measure it for a fitted VAE of a table."""
        part = train.thinned(_DRAWS)
        q = model.posterior(part.rows, **part.given)
        z = q.sample((max(2, _DRAWS // len(part)),))
        c = model._coded(part.conditions, len(part))
        replicas = torch.stack([model.observation_model.sample(model._decode(own, c)) for own in z]).cpu().double()
        marginals = Marginals.of(
            model.schema, part.rows.double().masked_fill(model.schema.is_wild(part.rows), torch.nan), replicas
        )
        is_active = (q.mean.var(0) > ACTIVE_VARIANCE).cpu()
        has_holes = type(model.prior) is Prior and is_active.any()
        return cls(marginals, Occupied.of(z.flatten(0, 1).cpu(), is_active, len(part)) if has_holes else None)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        on_cpu = {name: own and {key: value.cpu() for key, value in own.items()} for name, own in stored.items()}
        return cls(Marginals(**on_cpu["marginals"]), Occupied(**own) if (own := on_cpu["occupied"]) else None)
