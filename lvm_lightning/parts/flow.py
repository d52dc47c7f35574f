"""A prior that is a normalizing flow."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, constraints

from lvm_lightning.core.numerics.densities import standard_normal_log_prob
from lvm_lightning.parts.priors import PRIORS, Prior

_STEPS, _HIDDEN, _BINS = 3, (64, 64), 8


def _zuko() -> Any:
    """Its import would turn off the checks of all torch's distributions, the user's own too."""
    checks = {name: vars(Distribution)[name] for name in ("_validate_args", "arg_constraints")}
    import zuko

    for name, value in checks.items():
        setattr(Distribution, name, value)
    return zuko


class Flow(Distribution):
    """The distribution of the z that some transforms, in turn, take to N(0, I)."""

    arg_constraints, support = {}, constraints.real_vector

    def __init__(self, transforms: list[Any], origin: Tensor) -> None:
        super().__init__(event_shape=origin.shape, validate_args=False)
        self.steps, self.origin = transforms, origin

    def log_prob(self, value: Tensor) -> Tensor:
        z, total = value.to(self.origin), value.new_zeros(())
        with torch.autocast(z.device.type, enabled=False):
            for step in self.steps:
                z, log_jacobian = step.call_and_ladj(z)
                total = total + log_jacobian
        return (total + standard_normal_log_prob(z).sum(-1)).to(value)

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        z = self.origin.new_empty(*sample_shape, *self.event_shape).normal_()
        for step in reversed(self.steps):
            z = step.inv(z)
        return z


@PRIORS.named("flow")
class FlowPrior(Prior):
    """A masked autoregressive flow (Papamakarios et al., 2017), whose density takes one pass. It starts as N(0, I).

    Affine steps cannot bend a single dimension, so one latent dimension gets splines.
    """

    def __init__(self, latent_dim: int, components: int, input_shape: tuple[int, ...] = ()) -> None:
        super().__init__(latent_dim)
        flows = _zuko().flows
        options = {"transforms": _STEPS, "hidden_features": _HIDDEN, "activation": nn.SiLU}
        flow = flows.MAF(latent_dim, **options) if latent_dim > 1 else flows.NSF(1, bins=_BINS, **options)
        self.steps = flow.transform.transforms
        for step in self.steps:
            for weight in step.hyper[-1].parameters() if latent_dim > 1 else step.parameters():
                nn.init.zeros_(weight)

    def forward(self) -> Distribution:
        return Flow([step() for step in self.steps], self.origin)
