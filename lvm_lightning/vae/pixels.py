"""The likelihood of pixels that lie between black and white, and which likelihood suits a set of pictures."""

import math
from typing import TypeVar

import torch
from torch import Tensor

from lvm_lightning.core.numerics.densities import censored_logistic_log_prob, censored_logistic_moments
from lvm_lightning.data.schema import Schema
from lvm_lightning.data.statistics.sampling import thin
from lvm_lightning.vae.observation import Gaussian

Number = TypeVar("Number", float, Tensor)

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


class Censored(Gaussian):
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
