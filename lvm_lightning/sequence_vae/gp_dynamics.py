"""Gaussian processes over time as the prior of a path, one for each dimension of z."""

import math
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lvm_lightning.core.numerics import linalg
from lvm_lightning.data.schema import Column, Schema
from lvm_lightning.data.series.windows import Windows
from lvm_lightning.gp.covariance import Covariance
from lvm_lightning.gp.exact import ConditionedProcess
from lvm_lightning.gp.hyperparameters import Hyperparameters
from lvm_lightning.gp.kernel_syntax import parse_kernel
from lvm_lightning.kalman.inference import GaussianStates
from lvm_lightning.parts.inputs import Inputs
from lvm_lightning.sequence_vae.dynamics import Dynamics, Evidence, Messages

REACH = 128  # messages on either side of a block, on which its steps are conditioned
_BLOCK = 128
_LENGTHSCALE = 5.0  # in steps, at the start
_JITTER = 1e-6  # of the prior variance


def default_kernel(seasons: Sequence[float]) -> str:
    waves = [f" + periodic(period={season:g}) * rbf(lengthscale=about({4 * season:g}))" for season in seasons[:1]]
    return "".join(["matern52 + matern32", *waves])


class GPDynamics(Dynamics):
    """Each dimension has hyperparameters of its own. A long series is conditioned block by block."""

    couples_dimensions = False

    def __init__(self, latent_dim: int, kernel: str) -> None:
        super().__init__()
        inputs = Inputs(Schema((1,), (Column("time", scale=_LENGTHSCALE),)))
        self.hyperparameters = Hyperparameters()
        self.covariance = Covariance(parse_kernel(kernel), inputs, self.hyperparameters, 1.0, ard=False)
        self.covariance.add_weights()
        self.theta = nn.Parameter(torch.zeros(latent_dim, len(self.hyperparameters.theta)))

    def values(self) -> Tensor:
        return torch.vmap(self.hyperparameters)(self.theta.double().clamp(*self.hyperparameters.bounds))

    def written_kernels(self) -> list[str]:
        return [self.covariance.written(own) for own in self.values()]

    def _kernel(self, times: Tensor) -> Tensor:
        """Return the prior covariance (latent, windows, steps, steps) at the times (windows, steps)."""

        def of_window(values: Tensor, points: Tensor) -> Tensor:
            excess = (1 + _JITTER) * self.covariance.diagonal(values, points)
            between = self.covariance.between(values, points, points)
            return between + (excess - between.diagonal()).diag_embed()

        return torch.vmap(torch.vmap(of_window, (None, 0)), (0, None))(self.values(), times[..., None])

    def _conditioned(self, covariance: Tensor, readings: Tensor) -> ConditionedProcess:
        """`readings` (windows, steps, 2, latent) are of z itself, and their noise variances."""
        values, noise = readings.permute(2, 3, 0, 1)
        return ConditionedProcess(covariance, values[..., None], noise)

    def combine(self, messages: Messages, windows: Windows) -> tuple[GaussianStates, Tensor]:
        covariance = self._kernel(windows.times)
        process = self._conditioned(covariance, windows.spread(_readings(messages), math.nan))
        mean, variance = map(windows.gather, _marginals(process, covariance, covariance.diagonal(dim1=2, dim2=3)))
        log_slopes = messages.root.diagonal(dim1=1, dim2=2).log().sum()
        return GaussianStates(mean, variance.diag_embed()), process.log_marginal_likelihood().sum() - log_slopes

    def _given(self, times: Tensor, readings: Tensor, new: Tensor) -> tuple[ConditionedProcess, Tensor, Tensor]:
        """Return the processes of one window, their kernel between `new` times and its own, and that of the new."""
        covariance, n = self._kernel(torch.cat([times, new])[None]), len(times)
        return (
            self._conditioned(covariance[..., :n, :n], readings[None]),
            covariance[..., n:, :n],
            covariance[..., n:, n:],
        )

    def _at(self, times: Tensor, readings: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
        process, cross, prior = self._given(times, readings, new)
        mean, variance = _marginals(process, cross, prior.diagonal(dim1=2, dim2=3))
        return mean[0], variance[0]

    def smoothed(self, evidence: Evidence) -> GaussianStates:
        times, readings = evidence.times, _readings(evidence.messages)
        return _joined([self._at(times[near], readings[near], times[own]) for own, near, _ in _blocks(evidence)])

    def predicted(self, evidence: Evidence) -> GaussianStates:
        """A Cholesky factor holds each reading's standard deviation given the earlier ones."""
        readings = _readings(evidence.messages)
        mean, variance = torch.zeros_like(readings[:, 0]), torch.ones_like(readings[:, 0])
        for own, near, _ in _blocks(evidence):
            near = near[near < own.stop]
            process = self._conditioned(self._kernel(evidence.times[near][None]), readings[near][None])
            earlier, is_own = process.cholesky[:, 0].tril(-1), near >= own.start
            spread = process.cholesky[:, 0].diagonal(dim1=1, dim2=2).square().T - readings[near, 1]
            mean[near[is_own]] = (earlier @ process.whitened[:, 0])[..., 0].T[is_own]
            variance[near[is_own]] = spread[is_own]
        return GaussianStates(mean, variance.diag_embed())

    def draw(self, evidence: Evidence) -> Tensor:
        """The steps that have been drawn stand in for all that came before a block."""
        times, readings = evidence.times, _readings(evidence.messages)
        path = torch.zeros_like(readings)
        for own, near, first in _blocks(evidence):
            before, near = slice(max(first, own.start - REACH), own.start), near[near >= own.start]
            given = torch.cat([times[before], times[near]]), torch.cat([path[before], readings[near]])
            process, cross, prior = self._given(*given, times[own])
            mean, removed = process.at(cross)
            drawn = mean + linalg.square_root(prior - removed @ removed.mT) @ torch.randn_like(mean)
            path[own, 0] = drawn[:, 0, :, 0].T
        return path[:, 0]

    def ends(self, evidence: Evidence) -> Tensor:
        """Return the latest readings, each with its time since the series' end, as (series, steps, 3, latent)."""
        rows = F.pad(_readings(evidence.messages), (0, 0, 0, 1))
        rows[:, 2], latest = evidence.times[:, None], []
        for own in rows.split(evidence.lengths):
            own[:, 2] -= own[-1, 2, 0].item()
            latest.append(own[~own[:, 0, 0].isnan()][-REACH:])
        return nn.utils.rnn.pad_sequence(latest, batch_first=True, padding_value=math.nan)

    def ahead(self, ends: Tensor, steps: int) -> GaussianStates:
        blocks = torch.arange(1, steps + 1).to(ends).split(_BLOCK)
        return _joined([self._at(own[:, 2, 0].nan_to_num(), own[:, :2], new) for own in ends for new in blocks])


def _readings(messages: Messages) -> Tensor:
    """Return each message as a reading of z and its noise variance: (steps, 2, latent)."""
    root = messages.root.diagonal(dim1=1, dim2=2)
    return torch.stack([messages.y / root, root**-2], 1)


def _marginals(process: ConditionedProcess, cross: Tensor, prior_variance: Tensor) -> tuple[Tensor, Tensor]:
    """Return the means and variances as (windows, steps, latent)."""
    mean, removed = process.at(cross)
    return mean[..., 0].permute(1, 2, 0), (prior_variance - removed.square().sum(3)).clamp(min=1e-12).permute(1, 2, 0)


def _joined(parts: list[tuple[Tensor, Tensor]]) -> GaussianStates:
    mean, variance = map(torch.cat, zip(*parts, strict=True))
    return GaussianStates(mean, variance.diag_embed())


def _blocks(evidence: Evidence) -> Iterator[tuple[slice, Tensor, int]]:
    """Yield consecutive steps, the steps with a message among and near them, and the first step of their series."""
    has_message, first = ~evidence.messages.y[:, 0].isnan(), 0
    for own in has_message.split(evidence.lengths):
        seen = first + own.nonzero()[:, 0]
        for start in range(first, first + len(own), _BLOCK):
            stop = min(start + _BLOCK, first + len(own))
            low, high = torch.searchsorted(seen, seen.new_tensor([start, stop])).tolist()
            yield slice(start, stop), seen[max(0, low - REACH) : high + REACH], first
        first += len(own)
