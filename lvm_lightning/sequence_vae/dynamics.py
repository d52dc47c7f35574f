"""A prior over whole paths of z, which combines the steps' Gaussian messages exactly."""

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from lvm_lightning.core.numerics.densities import LOG_2PI
from lvm_lightning.data.series.windows import Windows
from lvm_lightning.kalman.inference import GaussianStates


class Messages(NamedTuple):
    """What each step says about its own z, in the form of an observation y ~ N(root z, I). NaN in y says nothing."""

    y: Tensor  # (steps, latent)
    root: Tensor  # (steps, latent, latent), triangular

    def expected_log_prob(self, q: GaussianStates) -> Tensor:
        error = self.y - (self.root @ q.mean[..., None])[..., 0]
        spread = ((self.root @ q.covariance) * self.root).sum(2)
        return -0.5 * (error.square() + spread + LOG_2PI).sum(1)

    def times(self, prior: GaussianStates) -> GaussianStates:
        """Return each step's posterior, given its own message alone."""
        cross = prior.covariance @ self.root.mT
        gain = torch.linalg.solve(self.root @ cross + torch.eye(cross.shape[1]).to(cross), cross.mT).mT
        error = self.y[..., None] - self.root @ prior.mean[..., None]
        return GaussianStates(prior.mean + (gain @ error)[..., 0], prior.covariance - gain @ cross.mT)


class Evidence(NamedTuple):
    """The messages of whole series, which lie end to end."""

    messages: Messages
    lengths: list[int]
    times: Tensor  # in the clock's steps


class Dynamics(nn.Module):
    """Its posterior is q(z) = p(z) prod_t N(y_t; root_t z_t, I) / Z. It computes in float64."""

    couples_dimensions: ClassVar[bool]  # it can use a message's correlations

    def combine(self, messages: Messages, windows: Windows) -> tuple[GaussianStates, Tensor]:
        """Return q(z_t) at the windows' rows, and the sum of their log Z, with gradients."""
        raise NotImplementedError

    def smoothed(self, evidence: Evidence) -> GaussianStates:
        """Return q(z_t) at every step."""
        raise NotImplementedError

    def predicted(self, evidence: Evidence) -> GaussianStates:
        """Return the distribution of z_t given the earlier messages, at least at the steps that have one."""
        raise NotImplementedError

    def draw(self, evidence: Evidence) -> Tensor:
        """Draw one path from q for each series."""
        raise NotImplementedError

    def ends(self, evidence: Evidence) -> Tensor:
        """Return all that a forecast needs of each series: (series, ...)."""
        raise NotImplementedError

    def ahead(self, ends: Tensor, steps: int) -> GaussianStates:
        """Return the distribution of z at the steps after those ends, series by series."""
        raise NotImplementedError
