"""The built-in encoder and decoder that a VAE's options and data call for."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lvm_lightning.core.numerics.memory import require_memory
from lvm_lightning.core.training.steadying import FirstLayers
from lvm_lightning.data.schema import Schema
from lvm_lightning.errors import InputError
from lvm_lightning.parts import conditions, networks
from lvm_lightning.vae.observation import ObservationModel


def first_layers_of(encoder: nn.Module | None, model: ObservationModel, observed: Tensor) -> FirstLayers:
    """A convolution sums few inputs, so it keeps its pace. So does a user's own encoder, which is given as None."""
    layer = None if encoder is None else networks.first_layer(encoder)
    weights: list[Tensor] = [layer.weight] if isinstance(layer, nn.Linear) else []
    return FirstLayers(weights, model.features(observed).flatten(1), is_table=model.flags_gaps)


@dataclass
class Networks:
    options: Mapping[str, Any]
    schema: Schema
    latent_dim: int
    inputs: tuple[int, ...]  # the shape of the encoder's input for one row
    outputs: tuple[int, ...]  # that of the decoder's output
    keeps_shape: bool  # the likelihood is a user's, and must get exactly that shape

    def make(self, encoded: int | None = None) -> tuple[nn.Module, nn.Module]:
        """The encoder gives `encoded` values for a row, which by default are the means and log variances of z."""
        inputs, outputs = self.inputs, self.outputs
        kind, hidden, activation = (self.options[key] for key in ("network", "hidden", "activation"))
        latent, n_outputs = self.latent_dim, math.prod(outputs)
        encoder: nn.Module
        decoder: nn.Module
        given = conditions.width_of(self.schema.conditions)
        is_conv = kind == "conv" or (kind == "auto" and self.schema.is_image and self.schema.width > 1024)
        if kind == "conv" and not self.schema.is_image:
            raise InputError("network=conv needs images, and the data is a table; use network=mlp.")
        if is_conv:
            channels, (planes, rest) = (
                hidden or networks.default_channels(*inputs[1:]),
                divmod(n_outputs, math.prod(inputs[1:])),
            )
            if rest:
                raise InputError(f"A convolution cannot give the likelihood's {n_outputs} values; use network=mlp.")
            encoder = networks.conv_encoder(
                (inputs[0] + given, *inputs[1:]), channels, encoded or 2 * latent, activation
            )
            decoder = networks.ConvDecoder(latent + given, channels, (planes, *inputs[1:]), activation)
            decoder.is_flat = self.keeps_shape and len(outputs) == 1
        else:
            widths = networks.default_widths(self.schema.width) if hidden is None else hidden
            encoder = networks.mlp_encoder(
                (math.prod(inputs) + given,) if given else inputs, widths, encoded or 2 * latent, activation
            )
            decoder = networks.mlp([latent + given, *reversed(widths), n_outputs], activation)
            decoder.extend([nn.Unflatten(1, outputs)] if len(outputs) > 1 else [])
        if given:
            encoder, decoder = conditions.WithCondition(encoder, as_planes=is_conv), conditions.WithCondition(decoder)
        if any(column.later for column in self.schema.conditions):
            encoder = conditions.LaterLevels(encoder, self.schema.conditions, math.prod(inputs), scales_inputs=True)
            decoder = conditions.LaterLevels(decoder, self.schema.conditions, n_outputs, scales_inputs=False)
        return encoder, decoder

    def require_memory(self, components: int, device: torch.device) -> None:
        """Count the weights with their gradients, Adam's moments and the best copy, and the draws of z."""
        with torch.device("meta"):
            weights = sum(w.numel() for network in self.make() for w in network.parameters())
        options, widest = self.options, max(self.latent_dim, math.prod(self.outputs), *(self.options["hidden"] or ()))
        in_training = 128 * options["importance_samples"] * (8 * widest + components * self.latent_dim)
        in_scoring = 64 * options["eval_samples"] * (self.latent_dim + 3)
        sizes = ("latent_dim", "hidden", "prior_components", "importance_samples", "eval_samples")
        given = ", ".join(f"{name}={options[name]}" for name in sizes if options[name] is not None)
        needed = 4 * (5 * (weights + 2 * components * widest) + in_training + in_scoring)
        for size, place in (needed, device), (4 * weights, torch.device("cpu")):  # it is built on the CPU
            require_memory(size, place, f"A VAE with {given}", "lower the largest of these")
