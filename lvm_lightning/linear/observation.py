"""The observation models of an amortized linear model: one for real columns, and one where some are ordinal."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Independent, TransformedDistribution

from lvm_lightning.data.statistics import logarithms
from lvm_lightning.errors import InputError
from lvm_lightning.linear.em_steps import Parameters
from lvm_lightning.linear.gaussian import LinearGaussian
from lvm_lightning.linear.item_factors import ItemFactors
from lvm_lightning.linear.items import Items
from lvm_lightning.parts.likelihoods import Gaussian, Likelihood
from lvm_lightning.vae.observation import ObservationModel, floored


class GaussianColumns(ObservationModel):
    """x | z ~ N(decoder(z), D) for standardized rows. The exact model, its `part`, has their units."""

    draws = 2  # in a training step; an antithetic pair cancels most of the gradient's noise
    importance_samples = 1

    def __init__(self, part: LinearGaussian, isotropic: bool) -> None:
        super().__init__(part.schema)
        self._held: tuple[Any] = (part,)  # not as a submodule, since the model has it as one already
        self.raw_log_std = nn.Parameter(torch.zeros(1 if isotropic else part.schema.width))

    @property
    def part(self) -> Any:
        return self._held[0]

    def observe(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return self.part.standardizer(x).to(dtype)

    def features(self, observed: Tensor) -> Tensor:
        """The encoder flags the gaps itself."""
        return observed

    def _noise_variance(self, dtype: torch.dtype) -> Tensor:
        return torch.exp(2 * floored(self.raw_log_std.to(dtype))).expand(self.schema.width)

    def cells(self, output: Tensor) -> tuple[Likelihood, Tensor]:
        return Gaussian(self._noise_variance(output.dtype)), output

    def forward(self, decoded: Tensor) -> Distribution:
        units, shape = self.part.standardizer, self.schema.shape
        in_own_units = Gaussian((units.unit.square() * self._noise_variance(torch.float64)).view(shape))
        cells = in_own_units.distribution((units.center + units.unit * decoded).unflatten(-1, shape))
        if units.log_ranges.numel():
            cells = TransformedDistribution(cells, logarithms.Undo(units.log_ranges))
        return Independent(cells, len(shape))

    def publish(self, decoder: nn.Linear) -> None:
        """Copy the networks' parameters into the exact model."""
        parts = decoder.bias, decoder.weight, self._noise_variance(torch.float64)
        self.part.set(Parameters(*(part.detach().double().clone() for part in parts)))


class GradedColumns(GaussianColumns):
    """Graded responses beside real columns, for the importance-weighted bound (Urban and Bauer, 2021)."""

    draws = importance_samples = 10

    def __init__(self, part: ItemFactors) -> None:
        super().__init__(part, isotropic=False)
        self.raw_intercepts = nn.Parameter(torch.zeros(len(part.levels), int(part.levels.max()) - 1))

    def features(self, observed: Tensor) -> Tensor:
        """Answers run from -1.5 to 1.5, about as numbers do."""
        ordinal = self.part.ordinal
        return observed.index_copy(1, ordinal, 3 * observed[:, ordinal] / (self.part.levels - 1) - 1.5)

    def _items(self, weight: Tensor, mean: Tensor) -> Items:
        return self.part.items_of(weight, self.raw_intercepts.to(mean), mean, self._noise_variance(mean.dtype))

    def log_prob(self, observed: Tensor, output: Tensor) -> Tensor:
        with torch.autocast(observed.device.type, enabled=False):
            of_cells = self._items(output.new_zeros(0), output.new_zeros(self.schema.width)).log_prob_at(
                observed, output
            )
            return of_cells - (~observed.isnan()).to(observed) @ self.part.unit.log().to(observed)

    def forward(self, decoded: Tensor) -> Distribution:
        raise InputError("observation is for real columns; with ordinal ones use decode or sample.")

    def publish(self, decoder: nn.Linear) -> None:
        with torch.no_grad():
            self.part.set_items(self._items(decoder.weight.double().clone(), decoder.bias.double().clone()))
