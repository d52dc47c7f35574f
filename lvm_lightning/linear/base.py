"""What the linear family shares: x | z ~ N(W z + mu, D), z ~ N(0, I)."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from lvm_lightning.core.numerics.anderson import Anderson
from lvm_lightning.core.training.base import LatentModule
from lvm_lightning.core.training.em import EMModule, Iteration
from lvm_lightning.core.training.passes import FitState
from lvm_lightning.data.statistics import logarithms
from lvm_lightning.data.statistics.sampling import thin
from lvm_lightning.data.statistics.scaling import center_and_scale
from lvm_lightning.errors import InputError
from lvm_lightning.linear import em_steps, factor_gibbs
from lvm_lightning.linear.em_steps import Expected, Parameters
from lvm_lightning.linear.gaussian import LinearGaussian
from lvm_lightning.linear.moments import LARGEST_SIDE, Covariance, Moments, is_wide
from lvm_lightning.linear.parallel_analysis import parallel_analysis
from lvm_lightning.linear.parameter_posterior import ParameterPosterior
from lvm_lightning.parts import standardizing


class LinearModel(LatentModule):
    """Holds the parameters, and chooses their size and units.

    Parameters
    ----------
    latent_dim : int or None
        The number of latent dimensions. None takes as many as parallel analysis finds, and at least one.
    standardize : bool or "auto"
        Whether each column is measured by its own standard deviation. "auto" does that unless the columns are of like
        scale, as pixels or a spectrum's channels are.
    parameter_uncertainty : bool
        Whether standard deviations and multiple imputations include the uncertainty of the fitted parameters. False
        takes them as known, as the textbook's formulas do.

    Attributes
    ----------
    latent_dim : int
        The number of latent dimensions in the fitted model.
    """

    exhibits: ClassVar[tuple[str, ...]] = ("weights",)
    gaussian: LinearGaussian
    uncertainty: ParameterPosterior
    _latent_title = "components"
    _isotropic = True  # D = sigma^2 I
    _noise_floor = 1e-12  # in squared units

    @property
    def _mask(self) -> Tensor | None:
        """A confirmatory model's 1 where a loading is free, on the CPU."""
        return None

    def _scales_by_column(self) -> bool:
        """Say whether each column is measured by its own standard deviation, and not all by one."""
        return not self._isotropic or standardizing.differ(self.hparams["standardize"], self.gaussian.unit)

    def _unit(self, variance: Tensor, sample: Tensor, size: int | None) -> Tensor:
        """Choose the units for a model with that many components."""
        return standardizing.choose(
            self.schema, variance, sample, size, not self._isotropic or self.hparams["standardize"]
        )

    def _choices(self) -> list[str]:
        return standardizing.choices(self.hparams["standardize"], self.gaussian.unit) if self._isotropic else []

    def _sample_of(self, rows: Tensor) -> Tensor:
        return thin(rows, 10_000 if self.schema.width <= LARGEST_SIDE else 1000)

    def _choose_size(self, sample: Tensor, n_rows: int) -> int:
        if (size := self.hparams["latent_dim"]) is None:
            return max(1, parallel_analysis(self.schema.modelled(self._sample_of(sample)))[0])
        if size > (most := min(self.schema.width, n_rows)):
            raise InputError(
                f"latent_dim={size} is more than {n_rows:,} rows of {self.schema.width:,} modelled columns can have; "
                f"set it to {most} or less."
            )
        return size

    def _observe(self, n_rows: int, seen: Tensor | None = None) -> None:
        """Give the parameters' posterior the training rows, or if they are many, each column's number of cells."""
        if not self.hparams["parameter_uncertainty"]:
            return
        sample, problem = self._sample.flatten(1), None
        if seen is None:
            seen = (~sample.isnan()).sum(0) * (n_rows / len(sample))
        if len(sample) == n_rows and factor_gibbs.is_small(*sample.shape):
            rows = self.gaussian.standardize(self._sample)
            cells, weight, noise = (part.detach().cpu().numpy() for part in (rows, *self._sampler_start(rows)[1:3]))
            levels = np.array([len(column.categories) for column in self.schema.columns] or [0] * self.schema.width)
            mask = None if self._mask is None else self._mask.numpy()
            problem = factor_gibbs.Problem(cells, weight, noise, levels, mask, self._isotropic, self._noise_floor)
        self.uncertainty.observe(seen, problem if problem is not None and problem.is_affordable else None)

    def _sampler_start(self, rows: Tensor) -> Parameters:
        return self.gaussian.get()._replace(weight=self.gaussian.pattern())

    def _with_known_parameters(self) -> Self:
        """Return a model with the same point estimates, which spends nothing on the parameters' uncertainty."""
        other = copy.copy(self)
        other._modules = self._modules | {"uncertainty": ParameterPosterior(self._isotropic)}
        return other

    @property
    def _draws_its_parameters(self) -> bool:
        """Whether each call of `_draw_gaps` draws the parameters too."""
        return not (self.uncertainty.is_known or self._refits)

    def _draw_gaps(self, x: Tensor) -> Tensor:
        """Return the rows with their gaps drawn jointly, given their observed cells."""
        return (self.uncertainty.drawn(self.gaussian) if self._draws_its_parameters else self.gaussian).draw_gaps(x)

    def _finish(self) -> None:
        self.gaussian.rotate(em_steps.canonical_axes(self.gaussian.get()))
        if self._isotropic and self.gaussian.noise[0] <= 2 * self._noise_floor:
            self.notes.append(
                "The components explain the data exactly, so the noise is at its floor and the likelihood is "
                "arbitrary; lower latent_dim."
            )


