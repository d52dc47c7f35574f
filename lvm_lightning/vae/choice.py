"""Which observation model a VAE's option `likelihood` and its data call for."""

from lvm_lightning.data.schema import Schema
from lvm_lightning.errors import InputError
from lvm_lightning.parts.likelihoods import LIKELIHOODS, likelihood_named
from lvm_lightning.vae.columns import Columns
from lvm_lightning.vae.count_matrix import CountMatrix
from lvm_lightning.vae.observation import ObservationModel
from lvm_lightning.vae.pixels import BinaryPixels, CensoredPixels, DiscretizedPixels, RealPixels

_OF_PIXELS_ALONE = ("bernoulli", "censored", "discretized")
REASONS = {
    "bernoulli": "the pixels are black or white, so their likelihood is bernoulli",
    "censored": "the pixels have a bounded range, so their likelihood is a censored logistic",
    "discretized": "the pixels are 8-bit colours, so their likelihood is a discretized logistic",
    "gaussian": "the pixels show no bounds that the decoder could pass, so their likelihood is gaussian",
}


def support_of(name: str) -> str:
    """Say whether the option is for "real" numbers, for a matrix of each "count", or for "pixels"."""
    if name in _OF_PIXELS_ALONE:
        return "pixels"
    return "real" if name == "auto" else likelihood_named(name, ("real", "count"), ("auto", *_OF_PIXELS_ALONE)).support


def observation_model_for(
    schema: Schema, name: str, shared: bool, rescaled: bool, takes_chances: bool
) -> ObservationModel:
    """The noise may be `shared` by all rows, and pixels `rescaled` to run from 0 to 1."""
    if (support := support_of(name)) == "count":
        if schema.is_image:
            raise InputError(
                f"likelihood={name} takes a matrix of counts, and the data is images; use likelihood=auto."
            )
        return CountMatrix(schema, LIKELIHOODS[name])
    if support == "real":
        kind = LIKELIHOODS["gaussian" if name == "auto" else name]
        return RealPixels(schema, shared, rescaled, kind) if schema.is_image else Columns(schema, shared, kind)
    if name == "censored":
        if not schema.is_image:
            raise InputError("likelihood=censored takes images, and the data is a table; use likelihood=auto.")
        return CensoredPixels(schema, shared, rescaled)
    if other := [column.name for column in schema.columns if column.kind != "real" and column.categories != (0, 1)]:
        raise InputError(f"likelihood={name} cannot model the column {other[0]!r}; use likelihood=auto.")
    return BinaryPixels(schema, takes_chances) if name == "bernoulli" else DiscretizedPixels(schema)
