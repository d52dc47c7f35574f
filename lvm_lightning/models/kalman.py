"""Factor analysis through time."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from lvm_lightning._options import checked
from lvm_lightning.data.schema import Needs
from lvm_lightning.data.series.clock import Clock
from lvm_lightning.data.series.sequences import Sequences
from lvm_lightning.data.splits.parts import Part
from lvm_lightning.data.text import listed
from lvm_lightning.errors import InputError
from lvm_lightning.functional.kalman import inference, starts
from lvm_lightning.functional.kalman.backtest import candidate_seasons, horizon_for
from lvm_lightning.functional.kalman.choice import choose
from lvm_lightning.functional.kalman.inference import Gaussian, Posterior, System
from lvm_lightning.functional.kalman.learning import Freedom
from lvm_lightning.functional.kalman.likelihood import Steps
from lvm_lightning.functional.memory import require_matrices
from lvm_lightning.functional.parallel_analysis import parallel_analysis
from lvm_lightning.functional.sampling import thin
from lvm_lightning.models.kalman_fit import StateSpaceEM
from lvm_lightning.models.kalman_review import Record, naive_season, rolling_record
from lvm_lightning.nn.series_coding import Predictive
from lvm_lightning.nn.state_space import OPTIONS, Matrix, given_parameters, implied_states

Series = Tensor | Sequences


class StateSpaceModule(StateSpaceEM):
    """z_t ~ N(A z_t-1, Q), x_t ~ N(C z_t + B u_t + offset, R), in the data's own units. u_t are any regressors.

    Its methods take one series (steps, columns), or several (series, steps, columns), and answer step by step.
    docs/kalman.md has the options.
    """

    exhibits: ClassVar[tuple[str, ...]] = ("kalman",)
    name = "kalman"
    title = "State-space model"
    _latent_title = "states"
    needs = Needs(time=True, all_rows=True, labels=False)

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
        super().__init__(max_iter, tol)
        self.save_hyperparameters(logger=False)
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
        idle = {} if self.season else {"harmonics": "with a season"}
        return idle if self.hparams["observation_covariance"] is None else idle | {"noise": "where R is learned"}

    @property
    def structure(self) -> str:
        """As it was given, or as structure=auto chose it."""
        if not len(self.system.choice):
            return self.hparams["structure"]
        return "local_trend" if self.system.choice[0] else "local_level"

    @property
    def season(self) -> float | None:
        """In steps."""
        if len(self.system.choice):
            return self.system.choice[1].item() or None
        return self.hparams["season"] and self._clock.in_steps(self.hparams["season"])

    @property
    def _clock(self) -> Clock:
        return self.schema.timing.clock if self.schema.timing else Clock()

    @property
    def _parts(self) -> list[tuple[str, Tensor]] | None:
        if self.structure == "dynamic_factor":
            return None
        return starts.components(self.structure == "local_trend", self.season, self.hparams["harmonics"])

    @property
    def latent_dim(self) -> int:
        return len(self.system.get().A)

    # The fit

    def _initialize(self, rows: Tensor) -> None:
        width = self.schema.width
        require_matrices(
            20, width, self.device, f"The noise of {width:,} columns", "fit fewer, or their first components"
        )

    def _choose(self, steps: Steps) -> None:
        if self.structure == "auto":
            seasons: list[float | None] = [self.season]
            seasons += [] if self.season else candidate_seasons(steps, self._clock.seasons())
            trend, season, self.coding.logged = choose(steps, seasons, self.hparams["harmonics"])
            self.system.choice = steps.x.new_tensor([trend, season or 0])

    def _start(self, data: starts.Series, series: int) -> tuple[System, list[Freedom]]:
        (steps, width), options = data.filled.shape, self.hparams
        if self._parts:
            size = width * starts.states_in(self._parts)
        else:
            size = options["latent_dim"] or implied_states(options, width) or self._suggested_size()
        side = size + width * len(self.coding.scale)  # a coefficient takes the room of a state
        require_matrices(30 * steps, side, self.device, f"{steps:,} steps of {side:,} states", "use fewer of either")
        given = given_parameters(options, size, width, self.device)
        system, ties = (
            starts.structural(self._parts, data) if self._parts else (starts.dynamic_factor(size, data, given), None)
        )
        system = system._replace(**given, diffuse=system.diffuse and "initial_covariance" not in given)
        floor = starts.NOISE_FLOOR * data.change
        diagonal = not (system.R - system.R.diag().diag()).any() if "R" in given else options["noise"] == "diagonal"
        if torch.linalg.cholesky_ex(system.R).info:
            system = system._replace(R=system.R + floor.diag())
        states = list(range(size))

        # Where A and C are free to make up for any Q, it stays I and sets the states' scale.
        learns_q = "Q" not in given and bool(self._parts or "C" in given or ("A" in given and system.A.any()))
        loadings = [] if self._parts or "C" in given else states + [size] * ("offset" not in given)
        learns_start = series >= 2 * size + 2 and not system.diffuse  # one series shows nothing of its spread
        freedom = [
            Freedom([] if self._parts or "A" in given else states, 1e-9 * system.Q.diag() if learns_q else None, ties),
            Freedom(
                loadings, None if "R" in given else floor, torch.arange(width, device=self.device) if diagonal else None
            ),
            Freedom(
                [0] * (learns_start and "initial_mean" not in given),
                1e-6 * system.initial_covariance.diag() if learns_start and "initial_covariance" not in given else None,
            ),
        ]
        return system._replace(diagonal=diagonal), freedom

    def _suggested_size(self) -> int:
        return max(1, parallel_analysis(thin(self._sample, 10_000).double())[0]) if self.schema.width > 1 else 1

    def _finish(self) -> None:
        system, options = self.system.get(), self.hparams
        self.fit_statistics = {"n_components": self.latent_dim}
        self._note_structure()
        at_floor = (
            (system.R.diagonal() / self._state["noise_floor"].to(system.R) - 1).abs() < 0.5 if self._state else []
        )
        if names := [name for name, low in zip(self.schema.value_names, at_floor, strict=False) if low]:
            self.notes.append(f"The states follow {listed(names)} exactly: the observation noise is at its floor.")
        radius = float(torch.linalg.eigvals(system.A.cpu()).abs().max())
        if radius > 1.0001 and options["transition_matrix"] is None and not self._parts:
            self.notes.append(
                f"The states grow by {radius - 1:.2%} a step, and so do the forecasts; for series with a trend, try "
                "structure=local_trend, or fit their differences."
            )

    def _note_structure(self) -> None:
        season, given = self.season, self.hparams["season"]
        if len(self.system.choice):
            logged = [
                repr(name) for name, is_so in zip(self.schema.value_names, self.coding.logged, strict=True) if is_so
            ]
            self.notes.append(
                f"structure=auto chose a {self.structure.replace('_', ' ')} with "
                + (f"a season of {season:g} steps" if season else "no season")
                + (f", on the logarithm of {listed(logged)}." if logged else ", in the data's own units.")
            )
        if given and season != given:
            self.notes.append(f"season={given:g} is taken as {season:g} steps, as the times skip some days or hours.")
        start = self.system.get().initial_covariance.diagonal()
        if season and (self.system.end_covariance.diagonal(dim1=1, dim2=2) > 1e9 * start).any():
            self.notes.append(
                f"Some steps of the season of {season:g} are never observed in a series, so their forecasts are "
                "arbitrary. Check the season against the step of the times, or lower harmonics."
            )

    def _review(self, train: Part) -> None:
        assert train.sequences is not None
        series, known = train.sequences.to(self.device), [*filter(None, [self.season]), *self._clock.seasons()]
        season = naive_season(self.coding, series, known)
        horizon = horizon_for(season, max(series.lengths()))
        self.fit_statistics |= {"naive_season": season, "rolling_horizon": horizon}
        self._compare_with_naive("train", train)
        self._note_still_levels(len(train))

    def _note_still_levels(self, steps: int) -> None:
        system = self.system.get()
        if self.structure == "local_level" and self.hparams["transition_covariance"] is None and steps < 200:
            is_still = steps * system.Q.diagonal().view(len(system.C), -1)[:, 0] < 1e-3 * system.R.diagonal()
            if still := [repr(self.schema.value_names[j]) for j in is_still.nonzero()[:, 0].tolist()]:
                self.notes.append(
                    f"The level of {listed(still)} is estimated not to move, which {steps} steps cannot tell from a "
                    "slow drift. If it does drift, the level's band and the standard errors are too narrow."
                )

    def _review_held_out(self, parts: dict[str, Part]) -> None:
        for name, part in parts.items():
            self._compare_with_naive(name, part)

    def _rolling_record(self, name: str, part: Part) -> Record | None:
        assert part.sequences is not None
        season, horizon = (int(self.fit_statistics[key]) for key in ("naive_season", "rolling_horizon"))
        return rolling_record(
            self.system.get(), self.coding, part.sequences.to(self.device), name != "train", season, horizon
        )

    def _compare_with_naive(self, name: str, part: Part) -> None:
        if (record := self._rolling_record(name, part)) is None:
            return
        pooled = zip(record.rmse.square().nanmean(1).sqrt().tolist(), record.coverage.nanmean(1).tolist(), strict=True)
        for whose, (rmse, coverage) in zip(("rolling", "naive"), pooled, strict=True):
            self.fit_statistics |= {f"{name}/{whose}_rmse": rmse, f"{name}/{whose}_coverage": coverage}
        (ours, rule), names = record.rmse, self.schema.value_names
        is_worse = ours > 1.02 * rule + 1e-6 * ours.new_tensor([column.scale for column in self.schema.columns])
        if worse := [f"{names[j]!r} ({ours[j]:.3g} against {rule[j]:.3g})" for j in is_worse.nonzero()[:, 0].tolist()]:
            season, advice = self.fit_statistics["naive_season"], "Try structure=auto."
            if self.hparams["structure"] == "auto":
                advice = "structure=auto found nothing better" + " for all columns at once" * (len(names) > 1) + "."
            self.notes.append(
                f"On the {'training' if name == 'train' else name} steps this fit forecasts worse than the seasonal "
                f"naive rule, which repeats the last {f'{season} values' if season > 1 else 'value'}: the RMSE is "
                f"higher for {listed(worse, 4)}. {advice}"
            )

    # The fitted model

    def _posterior(self, x: Series, ends: Gaussian | None = None) -> tuple[Posterior, Steps, Tensor]:
        """Also the coded steps, and which are asked for. With `ends`, the series go on from those states."""
        given, system = Sequences.of(x).to(self.system.form.device), self.system.get()
        steps, start = self.coding(given), None
        if ends is not None:
            system = inference.continued(system, Gaussian(ends.mean[..., 0], ends.covariance))
            start = system.A @ ends.mean[..., 1:]
        return steps.posterior(system, self.coding.get(), start), steps, given.asked

    def _predictive(self, steps: Steps, mean: Tensor, variance: Tensor) -> Predictive:
        return Predictive(mean + steps.design @ self.coding.coefficient_mean.T, variance, self.coding.logged)

    def log_likelihood(self, x: Series) -> Tensor:
        """log p(x_t | x_1..t-1) of each step's observed cells, at the coefficients' estimates."""
        posterior, steps, asked = self._posterior(x)
        return (posterior.log_densities() + self.coding.log_jacobian(steps))[asked]

    def filter(self, x: Series) -> Gaussian:
        """The mean and covariance of p(z_t | x_1..t)."""
        posterior, _, asked = self._posterior(x)
        return Gaussian(*(part[asked] for part in posterior.filtered()))

    def smooth(self, x: Series) -> Gaussian:
        """The mean and covariance of p(z_t | the whole series)."""
        posterior, _, asked = self._posterior(x)
        return Gaussian(*(part[asked] for part in posterior.smoothed))

    def embed(self, x: Series) -> tuple[Tensor, Tensor]:
        states = self.smooth(x)
        return states.mean, states.std()

    def decode(self, z: Tensor) -> Tensor:
        """With any inputs at their training mean."""
        system = self.system.get()
        return self.coding.undo(z.to(system.C) @ system.C.T + system.offset)

    def reconstruct(self, x: Series) -> Tensor:
        posterior, steps, asked = self._posterior(x)
        return self._predictive(steps, *posterior.signal(posterior.smoothed_columns)).quantile(0)[asked]

    def impute(self, x: Series) -> tuple[Tensor, Tensor]:
        """The steps with their gaps filled, and each cell's standard deviation."""
        posterior, steps, asked = self._posterior(x)
        cells, given = self._predictive(steps, *posterior.cells()), Sequences.of(x).steps.to(steps.x)
        return cells.mean().where(given.isnan(), given)[asked], cells.std().where(given.isnan(), 0)[asked]

    def forecast(self, steps: int, x: Series | None = None, inputs: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The mean and standard deviation (series, steps, columns) after the training series, or after x.

        A model with regressors needs their future values, as `inputs` (series, steps, inputs).
        """
        ahead = self._ahead(steps, x, inputs)
        return ahead.mean(), ahead.std()

    def _ahead(self, steps: int, x: Series | None = None, inputs: Tensor | None = None) -> Predictive:
        ends = self.system.ends() if x is None else self._posterior(x)[0].ends()
        require_matrices(
            20 * steps * len(ends.mean), self.latent_dim, self.device, "The forecast", "ask for fewer steps"
        )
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
        """One series of n steps, with any inputs at their training mean."""
        return self.coding.undo(inference.sample(self.system.get(), n))

    def state_names(self) -> list[str]:
        if (parts := self._parts) is None:
            return [f"z{j + 1}" for j in range(self.latent_dim)]
        names = [["level", "slope"] if name in ("level", "trend") else [name, f"{name} ahead"] for name, _ in parts]
        own = [name for pair, (_, matrix) in zip(names, parts, strict=True) for name in pair[: len(matrix)]]
        return [f"{column} {name}" for column in self.schema.value_names for name in own]
