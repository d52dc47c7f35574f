"""The gradient of the textbook VAE, written out. It takes a third of autograd's operations between the products."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lvm_lightning.core.numerics.densities import LOG_2PI, summed_log_sigmoid
from lvm_lightning.core.numerics.tracing import may_have_gaps
from lvm_lightning.core.training.private_api import is_hooked, relu_backward, silu_backward, tanh_backward
from lvm_lightning.parts.dense import Dense
from lvm_lightning.parts.likelihoods import Gaussian
from lvm_lightning.parts.networks import Centre
from lvm_lightning.parts.posteriors import LOG_VAR_RANGE
from lvm_lightning.parts.priors import Prior
from lvm_lightning.vae.observation import MIN_STD, ObservationModel
from lvm_lightning.vae.pixels import BinaryPixels, CensoredPixels, RealPixels

_MINUS_ONE = torch.tensor(-1.0)
# Each activation, and its derivative times a gradient. One that works in place takes that from its output.
_ACTIVATIONS: dict[type, tuple[Callable[[Tensor], Tensor], Callable[[Tensor, Tensor], Tensor]]] = {
    nn.ReLU: (torch.relu_, relu_backward),
    nn.Tanh: (torch.tanh_, tanh_backward),
    nn.SiLU: (F.silu, silu_backward),
}


class _Perceptron:
    """Dense layers with an activation between each two. `forward` keeps what `backward` needs."""

    def __init__(self, parts: list[nn.Module]) -> None:
        self.layers = [(part, part.weight, part.bias) for part in parts if isinstance(part, Dense)]
        self.activations = [_ACTIVATIONS[type(part)] for part in parts[1::2]]
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []

    @staticmethod
    def describes(parts: list[nn.Module]) -> bool:
        are_dense = all(type(part) is Dense and part.bias is not None for part in parts[::2])
        return len(parts) % 2 == 1 and are_dense and all(type(part) in _ACTIVATIONS for part in parts[1::2])

    def forward(self, x: Tensor) -> Tensor:
        self.inputs, self.outputs = [], []
        for depth, (layer, weight, bias) in enumerate(self.layers):
            self.inputs.append(self.activations[depth - 1][0](self.outputs[-1]) if depth else x)
            self.outputs.append(layer.product(self.inputs[-1], weight, bias))
        return self.outputs[-1]

    def backward(self, gradient: Tensor) -> Tensor:
        """Set each weight's `grad` from the gradient at the output, and return that at the first layer's output."""
        for depth, (layer, weight, bias) in reversed(list(enumerate(self.layers))):
            weight.grad = None  # so that its memory, which is in the cache, serves again
            weight.grad, bias.grad = layer.product(gradient.T, self.inputs[depth].T), gradient.sum(0)
            if depth:
                derivative = self.activations[depth - 1][1]
                gradient = derivative(layer.product(gradient, weight.T), self.outputs[depth - 1])
        return gradient


def _bernoulli(_: BinaryPixels, x: Tensor, logits: Tensor) -> tuple[float, Tensor]:
    """Return the rows' mean log p(x | z), and the gradient of its negative at the decoder's output."""
    signs = torch.add(_MINUS_ONE, x, alpha=2)
    by_row, chances = summed_log_sigmoid(logits.mul_(signs))
    return by_row.sum().item() / len(x), torch.addcmul(signs, chances, signs, value=-1).div_(-len(x))


def _gaussian(likelihood: Any, x: Tensor, mean: Tensor) -> tuple[float, Tensor]:
    """Return the same for pixels that share one variance, and set that variance's gradient."""
    raw, (n, width) = likelihood.raw_log_std, x.shape
    std, residuals = raw.exp().item() + MIN_STD, mean.sub_(x)
    squares = residuals.square().sum().item() / (n * std * std)
    raw.grad = raw.new_tensor((width - squares) * (1 - MIN_STD / std))
    return -0.5 * squares - width * (math.log(std * likelihood._unit) + 0.5 * LOG_2PI), residuals.div_(n * std * std)


