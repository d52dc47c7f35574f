"""The encoder, which turns each step into a Gaussian message about its z."""

import math

import torch
from torch import Tensor, nn

from lvm_lightning.data.series.windows import Windows
from lvm_lightning.sequence_vae.dynamics import Messages

_LOG_ROOT, _REACH = 1.0, 6.0  # where the logarithm of a message's root starts, and how far it may move
_GAPPY_SHARE = 0.2  # of the training windows


class MessageEncoder(nn.Module):
    """The network gives a message's centre, the logarithm of its root's diagonal, and any entries above that."""

    above: Tensor

    def __init__(self, network: nn.Module, latent_dim: int) -> None:
        super().__init__()
        self.network, self.latent_dim = network, latent_dim
        self.register_buffer("above", torch.triu_indices(latent_dim, latent_dim, 1), persistent=False)

    @staticmethod
    def outputs(latent_dim: int, with_correlations: bool) -> int:
        return 2 * latent_dim + (math.comb(latent_dim, 2) if with_correlations else 0)

    def forward(self, features: Tensor) -> Messages:
        output, size = self.network(features).double(), self.latent_dim
        center, log_scale, above = output[:, :size], output[:, size : 2 * size], output[:, 2 * size :]
        unit = torch.ones_like(center).diag_embed()
        if above.shape[1]:
            unit[:, self.above[0], self.above[1]] = above
        root = torch.exp(_LOG_ROOT + _REACH * torch.tanh(log_scale / _REACH))[..., None] * unit
        return Messages((root @ center[..., None])[..., 0], root)


def with_random_gaps(observed: Tensor, windows: Windows) -> Tensor:
    """Hide cells in some windows, half of them for the whole window, as new series may lack what these all have.

    The ELBO is then that of the cells which are left, so no estimate is biased by it.
    """
    count, length = windows.times.shape
    rate = observed.new_empty(count, 1).uniform_(0, 0.3) * (observed.new_empty(count, 1).uniform_() < _GAPPY_SHARE)
    window = windows.slots // length
    hidden = (observed.new_empty(count, observed.shape[1]).uniform_() < rate)[window]
    gappy = observed.masked_fill(hidden | (torch.rand_like(observed) < rate[window]), math.nan)
    return observed.where(gappy.isnan().all(1, keepdim=True), gappy)
