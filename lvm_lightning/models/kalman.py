"""Factor analysis through time."""

from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from lvm_lightning._options import checked
from lvm_lightning.data.sequences import Sequences
from lvm_lightning.data.splits import Needs
from lvm_lightning.data.table import listed
from lvm_lightning.errors import InputError
from lvm_lightning.functional.parallel_analysis import parallel_analysis
from lvm_lightning.functional.kalman import inference, starts
from lvm_lightning.functional.kalman.inference import Gaussian, Posterior, System
from lvm_lightning.functional.kalman.learning import Freedom
from lvm_lightning.functional.memory import require_matrices
from lvm_lightning.functional.sampling import thin
from lvm_lightning.models.kalman_fit import StateSpaceEM
from lvm_lightning.nn.state_space import Matrix, given_parameters, implied_states

Series = Tensor | Sequences


class StateSpaceModule(StateSpaceEM):
    """z_t ~ N(A z_t-1, Q), x_t ~ N(C z_t + offset, R), in the data's own units. docs/kalman.md has the options.

    Its methods take one series (steps, columns), or several (series, steps, columns), and answer step by step.
    """

    name = "kalman"
    title = "State-space model"
    needs = Needs(time=True, all_rows=True)

    @checked
    def __init__(
        self,
        *,
        latent_dim: PositiveInt | None = None,
        structure: Literal["dynamic_factor", "local_level", "local_trend"] = "dynamic_factor",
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
        self._parts = (
            None if structure == "dynamic_factor" else starts.components(structure == "local_trend", season, harmonics)
        )
        for option in (
            ("latent_dim", "transition_matrix", "observation_matrix") if self._parts else ("season", "harmonics")
        ):
            if self.hparams[option] is not None:
                other = "dynamic_factor" if self._parts else "local_level or local_trend"
                raise InputError(f"{option} does not apply to structure={structure}; leave it out, or use {other}.")

    @property
    def latent_dim(self) -> int:
        return len(self.system.get().A)

    # The fit

    def _start(self, data: starts.Series, series: int) -> tuple[System, list[Freedom]]:
        (steps, width), options = data.filled.shape, self.hparams
        for j in data.filled[0].isnan().nonzero()[:1, 0].tolist():
            raise InputError(
                f"The column {self.schema.value_names[j]!r} has no value in the training steps; leave it out."
            )
        if self._parts:
            size = width * sum(len(matrix) for _, matrix in self._parts)
        else:
            size = options["latent_dim"] or implied_states(options, width) or self._suggested_size()
        require_matrices(30 * steps, size, self.device, f"{steps:,} steps of {size:,} states", "use fewer of either")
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

    # The fitted model

    def _posterior(self, x: Series, system: System | None = None) -> tuple[Posterior, Tensor]:
        given = Sequences.of(x).to(self.system.form.device)
        steps = self.schema.flatten(given.steps, torch.float64)
        return Posterior(system or self.system.get(), steps, given.lengths()), given.asked

    def log_likelihood(self, x: Series) -> Tensor:
        """log p(x_t | x_1..t-1) of each step's observed cells."""
        posterior, asked = self._posterior(x)
        return posterior.log_densities()[asked]

    def filter(self, x: Series) -> Gaussian:
        """The mean and covariance of p(z_t | x_1..t)."""
        posterior, asked = self._posterior(x)
        return Gaussian(*(part[asked] for part in posterior.filtered()))

    def smooth(self, x: Series) -> Gaussian:
        """The mean and covariance of p(z_t | the whole series)."""
        posterior, asked = self._posterior(x)
        return Gaussian(*(part[asked] for part in posterior.smoothed))

    def embed(self, x: Series) -> tuple[Tensor, Tensor]:
        states = self.smooth(x)
        return states.mean, states.std()

    def decode(self, z: Tensor) -> Tensor:
        system = self.system.get()
        return z.to(system.C) @ system.C.T + system.offset

    def reconstruct(self, x: Series) -> Tensor:
        return self.decode(self.smooth(x).mean)

    def impute(self, x: Series) -> tuple[Tensor, Tensor]:
        """The steps with their gaps filled, and each cell's standard deviation."""
        posterior, asked = self._posterior(x)
        (mean, variance), gaps = posterior.cells(), posterior.x.isnan()
        return mean.where(gaps, posterior.x)[asked], variance.sqrt().where(gaps, 0)[asked]

    def forecast(self, steps: int, x: Series | None = None) -> tuple[Tensor, Tensor]:
        """The mean and standard deviation (series, steps, columns) after the training series, or after x."""
        ends = self.system.ends() if x is None else self._posterior(x)[0].ends()
        system = inference.continued(self.system.get(), ends)
        require_matrices(20 * steps * len(ends.mean), len(system.A), self.device, "The forecast", "ask for fewer steps")
        unseen = ends.mean.new_full((len(ends.mean), steps, self.schema.width), torch.nan)
        mean, variance = inference.observed(system, self._posterior(unseen, system)[0].predicted())
        return mean.view_as(unseen), (variance + system.R.diagonal()).sqrt().view_as(unseen)

    def update(self, x: Series, series: Any = slice(None)) -> Gaussian:
        """Append steps to the training series, or to some of them, and give their filtered states."""
        ends = Gaussian(*(part.clone() for part in self.system.ends()))
        system = inference.continued(self.system.get(), Gaussian(ends.mean[series], ends.covariance[series]))
        posterior, asked = self._posterior(x, system)
        ends.mean[series], ends.covariance[series] = posterior.ends()
        self.system.end_mean, self.system.end_covariance = ends
        return Gaussian(*(part[asked] for part in posterior.filtered()))

    def sample(self, n: int) -> Tensor:
        """One series of n steps."""
        return inference.sample(self.system.get(), n)

    def state_names(self) -> list[str]:
        if not self._parts:
            return [f"z{j + 1}" for j in range(self.latent_dim)]
        names = [
            ["level", "slope"] if name in ("level", "trend") else [name, f"{name} ahead"] for name, _ in self._parts
        ]
        own = [name for pair, (_, matrix) in zip(names, self._parts, strict=True) for name in pair[: len(matrix)]]
        return [f"{column} {name}" for column in self.schema.value_names for name in own]
