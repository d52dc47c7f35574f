"""Factor analysis of ordinal columns by quadrature."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lvm_lightning.core.numerics.ascent import Ascent, value_and_gradient
from lvm_lightning.errors import InputError
from lvm_lightning.linear.base import LinearEM, LinearState
from lvm_lightning.linear.item_factors import ItemFactors, factors_for
from lvm_lightning.linear.items import GRIDS, Items, Tallies
from lvm_lightning.linear.parameter_posterior import ParameterPosterior


@dataclass
class OrdinalState(LinearState):
    ascent: Ascent = field(default_factory=Ascent)


class OrdinalEM(LinearEM):
    """Where a column is ordinal, L-BFGS takes the M-step's place, as a pass's expected counts give the gradient."""

    _state: OrdinalState
    _state_type = OrdinalState

    def _build(self) -> None:
        self.gaussian, self.uncertainty = factors_for(self.schema), ParameterPosterior(self._isotropic)

    def _initialize(self, rows: Tensor) -> None:
        if not isinstance(self.gaussian, ItemFactors):
            return super()._initialize(rows)
        if (factors := self._choose_size(rows, len(rows))) not in GRIDS:
            raise InputError(
                f"Ordinal columns with {factors} factors are beyond quadrature, which reaches {max(GRIDS)}; lower "
                "latent_dim, or use model=amortized_fa, which in Python is inference='amortized'."
            )
        weight, raw, noise = self.gaussian.start(rows.double(), factors)
        self._first_point = torch.cat([weight.flatten(), raw.flatten(), 0 * noise, noise.log() / 2])

    def _items_at(self, part: ItemFactors, point: Tensor) -> Items:
        width, raws = self.schema.width, sum(bool(c.categories) for c in self.schema.columns)
        raws *= max(len(column.categories) for column in self.schema.columns) - 1
        weight, raw, mean, log_std = point.split([len(point) - raws - 2 * width, raws, width, width])
        return part.items_of(weight.view(width, -1), raw.view(len(part.levels), -1), mean, (2 * log_std).exp() + 0.01)

    def on_train_epoch_start(self) -> None:
        if isinstance(self.gaussian, ItemFactors):
            if self._in_first_pass:
                self._state.ascent = Ascent(self._first_point.to(self.device))
            self._proposal = self._state.ascent.proposal()

    def _summarize(self, batch: Tensor) -> Any:
        if not isinstance(part := self.gaussian, ItemFactors):
            return super()._summarize(batch)
        rows = part.standardize(batch)
        tallies = self._items_at(part, self._proposal).e_step(rows)
        tallies.log_likelihood -= (~rows.isnan()).sum(0).to(rows) @ part.unit.log() - torch.as_tensor(
            part.log_jacobian(batch)
        ).sum()
        return tallies

    def _update(self, statistics: Any) -> None:
        if not (isinstance(part := self.gaussian, ItemFactors) and isinstance(statistics, Tallies)):
            return super()._update(statistics)
        ascent, point, rows = self._state.ascent, self._proposal, statistics.rows
        if not ascent.gains(value := float(statistics.log_likelihood) / rows) and ascent.gradient is not None:
            self.converged = not ascent.shorten()
            return
        _, gradient = value_and_gradient(
            lambda at: (statistics.expected * self._items_at(part, at).table()).sum(), point
        )
        ascent.move(point, value, gradient / rows)
        part.set_items(self._items_at(part, point.clone()))
        if self._in_first_pass:
            self._observe(rows)
        self._end_iteration(value)
