"""The bound that an amortized linear model maximizes: one for real columns, and one where some are ordinal.

Each reads and sets the parameters of its `model`, which keeps them under the names that checkpoints know.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Independent, Normal, TransformedDistribution

from lvm_lightning.core.numerics.densities import (
    kl_to_standard_normal,
    log_mean_exp,
    normal_log_prob,
    standard_normal_log_prob,
)
from lvm_lightning.core.training.global_state import seeded
from lvm_lightning.data.statistics import logarithms
from lvm_lightning.errors import InputError
from lvm_lightning.linear.em_steps import Parameters
from lvm_lightning.linear.item_factors import ItemFactors
from lvm_lightning.linear.items import GRIDS, Items
from lvm_lightning.vae.observation import floored

if TYPE_CHECKING:
    from lvm_lightning.linear.amortized import _Amortized

_IMPORTANCE_SAMPLES = 10


@dataclass
class GaussianBound:
    """The ELBO of x | z ~ N(W z + mu, D). Rows are standardized."""

    model: "_Amortized"

    def build(self) -> None:
        """Add any parameters beyond the decoder and the noise."""

    def start(self, sample: Tensor) -> None:
        model = self.model
        model.gaussian.center, scale = model.schema.measured_on(sample)
        model.gaussian.unit = model._unit(scale.square(), sample, model.latent_dim)
        model.decoder.weight.mul_(0.1)

    def publish(self) -> None:
        """Copy the networks' parameters into the exact model."""
        model = self.model
        noise = torch.exp(2 * floored(model.raw_log_std.double())).expand(model.schema.width)
        parts = model.decoder.bias, model.decoder.weight, noise
        model.gaussian.set(Parameters(*(part.detach().double().clone() for part in parts)))

    def features(self, rows: Tensor) -> Tensor:
        """Return the encoder's input."""
        return rows

    def estimate(self, rows: Tensor) -> Tensor:
        """Return each row's bound from fresh draws, for a training step."""
        model, (mean, log_var) = self.model, self.model._encode(rows)
        noise = torch.exp(0.5 * log_var) * torch.randn_like(mean)
        z = torch.stack([mean + noise, mean - noise])  # an antithetic pair cancels most of the gradient's noise
        by_cell = normal_log_prob(rows.nan_to_num(), model.decoder(z).to(rows.dtype), floored(model.raw_log_std))
        return by_cell.mean(0).masked_fill(rows.isnan(), 0).sum(1) - kl_to_standard_normal(mean, log_var).sum(1)

    def value(self, rows: Tensor) -> Tensor:
        """The ELBO has a closed form, since E (x - w'z)^2 = (x - w'mean)^2 + sum_i w_i^2 var_i."""
        model = self.model
        weight, log_std = model.decoder.weight.double(), floored(model.raw_log_std.double())
        mean, log_var = (part.double() for part in model._encode(rows.to(model.decoder.weight.dtype)))
        by_cell = normal_log_prob(rows.nan_to_num(), model.decoder.bias.double() + mean @ weight.T, log_std)
        spread = 0.5 * log_var.exp() @ weight.square().T * torch.exp(-2 * log_std)
        by_cell = by_cell - spread - model.gaussian.unit.log()
        return by_cell.masked_fill(rows.isnan(), 0).sum(1) - kl_to_standard_normal(mean, log_var).sum(1)

    def scores(self, x: Tensor) -> dict[str, Tensor]:
        """Return the scores of rows in their own units."""
        bound = self.model.gaussian.by_rows(x, lambda rows, has_gaps: (self.value(rows),))[0]
        bound = bound + self.model.gaussian.log_jacobian(x)
        exact = self.model.log_likelihood(x)
        return {"log_likelihood": exact, "elbo": bound, "amortization_gap": exact - bound}

    def observation(self, z: Tensor) -> Distribution:
        model, shape = self.model, self.model.schema.shape
        mean = model.gaussian.center + model.gaussian.unit * model.decoder(z.to(model.decoder.weight))
        std = model.gaussian.unit * floored(model.raw_log_std).exp()
        cells: Distribution = Normal(mean.unflatten(-1, shape), std.view(shape))
        if (ranges := model.gaussian.log_ranges).numel():
            cells = TransformedDistribution(cells, logarithms.Undo(ranges))
        return Independent(cells, len(shape))


@dataclass
class GradedBound(GaussianBound):
    """The importance-weighted bound of graded responses beside real columns (Urban and Bauer, 2021)."""

    part: ItemFactors

    def build(self) -> None:
        model, levels = self.model, self.part.levels
        model.raw_intercepts = nn.Parameter(torch.zeros(len(levels), int(levels.max()) - 1))
        model.log_likelihood_kind = "exact" if model.latent_dim in GRIDS else "importance estimate"  # type: ignore[misc]

    def start(self, sample: Tensor) -> None:
        weight, raw, noise = self.part.start(sample.double(), self.model.latent_dim)
        self.model.decoder.weight.copy_(weight)
        self.model.raw_intercepts.copy_(raw)
        self.model.raw_log_std.copy_(noise.log() / 2)

    def _items(self, dtype: torch.dtype) -> Items:
        model, noise = self.model, (2 * floored(self.model.raw_log_std)).exp()
        parameters = model.decoder.weight, model.raw_intercepts, model.decoder.bias, noise
        return self.part.items_of(*(each.to(dtype) for each in parameters))

    def publish(self) -> None:
        self.part.set_items(Items(*(each.detach().clone() for each in self._items(torch.float64))))

    def features(self, rows: Tensor) -> Tensor:
        """Answers run from -1.5 to 1.5, about as numbers do."""
        return rows.index_copy(1, self.part.ordinal, 3 * rows[:, self.part.ordinal] / (self.part.levels - 1) - 1.5)

    def _from_pairs(self, rows: Tensor, half: Tensor) -> Tensor:
        """Return the bound from this N(0, 1) noise and its mirror image."""
        (mean, log_var), noise = self.model._encode(rows), torch.cat([half, -half])
        z = mean + torch.exp(0.5 * log_var) * noise
        log_ratio = (standard_normal_log_prob(z) - standard_normal_log_prob(noise) + 0.5 * log_var).sum(2)
        jacobian = (~rows.isnan()).to(rows) @ self.part.unit.log().to(rows)
        with torch.autocast(rows.device.type, enabled=False):
            return log_mean_exp(self._items(rows.dtype).log_prob(rows, z) + log_ratio - jacobian)

    def estimate(self, rows: Tensor) -> Tensor:
        noise = rows.new_empty(_IMPORTANCE_SAMPLES // 2, len(rows), self.model.latent_dim).normal_()
        return self._from_pairs(rows, noise)

    def value(self, rows: Tensor) -> Tensor:
        rows = rows.to(self.model.decoder.weight.dtype)
        with seeded(0, torch.device("cpu")):  # the same draws each time, so that two epochs can be compared
            noise = torch.randn(_IMPORTANCE_SAMPLES // 2, 8, 1, self.model.latent_dim).to(rows)
        return torch.stack([self._from_pairs(rows, half) for half in noise.unbind(1)]).mean(0).double()

    def scores(self, x: Tensor) -> dict[str, Tensor]:
        """The log-likelihood is too costly for each epoch."""
        scores = {"elbo": torch.cat([self.model.elbo(rows) for rows in x.split(1024)])}
        return scores if self.model._is_fitting() else {"log_likelihood": self.model.log_likelihood(x), **scores}

    def observation(self, z: Tensor) -> Distribution:
        raise InputError("observation is for real columns; with ordinal ones use decode or sample.")
