"""A fitted state-space model: one submodel for all columns, or one for each, with draws from its posterior."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from lvm_lightning.kalman import inference, sampling
from lvm_lightning.kalman.fitted import CellPredictive, FittedSystem
from lvm_lightning.kalman.inference import GaussianStates
from lvm_lightning.kalman.steps import Coefficients, Steps
from lvm_lightning.kalman.system import System

_MATRICES = System._fields[:7]
_BUFFERS = *_MATRICES, "diffuse", "log_range", "coefficient_mean", "coefficient_cov_sqrt", "end_mean", "end_covariance"


class Stack(nn.Module):
    """Stores Kalman models of one shape."""

    def __init__(self, models: Sequence[FittedSystem] = ()) -> None:
        super().__init__()
        fields = [
            (*own.system[:7], own.log_range.new_tensor(own.system.diffuse), own.log_range, *own.coefficients, *own.ends)
            for own in models
        ]
        for j, name in enumerate(_BUFFERS):
            self.register_buffer(name, torch.stack([own[j] for own in fields]) if models else torch.zeros(0).double())

    def models(self) -> list[FittedSystem]:
        return [
            FittedSystem(
                System._make([*own[:7], bool(own[7])]), own[8], Coefficients(*own[9:11]), GaussianStates(*own[11:])
            )
            for own in zip(*map(self.get_buffer, _BUFFERS), strict=True)
        ]


class Submodel(nn.Module):
    """Some columns' model. Its `estimate` gives the states and scores, and its `draws` say how uncertain that is."""

    shared_states: Tensor  # where the estimate's states lie among the draws'
    averages: Tensor  # whether forecasts and imputations are the draws' average

    def __init__(
        self,
        estimate: FittedSystem | None = None,
        draws: Sequence[FittedSystem] = (),
        shared_states: Sequence[int] | None = None,
        averages: bool = False,
    ) -> None:
        super().__init__()
        self.estimates, self.draws = Stack([estimate] if estimate else []), Stack(draws)
        device = estimate.log_range.device if estimate else None
        states = shared_states or range(estimate.system.states if estimate else 0)
        self.register_buffer("shared_states", torch.tensor(states, dtype=torch.int64, device=device))
        self.register_buffer("averages", torch.tensor(averages, device=device))

    @property
    def estimate(self) -> FittedSystem:
        return self.estimates.models()[0]

    def predictive(
        self, cells: Callable[[FittedSystem], tuple[Tensor, ...]], with_draws: bool = True
    ) -> CellPredictive:
        return CellPredictive.of(
            [self.estimate, *(self.draws.models() if with_draws else ())], cells, bool(self.averages)
        )

    def states(self, of: Callable[[FittedSystem], GaussianStates], with_draws: bool) -> GaussianStates:
        """Return the estimate's states. Their covariance is the mean squared error about them, over the draws."""
        own = of(self.estimate)
        return self._with_spread(own, map(of, self._comparable())) if with_draws else own

    def _comparable(self) -> list[FittedSystem]:
        """Return the draws whose states and coefficients are on the estimate's scale."""
        logged = self.estimate.logged
        return [draw for draw in self.draws.models() if draw.logged.equal(logged)]

    def _with_spread(self, own: GaussianStates, drawn: Iterator[GaussianStates]) -> GaussianStates:
        total, count, at = torch.zeros_like(own.covariance), 0, self.shared_states
        for mean, covariance in drawn:
            error, count = mean[:, at] - own.mean, count + 1
            total += covariance[:, at[:, None], at] + error[:, :, None] * error[:, None]
        return GaussianStates(own.mean, total / count) if count else own

    def coefficients(self) -> tuple[Tensor, Tensor]:
        """Return the coefficients and their standard errors, both (columns, regressors)."""
        own = self.estimate.coefficients
        drawn = [draw.coefficients for draw in self._comparable()] or [own]
        squares = [cov_sqrt.square().sum(2) + (mean - own.mean).square() for mean, cov_sqrt in drawn]
        return own.mean, torch.stack(squares).mean(0).sqrt()

    def update(self, steps: Steps, series: list[int] | slice) -> GaussianStates:
        """Move the ends of these series on by the steps, and return the steps' filtered states."""
        estimate, own = self.estimate.updated(steps, series)
        moved = [draw.updated(steps, series) for draw in self.draws.models()]
        self.estimates, self.draws = Stack([estimate]), Stack([draw for draw, _ in moved])
        return self._with_spread(own, (states for draw, states in moved if draw.logged.equal(estimate.logged)))

    def draw_gaps(self, steps: Steps) -> Tensor:
        models = self.draws.models() or [self.estimate]
        return models[int(torch.randint(len(models), ()))].draw_gaps(steps)

    def sample(self, n: int) -> Tensor:
        """A candidate's start is vague, and its drift and season lie in its states, so it goes on from the data."""
        model = self.estimate
        system, (mean, covariance) = model.system, inference.marginal(model.ends)
        if self.averages:
            system = inference.continued(system, GaussianStates(mean[0], covariance[0]))
        return model.in_own_units(sampling.sample(system, n))


