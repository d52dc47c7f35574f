"""Encoders and decoders, sized from the data."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from lvm_lightning.parts.conditions import WithCondition
from lvm_lightning.parts.convolutions import Halving, channels_last
from lvm_lightning.parts.dense import Dense

ACTIVATIONS: dict[str, type[nn.Module]] = {"silu": nn.SiLU, "relu": nn.ReLU, "tanh": nn.Tanh}


def default_widths(n_inputs: int) -> list[int]:
    """Return the widths of two layers: twice the data's, but between 128 and 512."""
    return [min(512, max(128, 2 ** math.ceil(math.log2(2 * n_inputs))))] * 2


def default_channels(height: int, width: int) -> list[int]:
    """Return the channels of as many layers as halve the longer side to 7 or less."""
    halvings = max(1, math.ceil(math.log2(max(height, width) / 7)))
    return [min(256, 32 * 2**level) for level in range(halvings)]


class Centre(nn.Module):
    """Subtracts the mean input, which speeds up the first layer's learning."""

    mean: Tensor

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(*shape))

    def forward(self, x: Tensor) -> Tensor:
        return x - self.mean


def mlp(widths: Sequence[int], activation: str) -> nn.Sequential:
    layers = [part for n_in, n_out in pairwise(widths) for part in (Dense(n_in, n_out), ACTIVATIONS[activation]())]
    return nn.Sequential(*layers[:-1])


def mlp_encoder(shape: Sequence[int], hidden: Sequence[int], n_outputs: int, activation: str) -> nn.Sequential:
    return nn.Sequential(Centre(shape), nn.Flatten(), *mlp([math.prod(shape), *hidden, n_outputs], activation))


class GapEncoder(nn.Module):
    """A linear map of the cells and of a flag for each gap, and if `deep` a network's correction to it."""

    def __init__(self, width: int, n_outputs: int, deep: bool) -> None:
        super().__init__()
        self.paths = nn.ModuleList([mlp([2 * width, n_outputs], "silu")])
        if deep:
            self.paths.append(mlp([2 * width, *default_widths(width), n_outputs], "silu"))
        for path in self.paths:  # so that q starts near the prior
            path[-1].weight.data.mul_(0.1)  # type: ignore[index]

    def forward(self, x: Tensor) -> Tensor:
        features = torch.cat([x.nan_to_num(), x.isnan().to(x.dtype)], 1)
        return torch.stack([path(features) for path in self.paths]).sum(0)


def conv_encoder(shape: Sequence[int], channels: Sequence[int], n_outputs: int, activation: str) -> nn.Sequential:
    """Each convolution halves the sides, rounding up."""
    layers: list[nn.Module] = [Centre(shape)]
    for c_in, c_out in pairwise([shape[0], *channels]):
        layers += [Halving(c_in, c_out), ACTIVATIONS[activation]()]
    return nn.Sequential(*layers, nn.Flatten(), Dense(math.prod(_coarsest(shape, channels)), n_outputs))


class ConvDecoder(nn.Module):
    """The encoder's mirror: doubles the sides, then crops to `shape`."""

    def __init__(self, n_inputs: int, channels: Sequence[int], shape: Sequence[int], activation: str) -> None:
        super().__init__()
        self.shape, coarsest = tuple(shape), _coarsest(shape, channels)
        self.start = nn.Sequential(Dense(n_inputs, math.prod(coarsest)), nn.Unflatten(1, coarsest))
        self.layers = nn.Sequential()
        for c_in, c_out in pairwise([*reversed(channels), shape[0]]):
            self.layers.extend([ACTIVATIONS[activation](), nn.ConvTranspose2d(c_in, c_out, 4, stride=2, padding=1)])
        self.bias = nn.Parameter(torch.zeros(self.shape))
        self.widest = math.prod(_coarsest(shape, channels[:1]))  # the values of one image in the last hidden layer
        self.is_flat = False

    def forward(self, z: Tensor) -> Tensor:
        images = self.layers(channels_last(self.start(z)))
        images = images[..., : self.shape[1], : self.shape[2]] + self.bias
        return images.flatten(1) if self.is_flat else images


def _coarsest(shape: Sequence[int], channels: Sequence[int]) -> tuple[int, int, int]:
    return channels[-1], math.ceil(shape[1] / 2 ** len(channels)), math.ceil(shape[2] / 2 ** len(channels))


def centre_encoder(encoder: nn.Module, mean_input: Tensor, condition: Tensor | None) -> None:
    if isinstance(encoder, WithCondition) and condition is not None:
        mean_input = encoder.join(mean_input[None], condition)[0]
        encoder = encoder.network
    encoder[0].mean.copy_(mean_input)  # type: ignore[index]


def first_layer(network: nn.Module) -> nn.Linear | nn.Conv2d:
    return next(part for part in network.modules() if isinstance(part, nn.Linear | nn.Conv2d))


def bias_decoder(decoder: nn.Module, typical_output: Tensor) -> None:
    """Start a built-in decoder at the model that ignores z."""
    decoder = decoder.network if isinstance(decoder, WithCondition) else decoder
    last = decoder[-1] if isinstance(decoder, nn.Sequential) else decoder
    if isinstance(last, Dense | ConvDecoder):
        last.bias.copy_(typical_output.view_as(last.bias))
