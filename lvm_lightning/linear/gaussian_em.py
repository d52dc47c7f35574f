"""EM for a linear-Gaussian model."""

from dataclasses import dataclass, field, replace
from typing import ClassVar

import torch
from torch import Tensor

from lvm_lightning.core.numerics.anderson import Anderson
from lvm_lightning.core.training.inference import FitState, Inference
from lvm_lightning.core.training.passes import Iteration
from lvm_lightning.data.statistics import logarithms
from lvm_lightning.data.statistics.sampling import thin
from lvm_lightning.data.statistics.scaling import center_and_scale
from lvm_lightning.errors import InputError
from lvm_lightning.linear import em_steps, sizing
from lvm_lightning.linear.em_steps import Expected, Parameters
from lvm_lightning.linear.gaussian import LinearGaussian
from lvm_lightning.linear.moments import Moments, SampleCovariance, is_wide
from lvm_lightning.parts import standardizing


@dataclass
class LinearState(FitState):
    has_gaps: bool = False
    jacobian: float = 0.0  # what standardizing adds to the log-likelihood per row
    accelerator: Anderson = field(default_factory=Anderson)
    trial: Tensor | None = None  # the accelerator's proposal, as a vector


class GaussianEM(Inference):
    """Maximum likelihood by EM with Anderson acceleration, on standardized rows.

    The first pass gathers the rows' mean and covariance, and starts from PPCA's closed form. For complete data those
    are sufficient, so all iterations follow at once. With gaps, each iteration is a further pass.
    """

    state_type: ClassVar[type[FitState]] = LinearState
    state: LinearState

    @property
    def gaussian(self) -> LinearGaussian:
        return self.model.gaussian

    def _choose_size(self, sample: Tensor, n_rows: int) -> int:
        return sizing.components_for(self.model.schema, self.model.hparams["latent_dim"], sample, n_rows)

    def _unit(self, variance: Tensor, sample: Tensor, size: int | None) -> Tensor:
        """Choose the units for a model with that many components."""
        standardize = not self.model._isotropic or self.model.hparams["standardize"]
        return standardizing.choose(self.model.schema, variance, sample, size, standardize)

    def _observe(self, n_rows: int, seen: Tensor) -> None:
        sizing.observe(self.model, n_rows, seen)

    def start(self, rows: Tensor) -> None:
        self._wide = is_wide(rows.flatten(1))
        self.gaussian.standardizer.center = center_and_scale(self.model.schema.modelled(thin(rows, 200)))[0]
        for j, column in enumerate(self.model.schema.columns):
            self.gaussian.center[j] = column.center

    def e_step(self, batch: Tensor) -> Expected:
        return Expected.of_rows(self.gaussian.standardizer(batch), self._trial())

    def m_step(self, statistics: Expected) -> float | Iteration:
        """Take the model's M-step, unless the last extrapolation lowered the likelihood, and extrapolate anew."""
        accelerator = self.state.accelerator
        if accelerator.accepts(float(statistics.log_likelihood) / statistics.rows):
            accelerator.add(*self._step(statistics))
        self.state.trial = accelerator.proposal()
        return accelerator.bound - self.state.jacobian

    def _step(self, expected: Expected) -> tuple[Tensor, Tensor]:
        """Set the M-step's parameters. Return the ones before and those, as the accelerator's vectors."""
        before, after = self._trial(), self._maximize(expected)
        self.gaussian.set(after)
        return before.as_vector(), after.as_vector()

    def _maximize(self, expected: Expected) -> Parameters:
        """Return the parameters that maximize the expected complete-data log-likelihood."""
        return em_steps.m_step(expected, self.model._isotropic, self.model._noise_floor)

    def _trial(self) -> Parameters:
        """Return the parameters of the next E-step, which the accelerator extrapolates.

        They may turn out worse, so the module itself keeps the last M-step's, which never lower the likelihood.
        """
        if self.state.trial is None:
            return self.gaussian.get()
        return Parameters.of_vector(self.state.trial, self.model.schema.width, self.model._noise_floor)

    # The first pass

    def statistics(self, batch: Tensor) -> Moments | Expected:
        if self.state.has_gaps:
            return self.e_step(batch)
        rows = self.model.schema.flatten(batch, torch.float64 if self.model.schema.is_image else batch.dtype)
        if not self.gaussian.standardizer.log_ranges.numel():
            return Moments.of(rows, self.gaussian.center, self._wide)
        moments = Moments.of(
            logarithms.of(rows.double(), self.gaussian.standardizer.log_ranges), self.gaussian.center, self._wide
        )
        return replace(moments, log_jacobian=torch.as_tensor(self.gaussian.standardizer.of_logarithms(rows)).sum())

    def update(self, statistics: Moments | Expected) -> None:
        if isinstance(statistics, Expected):
            return self.model._end_iteration(self.m_step(statistics))
        if self.model._in_first_pass:
            self.state.has_gaps, variance = statistics.has_gaps, self._variance(statistics)
            size = self._choose_size(self.model._sample, statistics.rows)
            self.gaussian.standardizer.unit = unit = self._unit(variance, self.model._sample, size)
            self.state.jacobian = float(statistics.seen @ unit.log() - statistics.log_jacobian) / statistics.rows
        data = self._covariance(statistics)
        if self.model._in_first_pass:
            self._start(data, size)
            self._observe(statistics.rows, statistics.seen)
        while not (self.state.has_gaps or self.model._is_finished()):
            self.model._end_iteration(self.m_step(Expected.of_covariance(data, self._trial())))

    def _covariance(self, moments: Moments) -> SampleCovariance:
        return SampleCovariance(moments, self.gaussian.center, self.gaussian.unit)

    def _variance(self, moments: Moments) -> Tensor:
        """Return each column's variance, which is 0 where it is only rounding."""
        self.model.schema.require_values(moments.seen == 0)
        for j in (~moments.squares.isfinite()).nonzero()[:1, 0].tolist():
            raise InputError(
                f"The column {self.model.schema.quoted([j])} has an infinite or enormous value; correct it."
            )
        rounding = (1e-14 * self.gaussian.center).square() + 1e-14 * moments.squares / moments.seen
        return moments.variance.where(moments.variance > rounding, 0)

    def _start(self, data: SampleCovariance, size: int) -> None:
        model, log_likelihood = em_steps.ppca(data, *data.principal(size), self.model._noise_floor)
        self.gaussian.set(model)
        if self.model._isotropic and not self.state.has_gaps:  # the closed form is then the maximum
            self.model._end_iteration(Iteration(float(log_likelihood) - self.state.jacobian, converged=True))
