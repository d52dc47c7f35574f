"""What the models need to know about any of torch's distributions."""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, Normal, Transform, TransformedDistribution
from torch.distributions.constraints import Constraint


def base_and_transforms(distribution: Distribution) -> tuple[Distribution, list[Transform]]:
    """Return the distribution that draws start from, and the transforms that they pass through, as in a flow."""
    if type(distribution).rsample not in (Independent.rsample, TransformedDistribution.rsample):
        return distribution, []
    base, transforms = base_and_transforms(distribution.base_dist)  # type: ignore[attr-defined]
    return base, [*transforms, *getattr(distribution, "transforms", ())]


def transformed(points: Tensor, transforms: list[Transform]) -> Tensor:
    for transform in transforms:
        points = transform(points)
    return points


def factors(distribution: Distribution) -> Distribution | None:
    """Return the distribution of each single value, or None unless `Independent` says that it factorises."""
    while isinstance(distribution, Independent):
        distribution = distribution.base_dist
    return None if distribution.event_shape else distribution


def support_of_values(distribution: Distribution) -> Constraint | None:
    """Return the constraint on single values, or None if the distribution states none."""
    try:
        support = distribution.support
    except NotImplementedError:
        return None
    while hasattr(support, "base_constraint"):
        support = support.base_constraint  # type: ignore[union-attr]
    return support


def described(distribution: object) -> str:
    """Name a distribution and its shapes, for a message."""
    if not isinstance(distribution, Distribution):
        return f"a {type(distribution).__name__}"
    name, inner = type(distribution).__name__, getattr(distribution, "base_dist", None)
    name += f"({type(inner).__name__})" if inner is not None else ""
    return (
        f"{name} with batch_shape {tuple(distribution.batch_shape)} and event_shape {tuple(distribution.event_shape)}"
    )


class Flat(Distribution):
    """A distribution with its event on one axis."""

    arg_constraints = {}  # noqa: RUF012

    def __init__(self, shaped: Distribution) -> None:
        super().__init__(shaped.batch_shape, torch.Size([shaped.event_shape.numel()]), validate_args=False)
        self.shaped, self.has_rsample = shaped, shaped.has_rsample

    def _flat(self, value: Tensor) -> Tensor:
        return value.flatten(-len(self.shaped.event_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return self.shaped.log_prob(value.unflatten(-1, self.shaped.event_shape))

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self._flat(self.shaped.rsample(sample_shape))

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self._flat(self.shaped.sample(sample_shape))

    def entropy(self) -> Tensor:
        return self.shaped.entropy()

    @property
    def mean(self) -> Tensor:
        return self._flat(self.shaped.mean)

    @property
    def variance(self) -> Tensor:
        return self._flat(self.shaped.variance)


def flattened(distribution: Distribution) -> Distribution:
    """Return the distribution over a flat event. Independent Gaussians stay that, and so keep their closed forms."""
    if (axes := len(distribution.event_shape)) < 2:
        return distribution
    if type(single := factors(distribution)) is Normal:
        return Independent(Normal(single.loc.flatten(-axes), single.scale.flatten(-axes), validate_args=False), 1)
    return Flat(distribution)
