"""What the models need to know about any of torch's distributions."""

from torch import Tensor
from torch.distributions import Distribution, Independent, Transform, TransformedDistribution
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
