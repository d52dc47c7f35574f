"""Observation models that treat all values of a row alike, as pixels, and which of them suits a set of pictures."""

import math
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lvm_lightning.core.numerics.densities import (
    censored_logistic_log_prob,
    censored_logistic_moments,
    discretized_logistic_log_prob,
    summed_log_sigmoid,
)
from lvm_lightning.core.numerics.noise import fresh_uniform, keyed_uniform, row_keys
from lvm_lightning.core.numerics.tracing import is_concrete, may_have_gaps
from lvm_lightning.data.schema import Schema
from lvm_lightning.data.statistics.sampling import thin
from lvm_lightning.errors import InputError
from lvm_lightning.parts.likelihoods import Bernoulli, Gaussian, Likelihood
from lvm_lightning.vae.observation import MIN_STD, ObservationModel, add_parameters, floored, learned_by

Number = TypeVar("Number", float, Tensor)

_QUANTILES = 32
_JUDGED_PIXELS = 2**22
_PILE = 1e-3  # of the pixels; fewer at the darkest or the brightest value do not make it a bound
_BACKGROUND = 0.1  # of the pixels are exactly black or white in pictures with a plain background
_LOG_STD_OF_A_LOGISTIC = math.log(math.pi / math.sqrt(3))


def _known_pixels(schema: Schema, images: Tensor) -> Tensor:
    pixels = schema.flatten(thin(images, max(10, _JUDGED_PIXELS // schema.width)), torch.float32)
    return pixels[pixels.isfinite()]


def _ends(pixels: Tensor) -> tuple[float, float]:
    """Return the values of black and white, or an infinity on a side where the pixels show no bound."""
    if not len(pixels) or (pixels.min() >= 0 and pixels.max() <= 1):
        return 0.0, 1.0
    least, most = pixels.aminmax()
    has_black, has_white = ((pixels == end).sum() > max(1, _PILE * len(pixels)) for end in (least, most))
    return least.item() if has_black else -math.inf, most.item() if has_white else math.inf


def suited_likelihood(schema: Schema, images: Tensor, has_own_decoder: bool, activation: str | None = None) -> str:
    """Name the likelihood that "auto" stands for, given a sample of the training pictures.

    A probability of 8-bit levels charges several nats for each pixel that is not background, whatever its value, and
    so takes the emptiest pictures for the most usual. It is therefore kept for colour pictures that fill their frame.
    A decoder that ends in a bounded `activation` gives chances or means, and never a logistic's location.
    """
    pixels = _known_pixels(schema, images)
    ends = _ends(pixels)
    if activation is not None:
        return "bernoulli" if activation == "sigmoid" and ends == (0, 1) else "gaussian"
    if ends != (0, 1):
        return "gaussian" if ends == (-math.inf, math.inf) else "censored"
    is_at_an_end, is_colour = (pixels == 0) | (pixels == 1), schema.shape[0] > 1
    if is_colour and has_own_decoder:  # it gives two values for each pixel, whatever the pictures show
        return "discretized"
    if is_at_an_end.all():
        return "bernoulli"
    has_8_bits = bool(((255 * pixels).round() - 255 * pixels).abs().max() < 1e-3)
    return "discretized" if is_colour and has_8_bits and is_at_an_end.float().mean() < _BACKGROUND else "censored"


def _with_means_in_gaps(observed: Tensor) -> Tensor:
    return observed.where(~observed.isnan(), observed.nanmean(0).nan_to_num(0.5))


class _UnitRange(ObservationModel):
    title: str

    def check(self, x: Tensor) -> None:
        super().check(x)
        x = x.nan_to_num() if x.is_floating_point() else x
        if not (x.dtype == torch.uint8 and self.schema.is_image) and x.numel() and (x.min() < 0 or x.max() > 1):
            raise InputError(
                f"The {self.title} likelihood takes values from 0 to 1, and the data runs from "
                f"{x.min():g} to {x.max():g}; rescale it, as by dividing 0 to 255 by 255, or use likelihood=gaussian."
            )


class BinaryPixels(_UnitRange):
    """A grey level is the chance of a 1: drawn afresh in training, and fixed for each image otherwise."""

    title, measure, output_meaning = "Bernoulli", "probability of black and white", "logits"

    def __init__(self, schema: Schema, takes_chances: bool = False) -> None:
        super().__init__(schema)
        self.takes_chances = takes_chances  # from the decoder, in place of logits

    def output_of(self, decoded: Any, leading: torch.Size, dtype: torch.dtype) -> Tensor:
        output = super().output_of(decoded, leading, dtype)
        if not self.takes_chances:
            return output
        limits = torch.finfo(dtype)  # a sigmoid rounds to 0 or 1 long before its logit is infinite
        return output.clamp(limits.tiny**0.5, 1 - limits.eps / 2).logit()

    def takes_outputs_within(self, low: float, high: float, rows: Tensor) -> bool:
        return self.takes_chances

    def observe(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        grey = self.schema.flatten(x, torch.float32)
        chance = fresh_uniform(grey) if self.training else keyed_uniform(row_keys(grey), grey.shape[1])
        binary = (chance.lt_(grey) if is_concrete(grey) else chance < grey).to(dtype)
        return binary.masked_fill_(grey.isnan(), math.nan) if x.is_floating_point() and may_have_gaps(grey) else binary

    def initialize(self, observed: Tensor) -> Tensor:
        return torch.logit((observed.nansum(0) + 0.5) / ((~observed.isnan()).sum(0) + 1))

    def log_prob(self, observed: Tensor, output: Tensor) -> Tensor:
        if output.requires_grad or not is_concrete(output) or may_have_gaps(observed):
            return super().log_prob(observed, output)
        return summed_log_sigmoid(output * (2 * observed - 1))[0]

    def cells(self, output: Tensor) -> tuple[Likelihood, Tensor]:
        return Bernoulli(), output


class DiscretizedPixels(_UnitRange):
    """A logistic distribution cut into the 256 levels of an 8-bit value. Outputs: means, then log scales."""

    title, outputs_per_value, measure = "Discretized", 2, "probability of 8-bit values"

    def observe(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return self.schema.flatten(x, dtype).mul(255).round_().div_(255)

    def _parameters_of(self, output: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_scale = output.chunk(2, -1)
        return mean, log_scale.clamp(-9, 3)  # past these, a bin has all of the mass or the tails have

    def initialize(self, observed: Tensor) -> Tensor:
        observed = _with_means_in_gaps(observed)
        scale = observed.std(0, correction=0).clamp(min=0.01) * math.sqrt(3) / math.pi
        return torch.cat([observed.mean(0), scale.log()])

    def log_prob_by_value(self, observed: Tensor, output: Tensor) -> Tensor:
        return discretized_logistic_log_prob(observed, *self._parameters_of(output))

    def moments(self, observed: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
        """Integrate the logistic that is clamped to 0 and 1, by the midpoint rule over its quantiles."""
        mean, log_scale = self._parameters_of(output)
        total = squares = torch.zeros_like(mean)
        for quantile in torch.logit((torch.arange(_QUANTILES) + 0.5) / _QUANTILES).tolist():
            value = torch.add(mean, log_scale.exp(), alpha=quantile).clamp_(0, 1)
            total, squares = total + value / _QUANTILES, squares + value.square() / _QUANTILES
        return total, (squares - total**2).clamp(min=0)

    def mean(self, output: Tensor) -> Tensor:
        return self._parameters_of(output)[0].clamp(0, 1)

    def sample(self, output: Tensor) -> Tensor:
        mean, log_scale = self._parameters_of(output)
        value = mean + log_scale.exp() * torch.logit(torch.rand_like(mean))
        return (value.clamp(0, 1) * 255).round() / 255


class RealPixels(ObservationModel):
    """Outputs: locations, then log scales unless one learned value is `shared` by all pixels.

    With `rescaled`, the networks see pixels from 0 to 1, whatever the schema's `pixel_range`.
    """

    def __init__(self, schema: Schema, shared: bool, rescaled: bool = True, kind: type[Likelihood] = Gaussian) -> None:
        self.outputs_per_value = 1 if shared else 2
        super().__init__(schema)
        self.raw_log_std = nn.Parameter(torch.zeros(())) if shared else None
        self.kind = kind
        add_parameters(self, kind, ())
        black, white = schema.pixel_range if rescaled else (0.0, 1.0)
        self._origin, self._unit = black, white - black

    def observe(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        if (self._origin, self._unit) == (0, 1):
            return self.schema.flatten(x, dtype)
        return ((self.schema.flatten(x, torch.float64) - self._origin) / self._unit).to(dtype)

    def takes_outputs_within(self, low: float, high: float, rows: Tensor) -> bool:
        """Means may be bounded as the pixels are. Log standard deviations may not."""
        pixels = self.observe(rows, torch.float32)
        return self.raw_log_std is not None and not ((pixels < low) | (pixels > high)).any()

    def _parameters_of(self, output: Tensor) -> tuple[Tensor, Tensor]:
        mean, raw = output.chunk(2, -1) if self.raw_log_std is None else (output, self.raw_log_std)
        return mean, floored(raw)

    def initialize(self, observed: Tensor) -> Tensor:
        observed = _with_means_in_gaps(observed)
        variance = observed.var(0, correction=0).mean().clamp(min=1e-4)
        if self.raw_log_std is None:
            return torch.cat([observed.mean(0), 0.5 * variance.log().expand(observed.shape[1])])
        self.raw_log_std.copy_(0.5 * variance.log())
        return observed.mean(0)

    def cells(self, output: Tensor) -> tuple[Likelihood, Tensor]:
        f, log_std = self._parameters_of(output)
        return self.kind(noise_variance=torch.exp(2 * log_std), **learned_by(self, self.kind, f.dtype)), f

    def log_prob_by_value(self, observed: Tensor, output: Tensor) -> Tensor:
        by_value = super().log_prob_by_value(observed, output)
        return by_value if self._unit == 1 else by_value - math.log(self._unit)

    def moments(self, observed: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = super().moments(observed, output)
        return self._origin + self._unit * mean, self._unit**2 * variance

    def sample(self, output: Tensor) -> Tensor:
        return self._origin + self._unit * super().sample(output)

    def at_floor(self, output: Tensor) -> list[str]:
        share = (self._parameters_of(output)[1] < math.log(2 * MIN_STD)).float().mean().item()
        return [f"{share:.1%} of the pixels"] if share >= 0.001 else []


class CensoredPixels(RealPixels):
    """A logistic distribution whose tails beyond black and white are moved to those two values.

    Black and white have probabilities, and the values between them a density, so any number of bits serves. A change
    of the pixels' unit shifts every picture's score alike. Outputs: as a Gaussian's, of the logistic before the cut.
    """

    measure = "density of pixels between black and white, and probability of those two"
    output_meaning = "the locations of a logistic distribution before it is cut at black and white"
    ends: Tensor  # black and white, as they are observed

    def __init__(self, schema: Schema, shared: bool, rescaled: bool = True) -> None:
        super().__init__(schema, shared, rescaled)
        self.register_buffer("ends", torch.tensor([0.0, 1.0]))

    def takes_outputs_within(self, low: float, high: float, rows: Tensor) -> bool:
        """To make black or white likely, the location must go far beyond it."""
        return False

    def measure_ends(self, images: Tensor) -> None:
        ends = torch.tensor(_ends(_known_pixels(self.schema, images)), dtype=torch.float64)
        self.ends.copy_(((ends - self._origin) / self._unit).clamp(-1e30, 1e30))  # an average of infinities is NaN

    def inner_ends(self) -> tuple[Tensor, Tensor]:
        """Return the values from which a pixel counts as black or white, which allow for rounding."""
        return self.ends[0] + 1e-6, self.ends[1] - 1e-6

    def log_scale(self, log_std: Number) -> Number:
        return log_std - _LOG_STD_OF_A_LOGISTIC

    def log_prob_by_value(self, observed: Tensor, output: Tensor) -> Tensor:
        location, log_std = self._parameters_of(output)
        by_value = censored_logistic_log_prob(observed, location, self.log_scale(log_std), *self.inner_ends())
        return by_value if self._unit == 1 else by_value - math.log(self._unit)

    def moments(self, observed: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
        location, log_std = (part.double() for part in self._parameters_of(output))
        mean, variance = censored_logistic_moments(location, self.log_scale(log_std).exp(), *self.ends.double())
        return self._origin + self._unit * mean, self._unit**2 * variance

    def mean(self, output: Tensor) -> Tensor:
        return self.moments(output, output)[0].to(output.dtype)

    def sample(self, output: Tensor) -> Tensor:
        location, log_std = self._parameters_of(output)
        value = location + self.log_scale(log_std).exp() * torch.logit(torch.rand_like(location), 1e-7)
        return self._origin + self._unit * value.clamp(*self.ends)

    def quick_parameters(self) -> list[Tensor]:
        return [] if self.raw_log_std is None else [self.raw_log_std]
