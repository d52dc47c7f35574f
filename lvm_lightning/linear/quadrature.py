"""Factor analysis of cells that are not all Gaussian, by quadrature."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lvm_lightning.core.numerics.ascent import Ascent, value_and_gradient
from lvm_lightning.core.numerics.statistics import Statistics
from lvm_lightning.core.training.inference import FitState, Inference
from lvm_lightning.linear import sizing
from lvm_lightning.linear.item_coordinates import Coordinates
from lvm_lightning.linear.pattern import Pattern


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
    """L-BFGS takes the M-step's place, as a pass's expectations give the gradient."""

    state_type = QuadratureState
    state: QuadratureState
    moments = None  # no Gaussian test of the fit needs them

    def __init__(self, model: Any, pattern: Pattern | None) -> None:
        super().__init__(model)
        self.coordinates = Coordinates(model.gaussian, pattern)

    def start(self, sample: Tensor) -> None:
        model, part, pattern = self.model, self.coordinates.part, self.coordinates.pattern
        if pattern is not None:
            factors = pattern.mask.shape[1]
        else:
            numbers = sample.double().clone()
            numbers[:, part.unordered] = part.as_numbers(sample)[0][:, part.unordered]
            factors = sizing.factors_among(model.schema, model.hparams["latent_dim"], numbers, len(sample))
        self.state.ascent = Ascent(self.coordinates.start(sample.double(), factors))

    def begin_pass(self) -> None:
        self.state.ascent.point = self.state.ascent.point.to(self.model.device)
        self._proposal = self.state.ascent.proposal()

    def statistics(self, batch: Tensor) -> Score:
        standardizer, gradient = self.model.gaussian.standardizer, torch.zeros_like(self._proposal)
        total, items = standardizer.log_jacobian(batch).sum(), self.coordinates.items
        for of_chunk in items(self._proposal).log_likelihoods(standardizer(batch)):
            value, slope = value_and_gradient(lambda at, of=of_chunk: of(items(at)), self._proposal)  # type: ignore[misc]
            total, gradient = total + value, gradient + slope
        return Score(len(batch), total, gradient)

    def update(self, statistics: Score) -> None:
        model, ascent, value = self.model, self.state.ascent, float(statistics.log_likelihood) / statistics.rows
        if not ascent.gains(value) and ascent.gradient is not None:
            model.converged = not ascent.shorten()
            return
        ascent.move(self._proposal, value, statistics.gradient / statistics.rows)
        self.coordinates.adopt(self._proposal)
        if model._in_first_pass:
            sizing.observe(model, statistics.rows, pattern=self.coordinates.pattern)
        model._end_iteration(value)
