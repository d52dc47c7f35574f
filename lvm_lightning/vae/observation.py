"""An autoencoder's observation model: p(x | z) of whole rows, from the likelihoods of their cells."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Distribution

from lvm_lightning.core.numerics.tracing import may_have_gaps
from lvm_lightning.data.schema import Schema
from lvm_lightning.errors import InputError
from lvm_lightning.parts.likelihoods import Likelihood, free_starts, of_free

MIN_STD = 1e-3  # of a pixel's range, or of a column's standard deviation


def floored(raw_log_std: Tensor) -> Tensor:
    """Return log(exp(raw) + MIN_STD): without a floor, a value that never varies has unbounded likelihood."""
    return math.log(MIN_STD) + F.softplus(raw_log_std - math.log(MIN_STD))


def add_parameters(module: nn.Module, kind: type[Likelihood], size: tuple[int, ...], **starts: float) -> None:
    """Give a module the further parameters of a likelihood. `starts` replace its own, on the logarithmic scale."""
    for name, start in free_starts(kind).items():
        module.register_parameter(name, nn.Parameter(torch.full(size, starts.get(name, start))))


def learned_by(module: nn.Module, kind: type[Likelihood], dtype: torch.dtype) -> dict[str, Tensor]:
    return of_free(kind, {name: getattr(module, name).to(dtype) for name in free_starts(kind)})


class ObservationModel(nn.Module):
    """Links rows, in the data's own units, with the networks' inputs and outputs.

    Called on a decoder's output it returns p(x | z), as a user's own module does. Training calls the methods below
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

    def cells(self, output: Tensor) -> tuple[Likelihood, Tensor]:
        """Return the likelihood that all cells share, and its latent predictor for each."""
        raise NotImplementedError

    def log_prob_by_value(self, observed: Tensor, output: Tensor) -> Tensor:
        likelihood, f = self.cells(output)
        return likelihood.log_prob(observed, f)

    def reconstruction(self, observed: Tensor, output: Tensor) -> Tensor:
        """Return the expected value of this row, which is `mean` unless the likelihood takes something as given."""
        return self.mean(output)

    def moments(self, observed: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
        """Return each value's mean and variance."""
        likelihood, f = self.cells(output)
        return likelihood.moments(f)

    def mean(self, output: Tensor) -> Tensor:
        return self.moments(output, output)[0]

    def sample(self, output: Tensor) -> Tensor:
        likelihood, f = self.cells(output)
        return likelihood.sample(f)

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

    def __init__(self, likelihood: ObservationModel, output: Tensor) -> None:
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