class LinearDensity(LinearModel):
    """The methods of a model whose rows are N(mu, W W' + D)."""

    def log_likelihood(self, x: Tensor) -> Tensor:
        """Return log N(x; mu, W W' + D) of each row's observed cells: (n, d) -> (n,)."""
        return self.gaussian.log_prob(x)

    def embed(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean of p(z | x) and its root mean squared error, each (n, latent)."""
        return self.uncertainty.scores(self.gaussian, x, self._mask is not None)

    def forward(self, x: Tensor) -> Tensor:
        """Return each row's latent mean."""
        return self._with_known_parameters().embed(x)[0]

    def decode(self, z: Tensor) -> Tensor:
        """Return the expected row W z + mu at each latent point: (n, latent) -> (n, d)."""
        return self.gaussian.decode(z)

    def reconstruct(self, x: Tensor) -> Tensor:
        return self.decode(self._with_known_parameters().embed(x)[0])

    def impute(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rows with their gaps filled, and each cell's standard deviation."""
        return self.uncertainty.impute(self.gaussian, x)

    def sample_latent(self, n: int) -> Tensor:
        return self.gaussian.sample_latent(n)

    def sample(self, n: int) -> Tensor:
        return self.gaussian.sample(n)


@dataclass
class LinearState(FitState):
    has_gaps: bool = False
    jacobian: float = 0.0  # what standardizing adds to the log-likelihood per row
    accelerator: Anderson = field(default_factory=Anderson)
    trial: Tensor | None = None  # the accelerator's proposal, as a vector


class LinearEM(LinearModel, EMModule):
    """Maximum likelihood by EM with Anderson acceleration, on standardized rows. A model gives `_maximize`.

    The first pass gathers the rows' mean and covariance, and starts from PPCA's closed form. For complete data those
    are sufficient, so all iterations follow at once. With gaps, each iteration is a further pass.
    """

    _state: LinearState
    _state_type = LinearState

    @property
    def latent_dim(self) -> int:
        return self.gaussian.weight.shape[1]

    @property
    def _refits(self) -> bool:  # type: ignore[override]
        """Where there are no draws of the parameters, a bootstrap is better than their first-order term."""
        return self.hparams.get("parameter_uncertainty", True) and not self.uncertainty.has_draws

    def _chosen_options(self) -> dict[str, Any]:
        return {"latent_dim": self.latent_dim} | self._chosen_units()

    def _chosen_units(self) -> dict[str, Any]:
        return {"standardize": self._scales_by_column()} if "standardize" in self.hparams else {}

    def _build(self) -> None:
        self.gaussian, self.uncertainty = LinearGaussian(self.schema), ParameterPosterior(self._isotropic)

    def _sample_size(self, width: int) -> int:
        """With `latent_dim` given, the sample need only hold a small table, and show whether a large one is wide."""
        usual, enough = super()._sample_size(width), max(factor_gibbs.MOST_ROWS // 2 + 1, 2 * width)
        return usual if self.hparams["latent_dim"] is None else min(usual, enough)

    def _initialize(self, rows: Tensor) -> None:
        self._wide = is_wide(rows.flatten(1))
        self.gaussian.center = center_and_scale(self.schema.modelled(thin(rows, 200)))[0]
        for j, column in enumerate(self.schema.columns):
            self.gaussian.center[j] = column.center

    def e_step(self, batch: Tensor) -> Expected:
        return Expected.of_rows(self.gaussian.standardize(batch), self._trial())

    def m_step(self, statistics: Expected) -> float | Iteration:
        """Take the model's M-step, unless the last extrapolation lowered the likelihood, and extrapolate anew."""
        accelerator = self._state.accelerator
        if accelerator.accepts(float(statistics.log_likelihood) / statistics.rows):
            accelerator.add(*self._step(statistics))
        self._state.trial = accelerator.proposal()
        return accelerator.bound - self._state.jacobian

    def _step(self, expected: Expected) -> tuple[Tensor, Tensor]:
        """Set the M-step's parameters. Return the ones before and those, as the accelerator's vectors."""
        before, after = self._trial(), self._maximize(expected)
        self.gaussian.set(after)
        return before.as_vector(), after.as_vector()

    def _maximize(self, expected: Expected) -> Parameters:
        """Return the parameters that maximize the expected complete-data log-likelihood."""
        raise NotImplementedError

    def _trial(self) -> Parameters:
        """Return the parameters of the next E-step, which the accelerator extrapolates.

        They may turn out worse, so the module itself keeps the last M-step's, which never lower the likelihood.
        """
        if self._state.trial is None:
            return self.gaussian.get()
        return Parameters.of_vector(self._state.trial, self.schema.width, self._noise_floor)

    # The first pass

    def _summarize(self, batch: Tensor) -> Moments | Expected:
        if self._state.has_gaps:
            return self.e_step(batch)
        rows = self.schema.flatten(batch, torch.float64 if self.schema.is_image else batch.dtype)
        if not self.gaussian.log_ranges.numel():
            return Moments.of(rows, self.gaussian.center, self._wide)
        moments = Moments.of(logarithms.of(rows.double(), self.gaussian.log_ranges), self.gaussian.center, self._wide)
        return replace(moments, log_jacobian=torch.as_tensor(self.gaussian.log_jacobian(rows)).sum())

    def _update(self, statistics: Moments | Expected) -> None:
        if isinstance(statistics, Expected):
            return super()._update(statistics)
        if self._in_first_pass:
            self._state.has_gaps, variance = statistics.has_gaps, self._variance(statistics)
            size = self._choose_size(self._sample, statistics.rows)
            self.gaussian.unit = unit = self._unit(variance, self._sample, size)
            self._state.jacobian = float(statistics.seen @ unit.log() - statistics.log_jacobian) / statistics.rows
        data = self._covariance(statistics)
        if self._in_first_pass:
            self._start(data, size)
            self._observe(statistics.rows, statistics.seen)
        while not (self._state.has_gaps or self._is_finished()):
            super()._update(Expected.of_covariance(data, self._trial()))

    def _covariance(self, moments: Moments) -> Covariance:
        return Covariance(moments, self.gaussian.center, self.gaussian.unit)

    def _variance(self, moments: Moments) -> Tensor:
        """Return each column's variance, which is 0 where it is only rounding."""
        self.schema.require_values(moments.seen == 0)
        for j in (~moments.squares.isfinite()).nonzero()[:1, 0].tolist():
            raise InputError(f"The column {self.schema.quoted([j])} has an infinite or enormous value; correct it.")
        rounding = (1e-14 * self.gaussian.center).square() + 1e-14 * moments.squares / moments.seen
        return moments.variance.where(moments.variance > rounding, 0)

    def _start(self, data: Covariance, size: int) -> None:
        model, log_likelihood = em_steps.ppca(data, *data.principal(size), self._noise_floor)
        self.gaussian.set(model)
        if self._isotropic and not self._state.has_gaps:  # the closed form is then the maximum
            self._end_iteration(Iteration(float(log_likelihood) - self._state.jacobian, converged=True))
