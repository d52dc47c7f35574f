"""The checks of a user's own encoder and decoder, which come before any training."""

from contextlib import suppress

import torch

from lvm_lightning.core.training.global_state import evaluating
from lvm_lightning.errors import InputError
from lvm_lightning.parts import conditions
from lvm_lightning.vae.autoencoder import AutoencoderModule
from lvm_lightning.vae.output_activations import last_activation


def require_input(model: AutoencoderModule, name: str, shape: tuple[int, ...], meaning: str) -> None:
    try:
        with evaluating(model):
            inputs = torch.full((2, *shape), 0.5, dtype=model.dtype), model._neutral(2)
            model.get_submodule(name)(*(part for part in inputs if part is not None))
    except TypeError as error:
        if not model.schema.conditions:
            raise
        width = conditions.width_of(model.schema.conditions)
        raise InputError(
            f"The {name} must take the coded condition, (n, {width}), as a second argument: {error}."
        ) from error
    except RuntimeError as error:
        if "shape" in str(error) or "size" in str(error):
            raise InputError(
                f"The {name} must take the shape (n, {', '.join(map(str, shape))}): {meaning}. It fails: {error}"
            ) from error


def decoder_activation(model: AutoencoderModule, latent_dim: int) -> str | None:
    """Name the bounded activation that a user's decoder ends in, where a built-in likelihood takes its outputs."""
    if "decoder" not in (own := model._own_parts()) or "likelihood" in own:
        return None
    z, c = next(model.decoder.parameters(), model.kl_weight).new_zeros(2, latent_dim), model._neutral(2)
    with suppress(RuntimeError, TypeError), evaluating(model):  # `require_input` explains those
        return last_activation(model.decoder if c is None else lambda z: model.decoder(z, c.to(z)), z)
    return None
