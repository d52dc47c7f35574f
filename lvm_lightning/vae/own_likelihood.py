"""A user's own likelihood: a module that takes the decoder's output, and returns a distribution over whole rows."""

from contextlib import suppress
from typing import Any, NamedTuple

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.distributions import Distribution, constraints

from lvm_lightning.core.numerics.distributions import described, factors, support_of_values
from lvm_lightning.core.numerics.tracing import may_have_gaps
from lvm_lightning.core.training.global_state import seeded
from lvm_lightning.data.schema import Schema
from lvm_lightning.errors import InputError
from lvm_lightning.vae.columns import Columns
from lvm_lightning.vae.observation import ObservationModel
from lvm_lightning.vae.pixels import BinaryPixels, RealPixels

_DRAWS_FOR_MOMENTS = 64


class Output(NamedTuple):
    distribution: Distribution  # of a flat batch
    leading: torch.Size  # the axes that the batch stands for: (n,), or (draws, n)


def distribution_from(part: nn.Module, decoded: Any, rows: int, schema: Schema) -> Distribution:
    found, shapes = part(decoded), (schema.shape, (schema.width,))
    if not (isinstance(found, Distribution) and found.batch_shape == (rows,) and found.event_shape in shapes):
        given = f" of shape {tuple(decoded.shape)}" if isinstance(decoded, Tensor) else ""
        raise InputError(
            f"For a decoder's output{given}, the likelihood {type(part).__name__} gives {described(found)}. It must "
            f"give a distribution with batch_shape ({rows},), the number of rows, and event_shape {schema.shape}, such "
            f"as Independent(Normal(mean, std), {len(schema.shape)})."
        )
    return found


def decoder_shape(part: nn.Module, schema: Schema) -> tuple[int, ...]:
    """Return the shape in which a built-in decoder must give a row's parameters to this likelihood.

    That is its `n_outputs`, or else the first of one, two or three values for each cell that gives a whole row.
    """
    if hasattr(part, "n_outputs"):
        return (int(part.n_outputs),)  # type: ignore[arg-type]
    failures = []
    for k in (1, 2, 3):
        for shape in dict.fromkeys([(k * schema.shape[0], *schema.shape[1:]), (k * schema.width,)]):
            try:
                distribution_from(part, torch.full((2, *shape), 0.5), 2, schema)
            except (RuntimeError, ValueError, IndexError) as error:
                failures.append(error)
            else:
                return shape
    first = failures[0]
    raise InputError(
        (str(first) if isinstance(first, InputError) else f"The likelihood {type(part).__name__} fails: {first}.")
        + " If it takes other than one, two or three values for each cell, give it their number as `n_outputs`."
    ) from first


def input_coding(schema: Schema, binary: bool = False, rescaled: bool = True) -> ObservationModel:
    """Return the built-in likelihood whose `features` are the encoder's input beside a user's own."""
    if schema.is_image:
        return BinaryPixels(schema) if binary else RealPixels(schema, shared=False, rescaled=rescaled)
    return Columns(schema, shared=False).without_parameters()


