"""The Kalman model as the prior of a path."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lvm_lightning.data.series.windows import Windows
from lvm_lightning.kalman import inference
from lvm_lightning.kalman.blocks import Answer, by_blocks, ends_by_blocks
from lvm_lightning.kalman.inference import GaussianStates, KalmanSmoother
from lvm_lightning.kalman.sampling import draw_states
from lvm_lightning.kalman.steps import Steps
from lvm_lightning.kalman.system import System
from lvm_lightning.sequence_vae.dynamics import Dynamics, Evidence, Messages

_RATE = 0.2  # in radians a step, at which z starts to turn into its speed
_OFF_DIAGONAL = 0.1  # the unit of those parameters, which Adam moves by as much as it does a logarithm
_FEWEST_HIDDEN = 4


class KalmanDynamics(Dynamics):
    """The state is z with hidden states, such as its speed. It is stationary, with the covariance I.

    With a skew-symmetric S and a triangular L, let F = S - L L' / 2 and M = (I - F / 2)^-1. Then A = M (I + F / 2) and
    Q = M L L' M' have A A' + Q = I. In some basis, every stable system has that form.
    """

    couples_dimensions = True

    def __init__(self, latent_dim: int, seasons: Sequence[float]) -> None:
        """Each z starts as a smooth process with a speed. A season of the clock gets two waves of hidden states."""
        super().__init__()
        periods = [season / j for season in seasons[:1] for j in (1, 2) if season / j > 2]
        self.latent_dim, waves = latent_dim, latent_dim + max(latent_dim, _FEWEST_HIDDEN)
        size = waves + 2 * len(periods)
        turning, noise = 0.01 * torch.randn(size, size), torch.full((size,), math.sqrt(2 * _RATE))
        turning.diagonal(latent_dim)[:latent_dim], noise[:latent_dim] = _RATE, 0.1
        for j, period in enumerate(periods):
            turning.diagonal(1)[waves + 2 * j], noise[waves:] = 2 * math.tan(math.pi / period), 0.1
        self.turning = nn.Parameter(turning.triu(1) / _OFF_DIAGONAL)
        self.noise = nn.Parameter(noise.log().diag())

    def matrices(self) -> tuple[Tensor, Tensor]:
        """Return A and Q."""
        noise, turning = self.noise.double(), _OFF_DIAGONAL * self.turning.double().triu(1)
        root = noise.diagonal().exp()[:, None] * (
            identity := torch.eye(len(noise)).to(noise)
        ) + _OFF_DIAGONAL * noise.tril(-1)
        half = (turning - turning.T - root @ root.T / 2) / 2
        inverse = torch.linalg.inv_ex(identity - half).inverse
        return inverse @ (identity + half), (inverse @ root) @ (inverse @ root).T

    def _system(self, root: Tensor) -> System:
        A, Q = self.matrices()
        identity, size = torch.eye(len(A)).to(A), self.latent_dim
        C, R = F.pad(root, (0, len(A) - size)), A.new_ones(size, 1)
        return System(A, Q, C, A.new_zeros(size), R, A.new_zeros(len(A)), identity)

    def _of_z(self, states: GaussianStates) -> GaussianStates:
        return GaussianStates(
            states.mean[:, : self.latent_dim], states.covariance[:, : self.latent_dim, : self.latent_dim]
        )

    def combine(self, messages: Messages, windows: Windows) -> tuple[GaussianStates, Tensor]:
        y, root = windows.spread(messages.y, math.nan), windows.spread(messages.root, 0)
        posterior = KalmanSmoother(self._system(root.flatten(0, 1)), y.flatten(0, 1), [y.shape[1]] * len(y))
        return GaussianStates(
            *(part[windows.slots] for part in self._of_z(posterior.smoothed))
        ), posterior.log_likelihood()

    def _by_blocks(self, answer: Answer, evidence: Evidence, smooths: bool) -> list[Tensor]:
        (y, root), lengths, _ = evidence
        return by_blocks(answer, Steps.of(y, lengths), self._system(root), None, smooths)

    def smoothed(self, evidence: Evidence) -> GaussianStates:
        return GaussianStates(*self._by_blocks(lambda own, _: self._of_z(own.smoothed), evidence, smooths=True))

    def predicted(self, evidence: Evidence) -> GaussianStates:
        return GaussianStates(*self._by_blocks(lambda own, _: self._of_z(own.predicted()), evidence, smooths=False))

    def draw(self, evidence: Evidence) -> Tensor:
        (y, root), lengths, _ = evidence
        return draw_states(self._system(root), Steps.of(y, lengths))[:, : self.latent_dim]

    def ends(self, evidence: Evidence) -> Tensor:
        """Return each last filtered state's mean, with its covariance beside it."""
        (y, root), lengths, _ = evidence
        mean, covariance = ends_by_blocks(Steps.of(y, lengths), self._system(root))
        return torch.cat([mean, covariance], 2)

    def ahead(self, ends: Tensor, steps: int) -> GaussianStates:
        system = self._system(ends.new_zeros(self.latent_dim, self.latent_dim))
        state, path = GaussianStates(ends[..., 0], ends[..., 1:]), []
        for _ in range(steps):
            state = GaussianStates(*inference.continued(system, state)[5:7])
            path.append(self._of_z(state))
        return GaussianStates(*(torch.stack(part, 1).flatten(0, 1) for part in zip(*path, strict=True)))
