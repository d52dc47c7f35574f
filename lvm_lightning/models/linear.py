"""What the linear family shares: x | z ~ N(W z + mu, D), z ~ N(0, I)."""

from typing import ClassVar

import torch
from torch import Tensor

from lvm_lightning.errors import InputError
from lvm_lightning.functional import linear
from lvm_lightning.functional.anderson import Anderson
from lvm_lightning.functional.linear import Expected, Parameters
from lvm_lightning.functional.moments import LARGEST_SIDE, Covariance, Moments, is_wide
from lvm_lightning.functional.parallel_analysis import parallel_analysis
from lvm_lightning.functional.sampling import thin
from lvm_lightning.functional.scaling import center_and_scale
from lvm_lightning.nn.linear_gaussian import LinearGaussian
from lvm_lightning.training.base import LatentModule
from lvm_lightning.training.iterated import EMModule


class LinearModel(LatentModule):
    """The parameters, and the choice of their size and units."""

    exhibits: ClassVar[tuple[str, ...]] = ("linear",)
    gaussian: LinearGaussian
    _latent_title = "components"
    _isotropic = True  # D = sigma^2 I
    _noise_floor = 1e-12  # in squared units

    def _own_scales(self) -> bool:
        """Whether each column is measured by its own standard deviation, and not all by one."""
        return not self._isotropic or self.hparams["standardize"]

    def _unit(self, variance: Tensor) -> Tensor:
        common = variance.mean().sqrt()
        if not common > 0:
            raise InputError("No column varies, so there is nothing to model; one row (1 sample) is too few.")
        return variance.sqrt().where(variance > 0, common) if self._own_scales() else common.repeat(len(variance))

    def _sample_of(self, rows: Tensor) -> Tensor:
        return self.schema.flatten(thin(rows, 10_000 if self.schema.width <= LARGEST_SIDE else 1000), torch.float64)

    def _choose_size(self, sample: Tensor, n_rows: int) -> int:
        if (size := self.hparams["latent_dim"]) is None:
            return max(1, parallel_analysis(self._sample_of(sample))[0])
        if size > (most := min(self.schema.width, n_rows)):
            raise InputError(
                f"latent_dim={size} is more than {n_rows:,} rows of {self.schema.width:,} modelled columns can have; "
                f"set it to {most} or less."
            )
        return size

    def _finish(self) -> None:
        self.gaussian.turn(linear.canonical_axes(self.gaussian.get()))
        if self._isotropic and self.gaussian.noise[0] <= 2 * self._noise_floor:
            self.notes.append(
                "The components explain the data exactly, so the noise is at its floor and the likelihood is "
                "arbitrary; lower latent_dim."
            )


class LinearVerbs(LinearModel):
    """Exact answers, by Woodbury's identity."""

    def log_likelihood(self, x: Tensor) -> Tensor:
        """log N(x; mu, W W' + D) of each row's observed cells: (n, d) -> (n,)."""
        return self.gaussian.log_prob(x)

    def embed(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and standard deviation of p(z | x), each (n, latent)."""
        return self.gaussian.posterior(x)

    def decode(self, z: Tensor) -> Tensor:
        """The expected row at each latent point."""
        return self.gaussian.decode(z)

    def reconstruct(self, x: Tensor) -> Tensor:
        return self.decode(self.embed(x)[0])

    def impute(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The rows with their gaps filled, and each cell's standard deviation."""
        return self.gaussian.impute(x)

    def sample_latent(self, n: int) -> Tensor:
        return self.gaussian.sample_latent(n)

    def sample(self, n: int) -> Tensor:
        return self.gaussian.sample(n)


class LinearEM(LinearModel, EMModule):
    """Maximum likelihood by accelerated EM, from PPCA's solution.

    The first pass gathers the moments. For complete data they suffice; with gaps each iteration is a pass.
    """

    @property
    def latent_dim(self) -> int:
        return self.gaussian.weight.shape[1]

    def _build(self) -> None:
        self.gaussian = LinearGaussian(self.schema)

    def _sample_size(self, width: int) -> int:
        """With the size given, it need only show whether there are more rows than columns."""
        usual = super()._sample_size(width)
        return usual if self.hparams["latent_dim"] is None else min(usual, max(200, 2 * width))

    def _initialize(self, rows: Tensor) -> None:
        self._wide = is_wide(rows.flatten(1))
        self.gaussian.center = center_and_scale(self.schema.flatten(thin(rows, 200), torch.float64))[0]
        for j, column in enumerate(self.schema.columns):
            self.gaussian.center[j] = column.center

    def e_step(self, batch: Tensor) -> Moments | Expected:
        if self._state.get("has_gaps"):
            return Expected.of_rows(self.gaussian.standardize(batch), self._trial())
        rows = self.schema.flatten(batch, torch.float64 if self.schema.is_image else batch.dtype)
        return Moments.of(rows, self.gaussian.center, self._wide)

    def m_step(self, statistics: Moments | Expected) -> None:
        if isinstance(statistics, Expected):
            self._update(statistics)
            return
        data = self._covariance(statistics)
        if not self._state:
            jacobian = float(statistics.seen @ self.gaussian.unit.log()) / data.rows
            self._state = {"has_gaps": statistics.has_gaps, "jacobian": jacobian}
            self._start(data, self._choose_size(self._sample, data.rows))
        while not (self._state["has_gaps"] or self._is_over()):
            self._update(Expected.of_covariance(data, self._trial()))

    def _covariance(self, moments: Moments) -> Covariance:
        names = self.schema.value_names
        for j in (moments.seen == 0).nonzero()[:1, 0].tolist():
            raise InputError(f"The column {names[j]!r} has no value in the training rows; leave it out.")
        for j in (~moments.squares.isfinite()).nonzero()[:1, 0].tolist():
            raise InputError(f"The column {names[j]!r} has an infinite or enormous value; correct it.")
        rounding = (1e-14 * self.gaussian.center).square() + 1e-14 * moments.squares / moments.seen
        self.gaussian.unit = self._unit(moments.variance.where(moments.variance > rounding, 0))
        return Covariance(moments, self.gaussian.center, self.gaussian.unit)

    def _start(self, data: Covariance, size: int) -> None:
        model, log_likelihood = linear.ppca(data, *data.principal(size), self._noise_floor)
        self.gaussian.set(model)
        if self._isotropic and not self._state["has_gaps"]:
            self._iterated(float(log_likelihood) - self._state["jacobian"])
            self.converged = True

    def _trial(self) -> Parameters:
        """Where the next E-step is taken. The module itself keeps the last plain update, which is always good."""
        if "trial" not in self._state:
            return self.gaussian.get()
        return Parameters.of_vector(self._state["trial"], self.schema.width, self._noise_floor)

    def _update(self, expected: Expected) -> None:
        accelerator = Anderson(**self._state.get("accelerator", {}))
        if accelerator.accepts(float(expected.log_likelihood) / expected.rows):
            before, after = self._trial(), linear.maximize(expected, self._isotropic, self._noise_floor)
            accelerator.add(before.as_vector(), after.as_vector())
            self.gaussian.set(after)
        self._state |= {"accelerator": vars(accelerator), "trial": accelerator.proposal()}
        self._iterated(accelerator.bound - self._state["jacobian"])
