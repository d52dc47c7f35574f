"""A fitted linear-Gaussian model, and its exact answers in the data's own units."""

import copy
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from lvm_lightning.core.numerics.linalg import outer
from lvm_lightning.data.schema import Schema
from lvm_lightning.linear import em_steps, rotations
from lvm_lightning.linear.factor_errors import Draws
from lvm_lightning.parts.standardizer import Standardizer, require_finite

MeanAndVariance = tuple[Tensor, Tensor]  # of standardized cells


class LinearGaussian(nn.Module):
    """(x - center) / unit ~ N(mean, W W' + diag noise). Latent points are reported as z @ axes.

    A Bayesian model also has `weight_cov` and `mean_var`, which are otherwise empty.
    """

    mean: Tensor
    weight: Tensor
    noise: Tensor
    axes: Tensor
    weight_cov: Tensor
    mean_var: Tensor
    has_sampler = True  # for the posterior of its parameters

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.schema, self.standardizer = schema, Standardizer(schema)
        for name in ("mean", "weight", "noise", "axes", "weight_cov", "mean_var"):
            self.register_buffer(name, torch.zeros(0, dtype=torch.float64))

    @property
    def center(self) -> Tensor:
        return self.standardizer.center

    @property
    def unit(self) -> Tensor:
        return self.standardizer.unit

    def get(self) -> em_steps.Parameters:
        return em_steps.Parameters(
            self.mean, self.weight, self.noise, self.weight_cov if len(self.weight_cov) else None
        )

    def set(self, model: em_steps.Parameters) -> None:
        self.mean, self.weight, self.noise = (part.contiguous() for part in model[:3])
        self.weight_cov = self.mean.new_zeros(0) if model.weight_cov is None else model.weight_cov
        self.axes = torch.eye(model.weight.shape[1]).to(model.weight)

    def moved_to(self, model: em_steps.Parameters) -> Self:
        """Return a model of the same columns with other parameters."""
        other = copy.copy(self)
        other._buffers = dict(self._buffers)
        other.set(model)
        return other

    def at(self, draws: Draws, number: int) -> Self:
        other = self.moved_to(em_steps.Parameters(draws.mean[number], draws.weight[number], draws.noise[number]))
        other.axes = draws.axes[number]
        return other

    def rotate(self, orthogonal: Tensor) -> None:
        """Choose other coordinates for z. The model stays the same."""
        self.weight = self.weight @ orthogonal
        if len(self.weight_cov):
            self.weight_cov = orthogonal.T @ self.weight_cov @ orthogonal

    def by_rows(self, x: Tensor, answer: Callable[[Tensor, bool], tuple[Tensor, ...]]) -> list[Tensor]:
        """Apply `answer` to chunks of standardized rows, with and without gaps, and restore the rows' order."""
        results: list[Tensor] = []
        size = max(1, 2**20 // self.schema.width)
        for start in range(0, len(x), size):
            rows = require_finite(self.standardizer(x[start : start + size]))
            for index, has_gaps in em_steps.groups(rows, self.weight.shape[1]):
                parts = answer(rows if len(index) == len(rows) else rows[index], has_gaps)
                results = results or [part.new_empty((len(x), *part.shape[1:])) for part in parts]
                for result, part in zip(results, parts, strict=True):
                    result[start + index] = part
        return results

    def log_prob(self, x: Tensor) -> Tensor:
        model, log_unit = self.get()._replace(weight_cov=None), self.unit.log()

        def answer(rows: Tensor, has_gaps: bool) -> tuple[Tensor]:
            jacobian = log_unit.where(~rows.isnan(), 0).sum(1) if has_gaps else log_unit.sum()
            return (em_steps.log_likelihood(rows, model, em_steps.posterior(rows, model, has_gaps)) - jacobian,)

        return self.by_rows(x, answer)[0] + self.standardizer.of_logarithms(x)

    def posterior(self, x: Tensor) -> tuple[Tensor, Tensor]:
        def answer(rows: Tensor, has_gaps: bool) -> tuple[Tensor, Tensor]:
            z = em_steps.posterior(rows, self.get(), has_gaps)
            return z.mean @ self.axes, (z.cov @ self.axes * self.axes).sum(1).sqrt()

        mean, std = self.by_rows(x, answer)
        return mean, std

    def scores_under(self, draws: Draws, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and variance of each row's latent point, over draws of the parameters."""
        mean, variance = self.by_rows(x, draws.scores)
        return mean, variance

    def pattern(self) -> Tensor:
        """Return the weights of the reported latent coordinates: (d, k)."""
        return rotations.pattern(self.weight, self.axes)

    def decode(self, z: Tensor) -> Tensor:
        return self.standardizer.undo(self.mean + z.to(self.mean) @ self.pattern().T)

    def sample_latent(self, n: int) -> Tensor:
        return self.mean.new_empty(n, len(self.axes)).normal_() @ self.axes

    def sample(self, n: int) -> Tensor:
        rows = self.mean + self.sample_latent(n) @ self.pattern().T
        return self.standardizer.undo(rows + self.noise.sqrt() * torch.randn_like(rows))

    def predict_gaps(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and variance of each standardized cell, were it missing, given its row's observed cells."""
        z = em_steps.posterior(rows, self.get(), has_gaps=True)
        if len(rows) < self.weight.shape[1]:  # the smaller intermediate
            variance = self.noise + (self.weight @ z.cov * self.weight).sum(2)
        else:
            variance = self.noise + z.cov.flatten(1) @ outer(self.weight, self.weight).flatten(1).T
        if len(self.weight_cov):
            variance += self.mean_var + (z.cov + outer(z.mean, z.mean)).flatten(1) @ self.weight_cov.flatten(1).T
        return self.mean + z.mean @ self.weight.T, variance

    def draw_gaps(self, x: Tensor) -> Tensor:
        def answer(rows: Tensor, has_gaps: bool) -> tuple[Tensor]:
            if not has_gaps:
                return (rows,)
            z = em_steps.posterior(rows, self.get(), has_gaps)
            drawn = z.mean + (torch.linalg.cholesky_ex(z.cov).L @ torch.randn_like(z.mean)[..., None])[..., 0]
            return (self.mean + drawn @ self.weight.T + self.noise.sqrt() * torch.randn_like(rows),)

        return self.standardizer.undo(self.by_rows(x, answer)[0])

    def impute(self, x: Tensor, inflation: Tensor | float = 1.0) -> tuple[Tensor, Tensor]:
        """Return the filled rows and each cell's standard deviation. `inflation` multiplies each column's variance."""
        mean, variance = self.by_rows(x, lambda rows, has_gaps: self.predict_gaps(rows) if has_gaps else (rows, rows))
        if self.standardizer.log_ranges.numel():
            return self._filled(x, *self.value_and_error((mean, variance), (mean, variance * inflation)))
        return self._filled(x, *self.standardizer.moments(mean, (variance * inflation).sqrt()))

    def impute_under(self, draws: Draws, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the same values, and their root mean squared errors over draws of the parameters."""

        def answer(rows: Tensor, has_gaps: bool) -> tuple[Tensor, ...]:
            return (*self.predict_gaps(rows), *draws.cells(rows)) if has_gaps else (rows,) * 4

        mean, variance, true_mean, true_variance = self.by_rows(x, answer)
        return self._filled(x, *self.value_and_error((mean, variance), (true_mean, true_variance)))

    def _filled(self, x: Tensor, mean: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
        x = self.standardizer.flat(x)
        return mean.where(x.isnan(), x), std.where(x.isnan(), 0)

    def value_and_error(self, stated: MeanAndVariance, truth: MeanAndVariance) -> tuple[Tensor, Tensor]:
        """Return the mean of the `stated` cells in their own units, and its root mean squared distance from `truth`."""
        value = self.standardizer.moments(stated[0], stated[1].sqrt())[0]
        center, std = self.standardizer.moments(truth[0], truth[1].sqrt())
        return value, std.hypot(center - value)
