"""Factor analysis through time."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from lvm_lightning._options import checked
from lvm_lightning.data.series.clock import Clock
from lvm_lightning.data.series.sequences import Sequences
from lvm_lightning.data.splits.parts import Part
from lvm_lightning.data.text import listed
from lvm_lightning.errors import InputError
from lvm_lightning.functional import threads
from lvm_lightning.functional.kalman import inference, learning, starts
from lvm_lightning.functional.kalman.backtest import candidate_seasons, horizon_for
from lvm_lightning.functional.kalman.blocks import Answer, by_blocks
from lvm_lightning.functional.kalman.choice import choose
from lvm_lightning.functional.kalman.inference import Gaussian, Posterior, System
from lvm_lightning.functional.kalman.learning import Learnable
from lvm_lightning.functional.kalman.likelihood import Likelihood, Steps
from lvm_lightning.functional.memory import require_matrices
from lvm_lightning.functional.parallel_analysis import parallel_analysis
from lvm_lightning.functional.sampling import thin
from lvm_lightning.models.diagnostics import kalman as diagnostics
from lvm_lightning.nn.series_coding import Predictive, SeriesCoding
from lvm_lightning.nn.state_space import OPTIONS, Matrix, StateSpace, implied_states, starting_point
from lvm_lightning.training.em import has_levelled_off
from lvm_lightning.training.passes import FitState
from lvm_lightning.training.series import SeriesModule

Series = Tensor | Sequences

_ROUND = 100  # iterations in an epoch
_SLOW = 0.8  # EM is slow once a step gains this share of the last one's gain


@dataclass
class KalmanState(FitState):
    uses_lbfgs: bool = False
    noise_floor: Tensor | None = None


class StateSpaceModule(SeriesModule):
    """A linear-Gaussian state-space model: z_t ~ N(A z_t-1, Q) and x_t ~ N(C z_t + B u_t + offset, R).

    u_t are any regressors. The E-step is the Kalman smoother, and the M-step regresses z_t on z_t-1 and x_t on z_t.
    A parameter that is given, as a number, a diagonal or a matrix in the data's own units, is held. The methods take
    one series (steps, columns) or several (series, steps, columns), and answer step by step.

    Parameters
    ----------
    latent_dim : int or None
        The number of states of a dynamic factor model. None takes as many as parallel analysis finds.
    structure : {"dynamic_factor", "local_level", "local_trend", "auto"}
        Whether shared factors drive all columns, or each has its own level, or level and slope. "auto" chooses one of
        the last two, a season and a logarithm, by rolling-origin forecasts.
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

    exhibits = ("kalman",)
    name = "kalman"
    title = "State-space model"
    _latent_title = "states"
    _state: KalmanState
    _state_type = KalmanState

    @checked
    def __init__(
        self,
        *,
        latent_dim: PositiveInt | None = None,
        structure: Literal["dynamic_factor", "local_level", "local_trend", "auto"] = "dynamic_factor",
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
        quasi_newton: bool = True,
        max_iter: PositiveInt = 2000,
        tol: NonNegativeFloat = 1e-7,
    ) -> None:
        super().__init__()
        self.max_iter, self.tol = max_iter, tol
        self.save_hyperparameters()
        refused = {
            "dynamic_factor": ("season", "harmonics"),
            "auto": ("latent_dim", *(option for option, _ in OPTIONS.values())),
        }.get(structure, ("latent_dim", "transition_matrix", "observation_matrix"))
        for option in (option for option in refused if self.hparams[option] is not None):
            others = {"dynamic_factor": "local_level, local_trend or auto", "auto": "another structure"}
            raise InputError(
                f"{option} does not apply to structure={structure}; leave it out, or use "
                f"{others.get(structure, 'dynamic_factor')}."
            )

    def _idle_options(self) -> dict[str, str]:
        idle = {} if self.season or self.structure == "auto" else {"harmonics": "with a season"}
        return idle if self.hparams["observation_covariance"] is None else idle | {"noise": "where R is learned"}

    @property
    def structure(self) -> str:
        """The structure as it was given, or as structure=auto chose it."""
        if not len(self.system.choice):
            return self.hparams["structure"]
        return "local_trend" if self.system.choice[0] else "local_level"

    @property
    def season(self) -> float | None:
        """The season's length in steps."""
        if len(self.system.choice):
            return self.system.choice[1].item() or None
        return self.hparams["season"] and self._clock.in_steps(self.hparams["season"])

    @property
    def _clock(self) -> Clock:
        return self.schema.timing.clock if self.schema.timing else Clock()

    @property
    def _parts(self) -> list[starts.Component] | None:
        if self.structure == "dynamic_factor":
            return None
        return starts.components(self.structure == "local_trend", self.season, self.hparams["harmonics"])

    @property
    def latent_dim(self) -> int:
        return len(self.system.get().A)

    # The fit

    def _build(self) -> None:
        self.system, self.coding = StateSpace(), SeriesCoding(self.schema)

    def _initialize(self, rows: Tensor) -> None:
        what = f"The noise of {self.schema.width:,} columns"
        require_matrices(20, self.schema.width, self.device, what, "fit fewer, or their first components")

    def _fit(self, series: Sequences) -> None:
        """Take a round of iterations. In each, the processes smooth their own shares of the series."""
        if self._in_first_pass:
            self.coding.measure(series)
            self._choose_structure(self.coding(series))
        steps = self.coding(series)
        likelihood = Likelihood(steps, self.trainer.global_rank, self.trainer.world_size, self._gathered)
        self._jacobian = self.coding.log_jacobian(steps).sum().item() / likelihood.rows
        start, learnable = self._start(likelihood)
        # Most operations are too small to share out.
        with threads.only("torch" if len(steps.x) * len(start.A) ** 2 > 100_000 else "none"):
            if not any(free.columns or free.floor is not None for free in learnable):
                self._log_per_step(likelihood.e_step(start).log_likelihood.item() / likelihood.rows)
                self.converged = True
            else:
                (self._run_lbfgs if self._state.uses_lbfgs else self._run_em)(likelihood, learnable)
        found = likelihood.coefficients(self.system.get())
        self.coding.coefficient_mean, self.coding.coefficient_cov_sqrt = found
        last = [share.posterior(self.system.get(), found).ends() for share in likelihood.shares]
        self.system.end_mean, self.system.end_covariance = (torch.cat(parts) for parts in zip(*last, strict=True))

    def _run_em(self, likelihood: Likelihood, learnable: list[Learnable]) -> None:
        for _ in range(_ROUND):
            expected = likelihood.e_step(system := self.system.get())
            self._log_per_step(expected.log_likelihood.item() / likelihood.rows)
            self.converged = has_levelled_off(curve := self._curve(), self.tol)
            is_slow = len(curve) >= 10 and curve[-1] - curve[-2] > _SLOW * (curve[-2] - curve[-3])
            if self.hparams["quasi_newton"] and (is_slow or self._is_finished()):
                self._state.uses_lbfgs, self.converged = True, False
            if self._state.uses_lbfgs or self._is_finished():
                return
            parts = zip(learning.regressions(system), expected.each(), learnable, strict=True)
            self.system.set(learning.with_regressions(system, [learning.m_step(*part) for part in parts]))

    def _run_lbfgs(self, likelihood: Likelihood, learnable: list[Learnable]) -> None:
        left = min(_ROUND, self.max_iter - len(self._curve()))
        system, found = likelihood.quasi_newton(self.system.get(), learnable, left, 0.01 * self.tol, self._log_per_step)
        self.system.set(system)
        # L-BFGS may stall because of its coordinates, so only a round that gains next to nothing is the last.
        self.converged = found.value <= self.tol * (10 if found.converged else left)

    def _log_per_step(self, log_likelihood: float) -> None:
        self._log_iteration(log_likelihood + self._jacobian)

    def _is_finished(self) -> bool:
        return self.converged or len(self._curve()) >= self.max_iter

    def _choose_structure(self, steps: Steps) -> None:
        if self.structure == "auto":
            with threads.only("none"):
                seasons = [self.season, *([] if self.season else candidate_seasons(steps, self._clock.seasons()))]
                trend, season, logged = choose(steps, seasons, self.hparams["harmonics"])
            self.coding.logged |= logged
            self.system.choice = steps.x.new_tensor([trend, season or 0])

    def _start(self, likelihood: Likelihood) -> tuple[System, list[Learnable]]:
        data, (steps, width), parts = starts.Summary.of(*likelihood.steps), likelihood.steps.x.shape, self._parts
        size = width * starts.states_in(parts) if parts else self.hparams["latent_dim"] or self._suggested_size()
        side = size + width * len(self.coding.scale)  # a coefficient takes as much memory as a state
        require_matrices(30 * steps, side, self.device, f"{steps:,} steps of {side:,} states", "use fewer of either")
        start, learnable = starting_point(self.hparams, parts, size, data, len(likelihood.steps.lengths))
        if self._in_first_pass:
            if names := [repr(self.coding.names()[j]) for j in likelihood.undetermined(start)]:
                raise InputError(
                    f"The effect of {listed(names)} cannot be estimated: in the training steps it is constant, or the "
                    "other inputs, the trend or the season could take its place. Leave it out."
                )
            self.system.set(start)
            self._state.noise_floor = starts.NOISE_FLOOR * data.change
        return start, learnable

    def _suggested_size(self) -> int:
        if (size := implied_states(self.hparams, self.schema.width)) or self.schema.width == 1:
            return size or 1
        return max(1, parallel_analysis(thin(self._sample, 10_000).double())[0])

    def _finish(self) -> None:
        self.fit_statistics = {"n_components": self.latent_dim}
        self.notes += [*diagnostics.on_structure(self), *diagnostics.on_parameters(self, self._state.noise_floor)]

    def _held_data(self) -> str:
        return "the name and the last state of each series"

    def _review(self, train: Part) -> None:
        assert train.sequences is not None
        series, known = train.sequences.to(self.device), [*filter(None, [self.season]), *self._clock.seasons()]
        season = diagnostics.naive_season(self.coding, series, known)
        self.fit_statistics |= {"naive_season": season, "rolling_horizon": horizon_for(season, max(series.lengths()))}
        diagnostics.compare_with_naive(self, "train", train)
        self.notes += diagnostics.on_still_levels(self, len(train))

    def _review_held_out(self, parts: dict[str, Part]) -> None:
        for name, part in parts.items():
            diagnostics.compare_with_naive(self, name, part)

    # The fitted model

    def _posterior(self, x: Series, ends: Gaussian | None = None) -> tuple[Posterior, Steps, Tensor]:
        """Filter x, from the states `ends` if given. Also return the coded steps, and which of them are asked for."""
        given, system = Sequences.of(x).to(self.system.form.device), self.system.get()
        steps, start = self.coding(given), None
        if ends is not None:
            system = inference.continued(system, Gaussian(ends.mean[..., 0], ends.covariance))
            start = system.A @ ends.mean[..., 1:]
        return steps.posterior(system, self.coding.get(), start), steps, given.asked

    def _predictive(self, steps: Steps, mean: Tensor, variance: Tensor) -> Predictive:
        return Predictive(mean + steps.design @ self.coding.coefficient_mean.T, variance, self.coding.logged)

    def _by_step(self, x: Series, answer: Answer, smooths: bool) -> list[Tensor]:
        """Return the answer at the steps that are asked for."""
        given = Sequences.of(x).to(self.system.form.device)
        results = by_blocks(answer, self.coding(given), self.system.get(), self.coding.get(), smooths)
        return results if given.asks_for_all() else [result[given.asked] for result in results]

    def log_likelihood(self, x: Series) -> Tensor:
        """Return log p(x_t | x_1..t-1) of each step's observed cells, at the coefficients' estimates."""

        def answer(posterior: Posterior, steps: Steps) -> tuple[Tensor]:
            return (posterior.log_densities() + self.coding.log_jacobian(steps),)

        return self._by_step(x, answer, smooths=False)[0]

    def filter(self, x: Series) -> Gaussian:
        """Return the mean and covariance of p(z_t | x_1..t)."""
        return Gaussian(*self._by_step(x, lambda posterior, _: posterior.filtered(), smooths=False))

    def smooth(self, x: Series) -> Gaussian:
        """Return the mean and covariance of p(z_t | the whole series)."""
        return Gaussian(*self._by_step(x, lambda posterior, _: posterior.smoothed, smooths=True))

    def embed(self, x: Series) -> tuple[Tensor, Tensor]:
        states = self.smooth(x)
        return states.mean, states.std()

    def decode(self, z: Tensor) -> Tensor:
        """Return C z + offset, with any inputs at their training mean."""
        system = self.system.get()
        return self.coding.undo(z.to(system.C) @ system.C.T + system.offset)

    def reconstruct(self, x: Series) -> Tensor:
        def answer(posterior: Posterior, steps: Steps) -> tuple[Tensor]:
            return (self._predictive(steps, *posterior.signal(posterior.smoothed_columns)).quantile(0),)

        return self._by_step(x, answer, smooths=True)[0]

    def impute(self, x: Series) -> tuple[Tensor, Tensor]:
        """Return the steps with their gaps filled, and each cell's standard deviation."""

        def answer(posterior: Posterior, steps: Steps) -> tuple[Tensor, Tensor]:
            cells = self._predictive(steps, *posterior.cells())
            return cells.mean(), cells.std()

        (mean, std), series = self._by_step(x, answer, smooths=True), Sequences.of(x)
        given = series.steps[series.asked].to(mean)
        return mean.where(given.isnan(), given), std.where(given.isnan(), 0)

    def _draw_gaps(self, x: Series) -> Tensor:
        """Add to the gaps' means the errors that smoothing makes on simulated series (Durbin and Koopman, 2002)."""
        posterior, steps, asked = self._posterior(x)
        simulated = torch.cat([inference.sample(posterior.system, length) for length in steps.lengths])
        smoothed = Posterior(posterior.system, simulated.where(~steps.x.isnan(), torch.nan), steps.lengths).cells()[0]
        mean, variance = posterior.cells()
        return self._predictive(steps, mean + simulated - smoothed, variance).quantile(0)[asked]

    def forecast(self, steps: int, x: Series | None = None, inputs: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the mean and standard deviation (series, steps, columns) after the training series, or after x.

        A model with regressors needs their future values, as `inputs` (series, steps, inputs).
        """
        ahead = self._ahead(steps, x, inputs)
        return ahead.mean(), ahead.std()

    def _ahead(self, steps: int, x: Series | None = None, inputs: Tensor | None = None) -> Predictive:
        ends = self.system.ends() if x is None else self._posterior(x)[0].ends()
        matrices = 20 * steps * len(ends.mean)
        require_matrices(matrices, self.latent_dim, self.device, "The forecast", "ask for fewer steps")
        unseen = ends.mean.new_full((len(ends.mean), steps, self.schema.width), torch.nan)
        future = replace(Sequences.of(unseen), inputs=None if inputs is None else inputs.flatten(0, 1))
        posterior, coded, _ = self._posterior(future, ends)
        mean, variance, logged = self._predictive(coded, *posterior.signal(posterior.predicted_columns()))
        return Predictive(mean.view_as(unseen), (variance + posterior.system.R.diagonal()).view_as(unseen), logged)

    def update(self, x: Series, series: Any = slice(None)) -> Gaussian:
        """Append steps to the training series, or to some of them, and give their filtered states."""
        ends = Gaussian(*(part.clone() for part in self.system.ends()))
        posterior, _, asked = self._posterior(x, Gaussian(ends.mean[series], ends.covariance[series]))
        ends.mean[series], ends.covariance[series] = posterior.ends()
        self.system.end_mean, self.system.end_covariance = ends
        return Gaussian(*(part[asked] for part in posterior.filtered()))

    def sample(self, n: int) -> Tensor:
        """Draw one series of n steps, with any inputs at their training mean."""
        return self.coding.undo(inference.sample(self.system.get(), n))

    def _latent_names(self) -> list[str]:
        if (parts := self._parts) is None:
            return super()._latent_names()
        return [f"{column} {name}" for column in self.schema.value_names for part in parts for name in part.states]