def _censored(likelihood: Any, x: Tensor, location: Tensor) -> tuple[float, Tensor]:
    """Return the same for a censored logistic with one scale. Its terms are log sigmoid(t) and log sigmoid(-t)."""
    raw, (n, width), (black, white) = likelihood.raw_log_std, x.shape, likelihood.inner_ends()
    std = raw.exp().item() + MIN_STD
    log_scale = likelihood.log_scale(math.log(std))
    t = location.sub_(x).mul_(-math.exp(-log_scale))
    has_above, has_below = (torch.gt(x, black, out=torch.empty_like(x)), torch.lt(x, white, out=torch.empty_like(x)))
    terms, chances = has_above + has_below, t.sigmoid()
    inside = terms.sum().item() - n * width
    log_chances = t.abs().sigmoid_().log_().add_(t.clamp(max=0))
    total = log_chances.mul_(terms).addcmul_(has_above, t, value=-1).sum().item() - inside * log_scale
    slopes = has_below.addcmul_(terms, chances, value=-1)
    raw.grad = raw.new_tensor((t.mul_(slopes).sum().item() + inside) / n * (1 - MIN_STD / std))
    return total / n - width * math.log(likelihood._unit), slopes.mul_(math.exp(-log_scale) / n)


_LIKELIHOODS: dict[type, Callable[..., tuple[float, Tensor]]] = {
    BinaryPixels: _bernoulli,
    RealPixels: _gaussian,
    CensoredPixels: _censored,
}


@dataclass
class TextbookVAE:
    """Two multilayer perceptrons, the prior N(0, I) and Bernoulli, Gaussian or censored pixels, with one draw of z.

    Called on a batch, it sets each weight's `grad` to that of kl_weight KL - E_q log p(x | z), as a mean over the rows.
    """

    centre: Tensor
    encoder: _Perceptron
    decoder: _Perceptron
    likelihood: ObservationModel
    kl_weight: Tensor

    @classmethod
    def of(cls, model: Any) -> Self | None:
        """Return the gradient of an autoencoder, or None unless it has just these parts, all trained and unwatched."""
        kinds, likelihood = list(map(type, (model.encoder, model.decoder, model.prior))), model.likelihood
        if kinds != [nn.Sequential, nn.Sequential, Prior] or type(likelihood) not in _LIKELIHOODS:
            return None
        first, last, weights = list(model.encoder), list(model.decoder), list(model.parameters())
        if not (
            list(map(type, first[:2])) == [Centre, nn.Flatten]
            and all(map(_Perceptron.describes, (first[2:], last)))
            and likelihood.outputs_per_value == 1
            and getattr(likelihood, "kind", Gaussian) is Gaussian
            and all(weight.requires_grad for weight in weights)
            # There are as many parts as weights and biases, unless one is shared or another was added.
            and len(weights) == len(first) + len(last) + len(list(likelihood.parameters()))
            and not is_hooked(model)
        ):
            return None
        return cls(first[0].mean.flatten(), _Perceptron(first[2:]), _Perceptron(last), likelihood, model.kl_weight)

    @torch.no_grad()
    def __call__(self, rows: Tensor) -> dict[str, float] | None:
        """Return the terms of the model's `objective`, or None for a batch with gaps."""
        if rows.is_floating_point() and may_have_gaps(rows):
            return None
        x, n, kl_weight = self.likelihood.observe(rows, self.centre.dtype), len(rows), self.kl_weight.item()
        mean, raw_log_var = self.encoder.forward(x - self.centre).chunk(2, 1)
        log_var = raw_log_var.clamp(*LOG_VAR_RANGE)
        spread = log_var.mul(0.5).exp_().mul_(torch.randn_like(log_var))
        fit, at_output = _LIKELIHOODS[type(self.likelihood)](self.likelihood, x, self.decoder.forward(mean + spread))
        at_z, excess = self.decoder.backward(at_output) @ self.decoder.layers[0][1], log_var.expm1()
        at_log_var = spread.mul_(at_z).add_(excess, alpha=kl_weight / n).mul_(log_var.eq(raw_log_var)).mul_(0.5)
        self.encoder.backward(torch.cat([at_z.add_(mean, alpha=kl_weight / n), at_log_var], 1))
        kl = excess.addcmul_(mean, mean).sub_(log_var).sum().item() / (2 * n)
        return {"objective": fit - kl_weight * kl, "elbo": fit - kl, "reconstruction": fit, "kl": kl}
