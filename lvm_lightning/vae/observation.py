"""Likelihoods p(x | z) that treat all values of a row alike, as pixels."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Distribution

from lvm_lightning.core.numerics.densities import (
    bernoulli_log_prob,
    discretized_logistic_log_prob,
    normal_log_prob,
    summed_log_sigmoid,
)
from lvm_lightning.core.numerics.noise import fresh_uniform, keyed_uniform, row_keys
from lvm_lightning.core.numerics.tracing import is_concrete, may_have_gaps
from lvm_lightning.data.schema import Schema
from lvm_lightning.errors import InputError

_QUANTILES = 32
MIN_STD = 1e-3  # of a pixel's range, or of a column's standard deviation


def floored(raw_log_std: Tensor) -> Tensor:
    """Return log(exp(raw) + MIN_STD): without a floor, a value that never varies has unbounded likelihood."""
    return math.log(MIN_STD) + F.softplus(raw_log_std - math.log(MIN_STD))


class Likelihood(nn.Module):
    """Links rows, in the data's own units, with the networks' inputs and outputs.

    Called on a decoder's output it returns p(x | z), as a user's own likelihood does. Training calls the methods below
    instead, which score many draws of z against rows that are prepared only once.

    Shapes: x and observed are (n, d); output is (..., n, n_outputs).
    """

    outputs_per_value = 1
    takes_gaps = True
    flags_gaps = False  # the encoder's input says where the gaps are
    measure: str | None = None  # what it is a probability of, where that is not the table's columns as they are

    output_meaning = "standardized means, logits or logarithms"

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.schema = schema
        self.input_shape = schema.shape
        self.n_outputs = self.outputs_per_value * schema.width

    def forward(self, decoded: Tensor) -> Distribution:
        return RowDistribution(self, self.output_of(decoded, decoded.shape[:1], decoded.dtype))

    def output_of(self, decoded: Any, leading: torch.Size, dtype: torch.dtype) -> Any:
        """Turn what the decoder gave for a flat batch of z into an output with these leading axes."""
        if (given := math.prod(decoded.shape[1:])) != self.n_outputs:
            raise InputError(f"The decoder gives {given} values a row; the likelihood needs {self.n_outputs}.")
        return decoded.to(dtype).reshape(*leading, given)

    def takes_outputs_within(self, low: float, high: float, rows: Tensor) -> bool:
        """Say whether a decoder whose outputs stay in this range can fit these rows."""
        return False

    def check(self, x: Tensor) -> None:
        """Refuse rows that the likelihood cannot score."""
        if x.is_floating_point() and x.isinf().any():
            raise InputError("A value is infinite; correct it, or make it NaN to treat it as missing.")

    def observe(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the values that are scored."""
        return self.schema.flatten(x, dtype)

    def learned_from(self, observed: Tensor) -> Tensor:
        """Return the part of the observed values that the networks are trained on."""
        return observed

    def features(self, observed: Tensor) -> Tensor:
        """Return the encoder's input. A hole is mid-grey there."""
        return (observed.nan_to_num(0.5) if may_have_gaps(observed) else observed).unflatten(1, self.input_shape)

    def measure_rows(self, observed: Tensor) -> None:
        """Take from the training rows whatever `features` needs."""

    def initialize(self, observed: Tensor) -> Tensor:
        """Start any parameters of its own, and return the output that fits best without z."""
        raise NotImplementedError

    def log_prob(self, observed: Tensor, output: Tensor) -> Tensor:
        """Return log p(x | z), summed over the row's observed values."""
        if not may_have_gaps(observed):
            return self.log_prob_by_value(observed, output).sum(-1)
        return self.log_prob_by_value(observed.nan_to_num(), output).masked_fill(observed.isnan(), 0).sum(-1)

    def log_prob_by_value(self, observed: Tensor, output: Tensor) -> Tensor:
        raise NotImplementedError

    def reconstruction(self, observed: Tensor, output: Tensor) -> Tensor:
        """Return the expected value of this row, which is `mean` unless the likelihood takes something as given."""
        return self.mean(output)

    def moments(self, observed: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
        """Return each value's mean and variance."""
        raise NotImplementedError

    def mean(self, output: Tensor) -> Tensor:
        raise NotImplementedError

    def sample(self, output: Tensor) -> Tensor:
        raise NotImplementedError

    def sample_beside(self, observed: Tensor, output: Tensor) -> Tensor:
        """Draw values for the gaps of these rows."""
        return self.sample(output)

    def mixture(self, observed: Tensor, output: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return best values and their spread under a mixture of (draws, n, outputs) with (draws, n) weights."""
        means, variances = (part.double() for part in self.moments(observed, output))
        mean = (weights[..., None] * means).sum(0)
        return mean, (weights[..., None] * (variances + (means - mean).square())).sum(0).sqrt()

    def at_floor(self, output: Tensor) -> list[str]:
        """Name the columns or pixels whose standard deviation is at its floor."""
        return []

    def quick_parameters(self) -> list[Tensor]:
        """Return the noise parameters that need larger steps than a network's weights, to keep up with those."""
        return []


class RowDistribution(Distribution):
    """A built-in likelihood at one output, as a distribution over whole rows in the data's own units."""

    arg_constraints = {}  # noqa: RUF012

    def __init__(self, likelihood: Likelihood, output: Tensor) -> None:
        super().__init__(output.shape[:-1], torch.Size(likelihood.schema.shape), validate_args=False)
        self.likelihood, self.output = likelihood, output

    def log_prob(self, value: Tensor) -> Tensor:
        rows = value.reshape(-1, *self.event_shape).to(self.output.device)
        is_flat = value.shape[-len(self.event_shape) :] != self.event_shape
        observed = self.likelihood.observe(rows, self.output.dtype)
        leading = value.shape[: -1 if is_flat else -len(self.event_shape)]
        return self.likelihood.log_prob(observed.view(*leading, -1), self.output)

    @property
    def mean(self) -> Tensor:
        return self.likelihood.mean(self.output).unflatten(-1, self.event_shape)

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        output = self.output.expand(*sample_shape, *self.output.shape)
        return self.likelihood.sample(output).unflatten(-1, self.event_shape)


def _with_means_in_gaps(observed: Tensor) -> Tensor:
    return observed.where(~observed.isnan(), observed.nanmean(0).nan_to_num(0.5))


class _UnitRange(Likelihood):
    def check(self, x: Tensor) -> None:
        super().check(x)
        x = x.nan_to_num() if x.is_floating_point() else x
        if not (x.dtype == torch.uint8 and self.schema.is_image) and x.numel() and (x.min() < 0 or x.max() > 1):
            raise InputError(
                f"The {type(self).__name__} likelihood takes values from 0 to 1, and the data runs from "
                f"{x.min():g} to {x.max():g}; rescale it, as by dividing 0 to 255 by 255, or use likelihood=gaussian."
            )


class Bernoulli(_UnitRange):
    """A grey level is the chance of a 1: drawn afresh in training, and fixed for each image otherwise."""

    measure, output_meaning = "probability of black and white", "logits"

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

    def log_prob_by_value(self, observed: Tensor, output: Tensor) -> Tensor:
        return bernoulli_log_prob(observed, output)

    def moments(self, observed: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
        return (chance := output.sigmoid()), chance * (1 - chance)

    def mean(self, output: Tensor) -> Tensor:
        return output.sigmoid()

    def sample(self, output: Tensor) -> Tensor:
        return torch.bernoulli(output.sigmoid())


class Discretized(_UnitRange):
    """A logistic distribution cut into the 256 levels of an 8-bit value. Outputs: means, then log scales."""

    outputs_per_value, measure = 2, "probability of 8-bit values"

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


class Gaussian(Likelihood):
    """Outputs: means, then log standard deviations unless one learned value is `shared` by all pixels.

    With `rescaled`, the networks see pixels from 0 to 1, whatever the schema's `pixel_range`.
    """

    def __init__(self, schema: Schema, shared: bool, rescaled: bool = True) -> None:
        self.outputs_per_value = 1 if shared else 2
        super().__init__(schema)
        self.raw_log_std = nn.Parameter(torch.zeros(())) if shared else None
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

    def log_prob_by_value(self, observed: Tensor, output: Tensor) -> Tensor:
        by_value = normal_log_prob(observed, *self._parameters_of(output))
        return by_value if self._unit == 1 else by_value - math.log(self._unit)

    def moments(self, observed: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
        return self.mean(output), (self._unit * self._parameters_of(output)[1].exp()).square()

    def mean(self, output: Tensor) -> Tensor:
        return self._origin + self._unit * self._parameters_of(output)[0]

    def sample(self, output: Tensor) -> Tensor:
        mean, log_std = self._parameters_of(output)
        return self._origin + self._unit * (mean + log_std.exp() * torch.randn_like(mean))

    def at_floor(self, output: Tensor) -> list[str]:
        share = (self._parameters_of(output)[1] < math.log(2 * MIN_STD)).float().mean().item()
        return [f"{share:.1%} of the pixels"] if share >= 0.001 else []
