"""Factor analysis of cells that are not all Gaussian, by quadrature."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from lvm_lightning.core.numerics.ascent import Ascent, value_and_gradient
from lvm_lightning.core.numerics.statistics import Statistics
from lvm_lightning.core.training.inference import FitState, Inference
from lvm_lightning.errors import InputError
from lvm_lightning.linear import sizing
from lvm_lightning.linear.item_factors import ItemFactors
from lvm_lightning.linear.items import GRIDS, Items
from lvm_lightning.parts.likelihoods import free_starts, of_free

_LEAST_NOISE = 0.01  # of a standardized column; a narrower one would slip through the grid


@dataclass
class QuadratureState(FitState):
    ascent: Ascent = field(default_factory=Ascent)


@dataclass
class Score(Statistics):
    """The log-likelihood of some rows, and its gradient."""

    rows: int
    log_likelihood: Tensor
    gradient: Tensor


class Quadrature(Inference):
    """L-BFGS takes the M-step's place, as a pass's expectations give the gradient.

    Its point holds the weights, the raw intercepts, the means, the log noise scales and any further parameters.
    """

    state_type = QuadratureState
    state: QuadratureState
    moments = None  # no Gaussian test of the fit needs them

    @property
    def part(self) -> ItemFactors:
        return self.model.gaussian

    def start(self, sample: Tensor) -> None:
        model, part = self.model, self.part
        factors = sizing.factors_among(model.schema, model.hparams["latent_dim"], sample, len(sample))
        if factors not in GRIDS and len(part.ordinal):
            raise InputError(
                f"Ordinal columns with {factors} factors are beyond quadrature, which reaches {max(GRIDS)}; lower "
                "latent_dim, or use model=amortized_fa, which in Python is inference='amortized'."
            )
        weight, raw, mean, noise = part.start(sample.double(), factors)
        further = [mean.new_full(part.real.shape, start) for start in free_starts(part.kind).values()]
        self.state.ascent = Ascent(torch.cat([weight.flatten(), raw.flatten(), mean, noise.log() / 2, *further]))

    def _items_at(self, point: Tensor) -> Items:
        part, columns, names = self.part, self.model.schema.columns, [*free_starts(self.part.kind)]
        width, shape = (
            self.model.schema.width,
            (len(part.ordinal), max(2, *(len(c.categories) for c in columns), 2) - 1),
        )
        sizes = [shape[0] * shape[1], width, width, *[len(part.real)] * len(names)]
        weight, raw, mean, log_std, *free = point.split([len(point) - sum(sizes), *sizes])
        noise, further = (2 * log_std).exp() + _LEAST_NOISE, of_free(part.kind, dict(zip(names, free, strict=True)))
        return part.items_of(weight.view(width, -1), raw.view(shape), mean, noise, **further)

    def begin_pass(self) -> None:
        self.state.ascent.point = self.state.ascent.point.to(self.model.device)
        self._proposal = self.state.ascent.proposal()

    def statistics(self, batch: Tensor) -> Score:
        standardizer, gradient = self.part.standardizer, torch.zeros_like(self._proposal)
        total = standardizer.log_jacobian(batch).sum()
        for log_likelihood, expected in self._items_at(self._proposal).expectations(standardizer(batch)):
            total = total + log_likelihood
            gradient += value_and_gradient(lambda at, of=expected: of(self._items_at(at)), self._proposal)[1]  # type: ignore[misc]
        return Score(len(batch), total, gradient)

    def update(self, statistics: Score) -> None:
        model, ascent, value = self.model, self.state.ascent, float(statistics.log_likelihood) / statistics.rows
        if not ascent.gains(value) and ascent.gradient is not None:
            model.converged = not ascent.shorten()
            return
        ascent.move(self._proposal, value, statistics.gradient / statistics.rows)
        self.part.set_items(self._items_at(self._proposal.clone()))
        if model._in_first_pass:
            sizing.observe(model, statistics.rows)
        model._end_iteration(value)
