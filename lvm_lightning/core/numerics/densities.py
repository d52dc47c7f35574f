"""Log densities and divergences, element by element and with every constant kept."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

LOG_2PI = math.log(2 * math.pi)


def normal_log_prob(x: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    return -0.5 * ((x - mean) * torch.exp(-log_std)).square() - log_std - 0.5 * LOG_2PI


def standard_normal_log_prob(x: Tensor) -> Tensor:
    return -0.5 * (x.square() + LOG_2PI)


def kl_to_standard_normal(mean: Tensor, log_var: Tensor) -> Tensor:
    """Return KL(N(mean, var) || N(0, 1)) = (mean^2 + var - 1 - log var) / 2."""
    return 0.5 * (mean.square() + torch.expm1(log_var) - log_var)


def summed_log_sigmoid(t: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sum of log sigmoid(t) over the last axis, and sigmoid(t), on a CPU and without gradients.

    Up to eight factors share one logarithm, unless their product would underflow.
    """
    chances = t.sigmoid()
    products = chances.unflatten(-1, (math.gcd(t.shape[-1], 8), -1)).prod(-2)
    is_safe = products.numel() and products.min().item() > 1e-30
    return (products.log_() if is_safe else F.logsigmoid(t)).sum(-1), chances


def discretized_logistic_log_prob(x: Tensor, mean: Tensor, log_scale: Tensor) -> Tensor:
    """Return log mass of x's bin, for x in {0, 1/255, ..., 1}. The two outer bins take the tails.

    sigmoid(b) - sigmoid(a) = sigmoid(b) sigmoid(-a) (1 - exp(a - b)), which cancels nothing.
    """
    inverse_scale = torch.exp(-log_scale)
    middle, half_bin = (x - mean) * inverse_scale, inverse_scale / 510
    has_upper_edge, has_lower_edge = x < 1, x > 0
    return (
        F.logsigmoid(middle + half_bin) * has_upper_edge
        + F.logsigmoid(half_bin - middle) * has_lower_edge
        + torch.log(-torch.expm1(-2 * half_bin)) * (has_upper_edge & has_lower_edge)
    )


def censored_logistic_log_prob(x: Tensor, location: Tensor, log_scale: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Return the logistic's log density between `low` and `high`, and outside them the log mass of x's tail.

    The density is sigmoid(t) sigmoid(-t) / scale, and log sigmoid(-t) = log sigmoid(t) - t.
    """
    t = (x - location) * torch.exp(-log_scale)
    is_inside = ((x > low) & (x < high)).to(t.dtype)
    t = t * (1 - 2 * (x >= high).to(t.dtype))
    below = F.logsigmoid(t)
    return below + is_inside * (below - t - log_scale)


def _softplus_integral(u: Tensor) -> Tensor:
    """Return the integral of softplus up to u, which is the dilogarithm -Li2(-exp u), by Bernoulli's series."""
    w = F.softplus(-u.abs())
    square = w.square()
    series = w * (1 + w / 4 + square * (1 / 36 - square * (1 / 3600 - square / 211680)))
    return series.where(u <= 0, u.square() / 2 + math.pi**2 / 6 - series)


def censored_logistic_moments(location: Tensor, scale: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and variance of a logistic variable X that is clamped to `low` and `high`, which may be infinite.

    E max(X - a, 0) = scale softplus((location - a) / scale), and that of its square is 2 scale^2 times the integral.
    """
    middle = location.clamp(low, high)
    low, high = (middle - 30 * scale).maximum(low), (middle + 30 * scale).minimum(high)
    from_low, from_high = (location - low) / scale, (location - high) / scale
    beyond = scale * F.softplus(from_high, threshold=40)
    first = scale * F.softplus(from_low, threshold=40) - beyond
    second = 2 * scale**2 * (_softplus_integral(from_low) - _softplus_integral(from_high)) - 2 * (high - low) * beyond
    return (low + first).minimum(high), (second - first.square()).clamp(min=0)


def log_mean_exp(values: Tensor) -> Tensor:
    """Return log mean exp over the first axis."""
    return torch.logsumexp(values, 0) - math.log(len(values))


def normal_cross_entropy(mean: Tensor, log_var: Tensor, other_mean: Tensor, other_log_var: Tensor) -> Tensor:
    """Return -E log N(z; other) for z ~ N(mean, var)."""
    return 0.5 * (LOG_2PI + other_log_var + ((mean - other_mean).square() + log_var.exp()) * torch.exp(-other_log_var))
