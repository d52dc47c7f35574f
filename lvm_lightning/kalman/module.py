"""Factor analysis through time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from lvm_lightning._options import checked
from lvm_lightning.core.numerics import threads
from lvm_lightning.core.numerics.memory import require_matrices
from lvm_lightning.core.numerics.tracing import shows_any
from lvm_lightning.core.tasks import latent_names
from lvm_lightning.core.training import processes
from lvm_lightning.core.training.inference import FitState, Inference
from lvm_lightning.core.training.passes import has_levelled_off
from lvm_lightning.data.series.clock import Clock
from lvm_lightning.data.series.sequences import Sequences
from lvm_lightning.data.splits.parts import Part
from lvm_lightning.data.statistics import logarithms
from lvm_lightning.data.text import listed
from lvm_lightning.errors import InputError
from lvm_lightning.kalman import blocks, diagnostics, learning, starts, uncertainty
from lvm_lightning.kalman.backtest import horizon_for
from lvm_lightning.kalman.choice import JUDGED_STEPS
from lvm_lightning.kalman.coding import SeriesCoding
from lvm_lightning.kalman.fitted import CellPredictive, FittedSystem
from lvm_lightning.kalman.given import Matrix, has_steps, implied_states, is_partly_learned
from lvm_lightning.kalman.inference import GaussianStates, KalmanSmoother
from lvm_lightning.kalman.learning import Learnable
from lvm_lightning.kalman.likelihood import SeriesLikelihood
from lvm_lightning.kalman.search import Found, factors_in, search
from lvm_lightning.kalman.series import AllSeries, SeriesModule
from lvm_lightning.kalman.starts import TRENDS, Structure
from lvm_lightning.kalman.state_space import starting_point
from lvm_lightning.kalman.steps import Steps
from lvm_lightning.kalman.submodels import Submodel, Submodels, side_by_side
from lvm_lightning.kalman.system import OPTIONS, System

Series = Tensor | Sequences

_ROUND = 100  # iterations in an epoch
_SLOW = 0.8  # EM is slow once a step gains this share of the last one's gain
_MATRICES = tuple(option for option, _ in OPTIONS.values())


@dataclass
class KalmanState(FitState):
    uses_lbfgs: bool = False
    noise_floor: Tensor | None = None


class _Rounds(AllSeries):
    state_type = KalmanState


class StateSpaceModule(SeriesModule):
    """A linear-Gaussian state-space model: z_t ~ N(A z_t-1, Q) and x_t ~ N(C z_t + B u_t + offset, R).

    u_t are any regressors. By default the model finds its own structure, and its forecasts average the candidates. A
    parameter that is given, as a number, a diagonal or a matrix in the data's own units, is held, and EM learns the
    others. An entry that is NaN is learned too. A, Q, C, R and the offset may have a first axis of steps, whose entry t
    is for step t of each series, or leads from it to the next.

    The methods take one series (steps, columns) or several (series, steps, columns), and answer step by step.

    Parameters
    ----------
    latent_dim : int or None
        The number of states of a dynamic factor model. None takes as many as the columns call for.
    structure : {"auto", "dynamic_factor", "local_level", "drift", "damped_trend", "local_trend"}
        Whether shared factors drive all columns, or each has its own level, whose slope is 0, is constant, dies away
        or wanders. "auto" weighs them all, with seasons and logarithms. Beside `latent_dim` or a given matrix it
        means "dynamic_factor", the general model.
    season : float or None
        The length in steps, such as 12 or 52.18, of a season that is added to a level or a trend.
    harmonics : int or None
        The number of waves that make up the season. They share one variance. None takes up to 6.
    noise : {"diagonal", "full"}
        The form of a learned R.
    transition_matrix : number, array or None
        The matrix A.
    transition_covariance : number, array or None
        The covariance Q.
    observation_matrix : number, array or None
        The matrix C. If it is given, the offset is 0 unless that is given too.
    observation_covariance : number, array or None
        The covariance R.
    offset : number, array or None
        The offset of x.
    initial_mean : number, array or None
        The mean of the state at the first step.
    initial_covariance : number, array or None
        The covariance of the state at the first step.
    parameter_uncertainty : bool
        Whether intervals and draws allow for the uncertainty of the learned parameters and of the structure. False
        takes the estimates as known, as most other tools do, and forecasts with the likeliest structure alone.
    quasi_newton : bool
        Whether L-BFGS on the exact gradient takes over once EM has become slow.
    max_iter : int
        The largest number of iterations of EM and L-BFGS together.
    tol : float
        The fit has converged when its iterations gain less than about this, in nats per step of the series.

    Examples
    --------
    >>> import lightning, torch
    >>> rows = torch.randn(100, 1).cumsum(0) + torch.randn(100, 1)
    >>> module = StateSpaceModule(structure="local_level")
    >>> lightning.Trainer(max_epochs=10, barebones=True).fit(module, torch.utils.data.DataLoader(rows, 100))
    >>> module.forecast(12)[0].shape
    torch.Size([1, 12, 1])
    """

    report_sections = ("kalman",)
    name = "kalman"
    title = "State-space model"
    latent_title = "states"
    inference: Any
    steps_seen: Tensor  # of each series, where a matrix varies
    choice: Tensor  # of a search, for each column: its trend's place in TRENDS, its season or 0, and 1 for a deviation

    @checked
    def __init__(
        self,
        *,
        latent_dim: PositiveInt | None = None,
        structure: Literal["auto", "dynamic_factor", "local_level", "drift", "damped_trend", "local_trend"] = "auto",
        season: Annotated[float, Field(ge=2)] | None = None,
        harmonics: PositiveInt | None = None,
        noise: Literal["diagonal", "full"] = "diagonal",
        transition_matrix: Matrix | None = None,
        transition_covariance: Matrix | None = None,
        observation_matrix: Matrix | None = None,
        observation_covariance: Matrix | None = None,
        offset: Matrix | None = None,
        initial_mean: Matrix | None = None,
        initial_covariance: Matrix | None = None,
        parameter_uncertainty: bool = True,
        quasi_newton: bool = True,
        max_iter: PositiveInt = 2000,
        tol: NonNegativeFloat = 1e-7,
    ) -> None:
        super().__init__(max_iter, tol)
        self.save_hyperparameters()
        self._require_options_to_agree()

    def _require_options_to_agree(self) -> None:
        structure, seasonal = self.hparams["structure"], ("season", "harmonics")
        of_factors: tuple[str, ...] = ("latent_dim", "transition_matrix", "observation_matrix")
        refused, remedy = of_factors, "use dynamic_factor"
        if structure in ("drift", "damped_trend"):
            refused, remedy = ("latent_dim", *_MATRICES), "use dynamic_factor, local_level or local_trend"
        elif structure in ("auto", "dynamic_factor"):
            refused = () if self._searches else seasonal
            structure, remedy = "dynamic_factor", "use local_level or local_trend"
        for option in (option for option in refused if self.hparams[option] is not None):
            implied = ", which a given matrix or latent_dim means" if structure != self.hparams["structure"] else ""
            if held := [name for name in of_factors if self.hparams[name] is not None]:  # the trends refuse these too
                remedy = "use dynamic_factor" if option in held else f"leave out {' and '.join(held)} and {remedy}"
            raise InputError(f"{option} does not apply to structure={structure}{implied}; leave it out, or {remedy}.")

    @property
    def _varies(self) -> bool:
        return has_steps(self.hparams)

    def _idle_options(self) -> dict[str, str]:
        idle = {} if self.hparams["season"] or self.hparams["structure"] == "auto" else {"harmonics": "with a season"}
        if self._varies or is_partly_learned(self.hparams):
            idle["quasi_newton"] = "where no given matrix has NaN or an axis of steps"
        return idle if self.hparams["observation_covariance"] is None else idle | {"noise": "where R is not given"}

    @property
    def _holds_nothing(self) -> bool:
        return all(self.hparams[option] is None for option in ("latent_dim", *_MATRICES))

    @property
    def _searches(self) -> bool:
        return self.hparams["structure"] in ("auto", "drift", "damped_trend") and self._holds_nothing

    @property
    def structures(self) -> list[Structure]:
        """Each column's structure, as it was given or chosen. A dynamic factor model has none."""
        if (trend := self.hparams["structure"]) in ("local_level", "local_trend"):
            return [Structure(trend, self._given_season)] * self.schema.width
        return [
            Structure(TRENDS[int(j)], season or None, bool(deviates)) for j, season, deviates in self.choice.tolist()
        ]

    @property
    def _given_season(self) -> float | None:
        return self.hparams["season"] and self._clock.in_steps(self.hparams["season"])

    @property
    def _clock(self) -> Clock:
        return self.schema.timing.clock if self.schema.timing else Clock()

    @property
    def _parts(self) -> list[list[starts.Component]]:
        return [starts.components(structure, self.hparams["harmonics"]) for structure in self.structures]

    @property
    def latent_dim(self) -> int:
        return sum(model.system.states for model in self.submodels.estimates())

    # The fit

    def _build(self) -> None:
        self.submodels, self.coding = Submodels([Submodel()]), SeriesCoding(self.schema)
        self.register_buffer("choice", torch.zeros(0, 3, dtype=torch.float64))
        if self._varies:
            self.register_buffer("steps_seen", torch.zeros(0, dtype=torch.int64))

    def _coded(self, series: Sequences, before: Tensor | None = None) -> Steps:
        """`before` has the number of steps that precede each series, which matrices that vary must know."""
        return self.coding(series).numbered(before) if self._varies else self.coding(series)

    def _initialize(self, rows: Tensor) -> None:
        if self.hparams["noise"] == "full" or self.hparams["observation_covariance"] is not None:
            what, device = f"The noise of {self.schema.width:,} columns", self.trainer.strategy.root_device
            require_matrices(20, self.schema.width, device, what, "fit fewer, or learn it with noise=diagonal")

    def _new_inference(self) -> Inference:
        return _Rounds(self)

    def _fit(self, series: Sequences) -> None:
        if not self._in_first_pass:
            model = self.submodels.first.estimate
            return self._take_round(self._coded(series), Found(model.log_range, system=model.system))
        self.coding.measure(series)
        steps, declared = self._coded(series), self.coding.declared_logarithms()
        if self._varies:
            self.steps_seen = self.steps_seen.new_tensor(steps.lengths)
        found = self._search(steps, declared) if self._searches else Found(declared)
        if not found.submodels:
            return self._take_round(steps, found)
        self.submodels, self.converged = Submodels(found.submodels), True
        self._log_iteration(self._log_densities(steps).sum().item() / int((~steps.x.isnan()).any(1).sum()))

    def _search(self, steps: Steps, declared: Tensor) -> Found:
        self._require_memory(steps, 15 + len(self.coding.scale))
        level = [starts.components(Structure("local_level", None), None)]
        for own in map(steps.column, range(self.schema.width if self.coding.inputs else 0)):
            self._require_determined(SeriesLikelihood(own), starts.structural(level, starts.Summary.of(*own[:3])))
        with threads.only(_pool(steps, 7)):
            found = search(steps, self.schema, declared, self._given_season, self.hparams)
        chosen = [[TRENDS.index(own.trend), own.season or 0, own.deviates] for own in found.structures]
        self.choice = steps.x.new_tensor(chosen).view(-1, 3)
        return found

    def _take_round(self, steps: Steps, found: Found) -> None:
        """Take a round of iterations. In each, the processes smooth their own shares of the series."""
        scaled = steps.on_scale(found.log_range)
        likelihood = SeriesLikelihood(
            scaled, self.trainer.global_rank, self.trainer.world_size, partial(processes.gathered, trainer=self.trainer)
        )
        self._jacobian = (
            float(torch.as_tensor(logarithms.log_jacobian(steps.x, found.log_range)).sum()) / likelihood.rows
        )
        start, learnable = self._start(likelihood, found.system.states if found.system else found.factors)
        system, draws = found.system or start, []
        with threads.only(_pool(steps, system.states)):
            if not any(free.columns or free.floor is not None for free in learnable):
                self._log_per_step(likelihood.e_step(system).log_likelihood.item() / likelihood.rows)
                self.converged = True
            else:
                if self._in_first_pass and (self._varies or any(free.is_partial for free in learnable)):
                    self.inference.state.uses_lbfgs = True
                    self._log_per_step(likelihood.e_step(system).log_likelihood.item() / likelihood.rows)
                run = self._run_lbfgs if self.inference.state.uses_lbfgs else self._run_em
                system = run(system, likelihood, learnable)
                draws = self._draws(system, start, likelihood, learnable) if self._is_finished() else []
            estimate, *drawn = (FittedSystem.to(own, found.log_range, likelihood) for own in (system, *draws))
        self.submodels = Submodels([Submodel(estimate, drawn)])

    def _run_em(self, system: System, likelihood: SeriesLikelihood, learnable: list[Learnable]) -> System:
        """The E-step is the Kalman smoother, and the M-step regresses z_t on z_t-1 and x_t on z_t."""
        for _ in range(_ROUND):
            expected = likelihood.e_step(system)
            self._log_per_step(expected.log_likelihood.item() / likelihood.rows)
            self.converged = has_levelled_off(curve := self._curve(), self.tol)
            is_slow = len(curve) >= 10 and curve[-1] - curve[-2] > _SLOW * (curve[-2] - curve[-3])
            if self.hparams["quasi_newton"] and (is_slow or self._is_finished()):
                self.inference.state.uses_lbfgs, self.converged = True, False
            if self.inference.state.uses_lbfgs or self._is_finished():
                break
            parts = zip(learning.regressions(system), expected.each(), learnable, strict=True)
            system = learning.with_regressions(system, [learning.m_step(*part) for part in parts])
        return system

    def _run_lbfgs(self, system: System, likelihood: SeriesLikelihood, learnable: list[Learnable]) -> System:
        left = min(_ROUND, self.max_iter - len(self._curve()))
        system, found = likelihood.quasi_newton(system, learnable, left, 0.01 * self.tol, self._log_per_step)
        # L-BFGS may stall because of its coordinates, so only a round that gains next to nothing is the last.
        self.converged = found.value <= self.tol * (10 if found.converged else left)
        return system

    def _draws(
        self, system: System, start: System, likelihood: SeriesLikelihood, learnable: list[Learnable]
    ) -> list[System]:
        count = uncertainty.draw_count(likelihood.rows, max(part.numel() for part in system.typical()[:5]))
        if not (count and self.hparams["parameter_uncertainty"]):
            return []
        if self.structures and self._holds_nothing and system.has_diagonal_noise and not self._searches:
            return uncertainty.of_variances(
                system, likelihood.steps, self.structures[0], self.hparams["harmonics"], count
            )
        return uncertainty.by_laplace(system, start, likelihood, learnable, count)

    def _log_per_step(self, log_likelihood: float) -> None:
        self._log_iteration(log_likelihood + self._jacobian)

    def _start(self, likelihood: SeriesLikelihood, size: int | None) -> tuple[System, list[Learnable]]:
        steps, parts = likelihood.steps, self._parts
        size = size or sum(len(starts.state_names(own)) for own in parts) or self._suggested_size()
        self._require_memory(steps, size + self.schema.width * len(self.coding.scale))  # a coefficient is as a state
        data = starts.Summary.of(*steps[:3])
        start, learnable = starting_point(self.hparams, parts, size, data, len(steps.lengths))
        if self._in_first_pass:
            self._require_determined(likelihood, start)
            self.inference.state.noise_floor = starts.NOISE_FLOOR * data.change
        return start, learnable

    def _suggested_size(self) -> int:
        size = self.hparams["latent_dim"] or implied_states(self.hparams, self.schema.width)
        return size or (1 if self.schema.width == 1 else factors_in(self._sample))

    def _require_memory(self, steps: Steps, states: int) -> None:
        what = f"{len(steps.x):,} steps of {states:,} states"
        require_matrices(
            6 * len(steps.x) + 24 * min(len(steps.x), blocks.FEWEST_STEPS),
            states,
            self.device,
            what,
            "use fewer of either",
        )

    def _require_determined(self, likelihood: SeriesLikelihood, system: System) -> None:
        if names := [repr(self.coding.names()[j]) for j in likelihood.undetermined(system)]:
            raise InputError(
                f"The effect of {listed(names)} cannot be estimated: in the training steps it is constant, or the "
                "other inputs, the trend or the season could take its place. Leave it out."
            )

    def _finish(self) -> None:
        self.fit_statistics = {"n_components": self.latent_dim}
        self.notes += [
            *diagnostics.on_seasons(self),
            *diagnostics.on_parameters(self, self.inference.state.noise_floor),
        ]

    def _choices(self) -> list[str]:
        return list(diagnostics.choices(self)) if self._searches and self.hparams["structure"] == "auto" else []

    def _held_data(self) -> str:
        return "the name and the last state of each series"

    def _review(self, train: Part) -> None:
        assert train.sequences is not None
        known = [*dict.fromkeys(own.season for own in self.structures if own.season), *self._clock.seasons()]
        season = diagnostics.naive_season(steps := self.coding(train.sequences.to(self.device)), known)
        self.fit_statistics |= {"naive_season": season, "rolling_horizon": horizon_for(season, max(steps.lengths))}
        diagnostics.compare_with_naive(self, "train", train)

    def _review_held_out(self, parts: dict[str, Part]) -> None:
        for name, part in parts.items():
            diagnostics.compare_with_naive(self, name, part)

    # The fitted model

    def _steps(self, x: Series, before: Tensor | None = None) -> tuple[Steps, Tensor | slice]:
        """Return the coded steps, and which of them are asked for."""
        given = Sequences.of(x).to(self.choice.device)
        steps, (low, _) = self._coded(given, before), self.submodels.log_range()
        if shows_any(is_outside := (steps.x <= 0) & (low == 0)):
            step, j = is_outside.nonzero()[0].tolist()
            raise InputError(
                f"{self.schema.value_names[j]!r} is {steps.x[step, j]:g} at step {step + 1}, and the model takes its "
                "logarithm. Make that cell missing, or fit again with the column as real."
            )
        return steps, slice(None) if given.asks_for_all() else given.asked

    def _log_densities(self, steps: Steps) -> Tensor:
        return sum(part.estimate.log_densities(own) for part, own in self.submodels.with_columns(steps))  # type: ignore[return-value]

    def log_likelihood(self, x: Series) -> Tensor:
        """Return log p(x_t | x_1..t-1) of each step's observed cells, at the estimated parameters."""
        steps, asked = self._steps(x)
        return self._log_densities(steps)[asked]

    def _states(self, x: Series, smooths: bool, with_draws: bool = True) -> list[GaussianStates]:
        """Return each submodel's states. Their means do not depend on the draws."""
        steps, asked = self._steps(x)
        states = (
            part.states(partial(FittedSystem.states, steps=own, smooths=smooths), with_draws)
            for part, own in self.submodels.with_columns(steps)
        )
        return [GaussianStates(mean[asked], covariance[asked]) for mean, covariance in states]

    def filter(self, x: Series) -> GaussianStates:
        """Return the mean and covariance of p(z_t | x_1..t)."""
        return side_by_side(self._states(x, smooths=False))

    def smooth(self, x: Series) -> GaussianStates:
        """Return the mean and covariance of p(z_t | the whole series)."""
        return side_by_side(self._states(x, smooths=True))

    def embed(self, x: Series) -> tuple[Tensor, Tensor]:
        states = self._states(x, smooths=True)
        return torch.cat([own.mean for own in states], 1), torch.cat([own.std() for own in states], 1)

    def decode(self, z: Tensor) -> Tensor:
        """Return C z + offset, with any inputs at their training mean."""
        models = self.submodels.estimates()
        if models[0].system.varying().keys() & {"C", "offset"}:
            raise InputError("C or the offset varies, so a state alone gives no row; use reconstruct on the series.")
        pairs = zip(models, z.to(self.choice).split([model.system.states for model in models], -1), strict=True)
        return torch.cat([model.in_own_units(own @ model.system.C.T + model.system.offset) for model, own in pairs], -1)

    def _signal(self, steps: Steps, with_draws: bool, at: Tensor | slice = slice(None)) -> CellPredictive:
        """Return the distribution of the steps without their noise."""
        return self._smoothed(lambda posterior: posterior.signal(posterior.smoothed_columns), steps, with_draws, at)

    def _smoothed(
        self, cells: Callable[[KalmanSmoother], Any], steps: Steps, with_draws: bool, at: Any
    ) -> CellPredictive:
        return self.submodels.predictive(
            lambda model, steps: tuple(part[at] for part in model.smoothed(cells, steps)), steps, with_draws
        )

    def reconstruct(self, x: Series) -> Tensor:
        steps, asked = self._steps(x)
        return self._signal(steps, False, asked).quantile(0)

    def impute(self, x: Series) -> tuple[Tensor, Tensor]:
        """Return the steps with their gaps filled, and each cell's standard deviation."""
        steps, asked = self._steps(x)
        is_gap, mean, std = steps.x.isnan(), steps.x.clone(), torch.zeros_like(steps.x)
        if (at := is_gap.any(1)).any():
            cells = self._smoothed(KalmanSmoother.cells, steps, True, at)
            mean[is_gap], std[is_gap] = cells.mean()[is_gap[at]], cells.std()[is_gap[at]]
        return mean[asked], std[asked]

    @property
    def _draws_its_parameters(self) -> bool:
        """Whether the draws of gaps leave out no uncertainty that matters."""
        is_long = self._fitted_with.get("rows", 0) > JUDGED_STEPS
        return is_long or bool(self.submodels.first.draws.models())

    def _draw_gaps(self, x: Series) -> Tensor:
        steps, asked = self._steps(x)
        return torch.cat([part.draw_gaps(own) for part, own in self.submodels.with_columns(steps)], 1)[asked]

    def forecast(self, steps: int, x: Series | None = None, inputs: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the forecast and its standard error (series, steps, columns) after the training series, or after x.

        A model with regressors needs their future values, as `inputs` (series, steps, inputs).
        """
        ahead = self._ahead(steps, x, inputs)
        return ahead.mean(), ahead.std()

    def _ahead(self, steps: int, x: Series | None = None, inputs: Tensor | None = None) -> CellPredictive:
        past, models = None if x is None else self._steps(x)[0], self.submodels.estimates()
        series = len(models[0].ends.mean if past is None else past.lengths)
        size = max(model.system.states + 2 for model in models)
        require_matrices(20 * steps * series, size, self.device, "The forecast", "ask for fewer steps")
        unseen = self.choice.new_full((series, steps, self.schema.width), torch.nan)
        before = getattr(self, "steps_seen", None) if past is None else torch.tensor(past.lengths)
        future = self._coded(
            replace(Sequences.of(unseen), inputs=None if inputs is None else inputs.flatten(0, 1)), before
        )
        return self.submodels.ahead(future, past, (series, steps))

    def update(self, x: Series, series: Any = slice(None)) -> GaussianStates:
        """Append steps to the training series, or to some of them, and give their filtered states."""
        steps, asked = self._steps(x, self.steps_seen[series] if self._varies else None)
        states = side_by_side([part.update(own, series) for part, own in self.submodels.with_columns(steps)])
        if self._varies:
            self.steps_seen[series] += self.steps_seen.new_tensor(steps.lengths)
        return GaussianStates(*(part[asked] for part in states))

    def sample(self, n: int) -> Tensor:
        """Draw one series of n steps, with any inputs at their training mean."""
        return torch.cat([part.sample(n) for part in self.submodels], 1)

    def _coefficients(self) -> tuple[Tensor, Tensor]:
        """Return the coefficients and their standard errors for one unit of each input, both (columns, regressors)."""
        mean, std = map(torch.cat, zip(*(part.coefficients() for part in self.submodels), strict=True))
        return mean / self.coding.scale, std / self.coding.scale

    @property
    def latent_names(self) -> list[str]:
        columns = zip(self.schema.value_names, self._parts, strict=False)
        return [f"{column} {name}" for column, own in columns for name in starts.state_names(own)] or latent_names(
            self.latent_dim
        )


def _pool(steps: Steps, states: int) -> threads.Pool:
    """Most operations are too small to share out."""
    return "torch" if len(steps.x) * states**2 > 100_000 else "none"