class OwnLikelihood(ObservationModel):
    """Gives a user's likelihood the methods of a built-in one. It scores rows in the data's own units."""

    def __init__(self, schema: Schema, part: nn.Module, example: Distribution, rescaled: bool) -> None:
        super().__init__(schema)
        self._held = (part,)  # not as a submodule, since the model has it as one already
        self.name, support = type(part).__name__, support_of_values(example)
        self.is_discrete = getattr(support, "is_discrete", None)  # None where it does not say
        self.inputs = input_coding(schema, support is constraints.boolean, rescaled)
        self.input_shape, self.takes_gaps = self.inputs.input_shape, bool(factors(example))
        self.flags_gaps = self.takes_gaps and self.inputs.flags_gaps
        if self.is_discrete is not None:
            self.measure = self.inputs.measure or ("probability" if self.is_discrete else "density")
        self._categorical = [j for j, column in enumerate(schema.columns) if column.categories]
        if self._categorical and self.is_discrete is False:
            raise InputError(
                f"The likelihood {self.name} is a density, so it cannot model the categories of "
                f"{schema.quoted(self._categorical)}; leave those columns out, or use likelihood=auto."
            )

    @property
    def part(self) -> nn.Module:
        return self._held[0]

    def output_of(self, decoded: Any, leading: torch.Size, dtype: torch.dtype) -> Output:
        decoded = apply_to_collection(decoded, Tensor, lambda part: part.to(dtype))
        return Output(distribution_from(self.part, decoded, leading.numel(), self.schema), leading)

    def check(self, x: Tensor) -> None:
        self.inputs.check(x)
        if not self.takes_gaps:
            self._refuse_gaps(x)

    def _refuse_gaps(self, x: Tensor) -> None:
        if (gaps := x.isnan().flatten(1).any(0)).any():
            raise InputError(
                f"There are gaps in {self.schema.quoted(gaps)}, and the likelihood {self.name} does not factorise over "
                "the cells, so it cannot leave them out. Return Independent(<a distribution of single cells>, 1), or "
                "give complete rows."
            )

    def observe(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return self.inputs.observe(x, dtype) if isinstance(self.inputs, BinaryPixels) else self.schema.flatten(x, dtype)

    def features(self, observed: Tensor) -> Tensor:
        is_coded = isinstance(self.inputs, BinaryPixels)
        return self.inputs.features(observed if is_coded else self.inputs.observe(observed, observed.dtype))

    def _cells(self, observed: Tensor, output: Output) -> Tensor:
        """Repeat the rows for each draw. A gap gets its column's mean, which keeps its unused gradient finite."""
        if self.takes_gaps and may_have_gaps(observed):
            typical = observed.new_tensor([0 if c.categories else c.center for c in self.schema.columns] or [0.5])
            observed = observed.where(~observed.isnan(), typical.round() if self.is_discrete else typical)
        return observed.expand(*output.leading, -1).reshape(-1, *output.distribution.event_shape)

    def require_support(self, observed: Tensor, output: Output) -> None:
        """Refuse a value to which the distribution gives no density."""
        support, cells = support_of_values(output.distribution), self._cells(observed, output)
        if support is not None and not support.event_dim and (outside := ~support.check(cells).flatten(1)).any():
            row, column = outside.nonzero()[0].tolist()
            raise InputError(
                f"{self.schema.quoted([column])} has the value {cells.flatten(1)[row, column]:g}, which is outside the "
                f"support of the likelihood {self.name}, {support}; correct it, or use another likelihood."
            )

    def log_prob(self, observed: Tensor, output: Output) -> Tensor:  # type: ignore[override]
        cells, single = self._cells(observed, output), factors(output.distribution)
        if not self.takes_gaps:
            self._refuse_gaps(observed)
        try:
            if single is None or not self.takes_gaps:
                return output.distribution.log_prob(cells).view(output.leading)
            return single.log_prob(cells).reshape(*output.leading, -1).masked_fill(observed.isnan(), 0).sum(-1)
        except ValueError:
            self.require_support(observed, output)
            raise

    def _moments(self, output: Output) -> tuple[Tensor, Tensor]:
        distribution = output.distribution
        try:
            mean, variance = distribution.mean, distribution.variance
        except NotImplementedError:
            with seeded(0, distribution.sample().device):
                variance, mean = torch.var_mean(distribution.sample((_DRAWS_FOR_MOMENTS,)), 0)
        with suppress(NotImplementedError):  # a Cauchy or a Categorical has no mean
            mean = mean if mean.isfinite().all() else distribution.mode.to(mean)
        return mean.reshape(*output.leading, -1), variance.reshape(*output.leading, -1)

    def mean(self, output: Output) -> Tensor:  # type: ignore[override]
        mean = self._moments(output)[0].clone()
        mean[..., self._categorical] = mean[..., self._categorical].round()
        return mean

    def sample(self, output: Output) -> Tensor:  # type: ignore[override]
        drawn = output.distribution.sample().reshape(*output.leading, -1)
        return drawn if drawn.is_floating_point() else drawn.double()

    def moments(self, observed: Tensor, output: Output) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return self._moments(output)

    def mixture(self, observed: Tensor, output: Any, weights: Tensor) -> tuple[Tensor, Tensor]:
        mean, spread = super().mixture(observed, output, weights)
        mean = mean.round() if self.is_discrete and not self.schema.is_image else mean
        single = factors(output.distribution)
        for j in self._categorical:
            cells, chances = self._cells(torch.full_like(mean, torch.nan).to(weights.device), output).clone(), []
            for category in range(len(self.schema.columns[j].categories)):
                cells[:, j] = category
                chances.append((weights * single.log_prob(cells)[:, j].exp().view_as(weights)).sum(0))  # type: ignore[union-attr]
            spread[:, j], mean[:, j] = torch.stack(chances).max(0)
        return mean, spread
