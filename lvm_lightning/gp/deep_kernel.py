"""A network in front of a kernel, k(g(x), g(x')), and its training on the marginal likelihood."""

import copy
import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from lvm_lightning.data.schema import Column, Needs, Schema
from lvm_lightning.data.splits.division import Division, Holdout
from lvm_lightning.errors import DivergedError, InputError
from lvm_lightning.gp.process import GaussianProcess
from lvm_lightning.gp.sparse import Cells
from lvm_lightning.parts.inputs import Inputs

_BATCH, _CONTEXT, _HELD_OUT = 256, 500, 300  # rows
_STEPS_PER_CHECK, _PATIENCE = 10, 30  # the latter in checks
_RATES = 3e-3, 3e-2  # of the weights, and of the hyperparameters' logarithms


class NetworkInputs(Inputs):
    """The coordinates are a network's outputs. It gets a table's standardized coordinates, or images as they are."""

    def __init__(self, schema: Schema, network: nn.Module | list[int]) -> None:
        raw, is_own = Inputs(schema), isinstance(network, nn.Module)
        shape = schema.picture if schema.picture and is_own else (len(raw.owner),)
        if isinstance(network, list):
            layers = [nn.Linear(*sizes, dtype=torch.float64) for sizes in pairwise([*shape, *network])]
            network = nn.Sequential(*[part for layer in layers for part in (layer, nn.SiLU())][:-1])
        count = _output_count(network.cpu().eval(), shape)
        super().__init__(Schema((count,), tuple(Column(f"feature{j + 1}") for j in range(count))))
        self.raw, self.network, self._shape, self._of_pixels = raw, network, shape, bool(schema.picture)

    def train(self, mode: bool = True) -> Self:
        """The network is in training mode only inside `train_network`."""
        return super().train(False)

    def forward(self, x: Tensor, is_checked: bool = True) -> Tensor:
        if not self._of_pixels:
            x = self.raw.standardized(x, is_checked)
        elif len(self._shape) == 1:
            spread = self.raw.scale.where(self.raw.scale != 1, 0).square().mean().sqrt().clamp(min=1e-12)
            x = self.raw(x, is_checked) / spread
        x = x.to(self.center.device, _dtype_of(self.network)).reshape(-1, *self._shape)
        with torch.set_grad_enabled(self.network.training), torch.autocast(x.device.type, enabled=False):
            parts = [x] if self.network.training else x.split(1024)
            return torch.cat([self.network(part).reshape(len(part), -1) for part in parts]).double()


def _dtype_of(network: nn.Module) -> torch.dtype:
    return next((weight.dtype for weight in network.parameters()), torch.float64)


def _output_count(network: nn.Module, shape: tuple[int, ...]) -> int:
    try:
        with torch.no_grad():
            output = network(torch.zeros(2, *shape, dtype=_dtype_of(network)))
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"network cannot take inputs of shape (rows, {', '.join(map(str, shape))}): {str(error).splitlines()[0]}. "
            "A category has a coordinate for each level."
        ) from error
    if not isinstance(output, Tensor) or output.shape[:1] != (2,):
        raise InputError("network must return one tensor, with a row of features for each row of inputs.")
    return output[0].numel()


def train_network(
    process: GaussianProcess,
    cells_of: Callable[[Tensor], Cells],
    rows: Tensor,
    units: np.ndarray | None,
    max_checks: int,
    log: Callable[[float], None],
) -> bool:
    """Take Adam's steps on the marginal likelihood of batches, and keep what predicted held-out rows best.

    Say whether the held-out score had stopped rising. Batches also curb overfitting (Ober et al., 2021).
    """
    if len(rows) < 10:
        raise InputError(f"network needs 10 rows or more, to hold some out; there are {len(rows)} sample(s).")
    network, vector = process.inputs.get_submodule("network"), process.hyperparameters
    generator = torch.Generator().manual_seed(0)
    order, count = torch.randperm(len(rows), generator=generator), min(_HELD_OUT, math.ceil(0.15 * len(rows)))
    held_out, train = rows[order].tensor_split([count])
    if units is not None:
        division = Division(len(rows), Needs(), Holdout(count / len(rows)), np.unique(units, return_inverse=True)[1])
        is_held_out = torch.from_numpy(division.holds("val", 0, len(rows)))
        held_out, train = rows[order[is_held_out[order]]][:_HELD_OUT], rows[order[~is_held_out[order]]]

    def log_marginal_likelihood(theta: Tensor, some: Tensor) -> Tensor:
        process.hold(cells_of(some))
        return process.log_marginal_likelihood(theta)

    def held_out_score(theta: Tensor) -> float:
        """Return log p(held-out targets | training targets) per row."""
        both = log_marginal_likelihood(theta, torch.cat([held_out, train[:_CONTEXT]]))
        return float(both - log_marginal_likelihood(theta, train[:_CONTEXT])) / len(held_out)

    def batches() -> Iterator[Tensor]:
        while True:
            yield from train[torch.randperm(len(train), generator=generator)].tensor_split(-(-len(train) // _BATCH))

    theta, features = vector.theta.clone(), cells_of(train[:_CONTEXT]).x[:, : len(process.inputs.columns)]
    for slot in vector.slots:
        if slot.name == "lengthscale" and slot.columns and slot.learned and slot.given is None:
            theta[vector.source[slot.at] - 1] = features.std(0).mean().clamp(min=1e-4).log()
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    groups = [{"params": group, "lr": rate} for group, rate in zip((weights, [theta]), _RATES, strict=True)]
    optimizer, stream, best, since = torch.optim.Adam(groups), batches(), (-math.inf, theta, network.state_dict()), 0
    for _ in range(max_checks):
        network.train()
        for _ in range(_STEPS_PER_CHECK):
            with torch.enable_grad():
                value = log_marginal_likelihood(theta.requires_grad_(), batch := next(stream)) / len(batch)
                value = value + vector.log_prior(theta) / len(train)
                if value.isfinite():  # `backward` would wake DDP's hooks
                    gradients = torch.autograd.grad(-value, [*weights, theta], allow_unused=True)
                    for tensor, gradient in zip([*weights, theta], gradients, strict=True):
                        tensor.grad = gradient
            optimizer.step()
            optimizer.zero_grad()
            theta.detach().clamp_(*vector.bounds)
        network.eval()
        score, since = held_out_score(theta.detach()), since + 1
        if math.isfinite(score):
            log(score)
        if best[0] < score < math.inf:
            since *= score < best[0] + 1e-3
            best = score, theta.detach().clone(), copy.deepcopy(network.state_dict())
        if since >= _PATIENCE:
            break
    if best[0] == -math.inf:
        raise DivergedError("The network's features give no finite likelihood; check that its outputs are finite.")
    network.load_state_dict(best[2])
    process.set_theta(best[1])
    return since >= _PATIENCE
