"""A proposal for importance sampling that is fitted to each row's own posterior."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from lvm_lightning.core.numerics.densities import standard_normal_log_prob

FROM_Q = 4  # every fourth draw is q's own, which bounds the weights where the fit is poor
_REACH = 2.0  # of the differences, in q's standard deviations
_LEAST_CURVATURE = 0.3  # of q's; along a ridge or between modes there may be none
_STEPS = 0.25, 0.5, 1.0


def laplace_draws(log_joint: Callable[[Tensor], Tensor], noise: Tensor) -> tuple[Tensor, Tensor]:
    """Turn N(0, 1) noise (samples, n, latent) into draws and their log density, in units in which q is N(0, I).

    Differences of the gradient across q give the posterior's slope and curvature. A Newton step from them finds the
    centre of a Gaussian with a full covariance, which mends both the encoder's error and q's independent dimensions.
    """
    samples, rows, size = noise.shape
    axes = _REACH * torch.eye(size).to(noise)[:, None].expand(-1, rows, -1)
    ahead, behind = torch.cat([_gradient(log_joint, part) for part in torch.cat([axes, -axes]).split(16)]).chunk(2)
    hessian = ((behind - ahead) / (2 * _REACH)).transpose(0, 1)
    curvatures, directions = torch.linalg.eigh((hessian + hessian.mT) / 2)
    stds = curvatures.clamp(min=_LEAST_CURVATURE).rsqrt()

    def along(points: Tensor) -> Tensor:
        return torch.einsum("...na,nab->...nb", points, directions)

    def back(points: Tensor) -> Tensor:
        return torch.einsum("...nb,nab->...na", points, directions)

    centres = noise.new_tensor(_STEPS)[:, None, None] * back(along((ahead + behind).mean(0) / 2) * stds.square())
    centre = centres[log_joint(centres).argmax(0), range(rows)]
    points = centre + back(stds * noise)
    points[::FROM_Q], share = noise[::FROM_Q], math.ceil(samples / FROM_Q) / samples
    of_q = standard_normal_log_prob(points).sum(-1)
    of_fit = (standard_normal_log_prob(along(points - centre) / stds) - stds.log()).sum(-1)
    return points, (torch.stack([of_q, of_fit]) + noise.new_tensor([share, 1 - share]).log()[:, None, None]).logsumexp(
        0
    )


def _gradient(function: Callable[[Tensor], Tensor], points: Tensor) -> Tensor:
    with torch.enable_grad():
        points = points.detach().requires_grad_()
        return torch.autograd.grad(function(points).sum(), points)[0].nan_to_num(0, 0, 0)
