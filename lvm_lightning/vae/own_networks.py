"""The checks of a user's own encoder and decoder, which come before any training."""

from contextlib import suppress

import torch

from lvm_lightning.core.training.global_state import evaluating
from lvm_lightning.errors import InputError
from lvm_lightning.parts import conditions
from lvm_lightning.parts.priors import takes_condition
from lvm_lightning.vae.autoencoder import AutoencoderModule
from lvm_lightning.vae.output_activations import last_activation
from lvm_lightning.vae.own_likelihood import input_coding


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


def own_latent_shape(model: AutoencoderModule) -> tuple[int, ...] | None:
    """Return the event shape of a user's prior, or else of the distribution that their encoder gives."""
    own, c, schema = model._own_parts(), model._neutral(2), model.schema
    if "prior" in own and takes_condition(model.prior) and c is None:
        with suppress(TypeError):
            return tuple(getattr(model.prior(), "event_shape", ())) or None
        raise InputError("The prior takes a condition, and the data has none; give data.condition, or fit(condition=).")
    given = None
    with suppress(RuntimeError, TypeError), evaluating(model):  # `require_input` explains those
        if "prior" in own:
            given = model.prior(c) if takes_condition(model.prior) else model.prior()
        elif "encoder" in own:
            shape = schema.shape if schema.is_image or model.needs.counts else input_coding(schema).input_shape
            device = next(model.encoder.parameters(), model.kl_weight).device
            inputs = torch.full((2, *shape), 0.5, dtype=model.dtype, device=device)
            given = model.encoder(inputs) if c is None else model.encoder(inputs, c.to(inputs))
    return tuple(getattr(given, "event_shape", ())) or None


def decoder_activation(model: AutoencoderModule, latent_shape: tuple[int, ...]) -> str | None:
    """Name the bounded activation that a user's decoder ends in, where a built-in likelihood takes its outputs."""
    if "decoder" not in (own := model._own_parts()) or "likelihood" in own:
        return None
    z, c = next(model.decoder.parameters(), model.kl_weight).new_zeros(2, *latent_shape), model._neutral(2)
    with suppress(RuntimeError, TypeError), evaluating(model):  # `require_input` explains those
        return last_activation(model.decoder if c is None else lambda z: model.decoder(z, c.to(z)), z)
    return None