class Submodels(nn.ModuleList):
    """Submodels of consecutive columns, which are independent of each other."""

    def __iter__(self) -> Iterator[Submodel]:
        return cast(Iterator[Submodel], super().__iter__())

    @property
    def first(self) -> Submodel:
        return next(iter(self))

    def with_columns(self, steps: Steps) -> Iterator[tuple[Submodel, Steps]]:
        """Yield each submodel with its own columns of the steps."""
        widths = [model.system.width for model in self.estimates()]
        return zip(self, (steps._replace(x=x) for x in steps.x.split(widths, 1)), strict=True)

    def estimates(self) -> list[FittedSystem]:
        return [part.estimate for part in self]

    def log_range(self) -> Tensor:
        return torch.cat([model.log_range for model in self.estimates()], 1)

    def predictive(
        self, cells: Callable[..., tuple[Tensor, ...]], steps: Steps, with_draws: bool = True
    ) -> CellPredictive:
        """`cells(model, steps)` gives means and variances, for one model and its own columns."""
        parts = [part.predictive(partial(cells, steps=own), with_draws) for part, own in self.with_columns(steps)]
        return CellPredictive.beside(parts)

    def ahead(self, future: Steps, past: Steps | None, shape: tuple[int, int]) -> CellPredictive:
        """Forecast the `future` steps, as (series, steps), after `past` or the training series."""
        pasts = [None] * len(self) if past is None else [own for _, own in self.with_columns(past)]
        parts = [
            part.predictive(partial(FittedSystem.ahead, future=own, past=before))
            for (part, own), before in zip(self.with_columns(future), pasts, strict=True)
        ]
        cells = CellPredictive.beside(parts)
        return cells._replace(location=cells.location.unflatten(0, shape), variance=cells.variance.unflatten(0, shape))

    def _load_from_state_dict(self, weights: Mapping[str, Tensor], prefix: str, *args: Any) -> None:  # type: ignore[override]
        """A fit decides how many submodels there are, and how large."""
        device = next(self.buffers()).device
        own = {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}
        del self[:]
        self.extend(Submodel() for _ in range(max(1, len({name.partition(".")[0] for name in own}))))
        for name, buffer in list(self.named_buffers()):
            owner, _, leaf = name.rpartition(".")
            setattr(self.get_submodule(owner), leaf, buffer.new_empty(own.get(name, buffer).shape, device=device))
        super()._load_from_state_dict(weights, prefix, *args)  # type: ignore[arg-type]


def side_by_side(states: Sequence[GaussianStates]) -> GaussianStates:
    """Return the joint distribution of independent states at each step."""
    if len(states) == 1:
        return states[0]
    mean, start = torch.cat([own.mean for own in states], 1), 0
    covariance = mean.new_zeros(*mean.shape, mean.shape[1])
    for own in states:
        at, start = slice(start, start + own.mean.shape[1]), start + own.mean.shape[1]
        covariance[:, at, at] = own.covariance
    return GaussianStates(mean, covariance)


def joined(systems: Sequence[System]) -> System:
    """Return the one system of independent systems' columns, whose noises are diagonal."""
    if len(systems) == 1:
        return systems[0]
    A, Q, C, offset, R, mean, covariance, diffuse = zip(*systems, strict=True)
    A, Q, C, covariance = (torch.block_diag(*own) for own in (A, Q, C, covariance))
    return System(A, Q, C, torch.cat(offset), torch.cat(R), torch.cat(mean), covariance, diffuse[0])
