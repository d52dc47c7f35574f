"""The Dirichlet process itself. Draws follow torch's generator, as those of its distributions do.

Examples
--------
>>> import torch
>>> weights, atoms = draw(alpha=2, base=torch.distributions.Normal(0.0, 1.0), truncation=50)
>>> left_out_mass(alpha=1, truncation=3)
0.125
"""

from typing import NamedTuple

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.distributions import Distribution

from lvm_lightning._options import checked

__all__ = ["Draw", "chinese_restaurant", "draw", "left_out_mass", "stick_weights"]


class Draw(NamedTuple):
    """G = sum_k weights_k delta(atoms_k). The weights fall short of 1 by what the truncation leaves out."""

    weights: Tensor
    atoms: Tensor


@checked
def stick_weights(alpha: PositiveFloat, truncation: PositiveInt, shape: tuple[PositiveInt, ...] = ()) -> Tensor:
    """Draw GEM(alpha) weights pi_k = V_k prod_{j<k} (1 - V_j), with V_k ~ Beta(1, alpha): (*shape, truncation)."""
    log_left = -torch.empty(*shape, truncation, dtype=torch.float64).exponential_() / alpha  # log(1 - V)
    return -log_left.expm1() * torch.nn.functional.pad(log_left.cumsum(-1)[..., :-1], (1, 0)).exp()


@checked
def draw(
    alpha: PositiveFloat, base: Distribution, truncation: PositiveInt, shape: tuple[PositiveInt, ...] = ()
) -> Draw:
    """Draw G ~ DP(alpha, base). The atoms have shape (*shape, truncation, *one draw from `base`)."""
    atoms = base.sample((*shape, truncation))
    return Draw(stick_weights(alpha, truncation, shape).to(atoms.device), atoms)


@checked
def left_out_mass(alpha: PositiveFloat, truncation: NonNegativeInt) -> float:
    """Return the expected weight of all sticks after the first `truncation`."""
    return (alpha / (1 + alpha)) ** truncation


@checked
def chinese_restaurant(alpha: PositiveFloat, n: PositiveInt, shape: tuple[PositiveInt, ...] = ()) -> Tensor:
    """Seat n guests by the Chinese restaurant process, and return their tables, numbered as they open: (*shape, n)."""
    guests = torch.arange(n)
    # Guest i joins each earlier guest with chance 1 / (i + alpha), and otherwise follows nobody.
    follows = (torch.rand(*shape, n, dtype=torch.float64) * (guests.double() + alpha)).long().minimum(guests)
    tables = (follows == guests).cumsum(-1) - 1
    for _ in range(n.bit_length()):  # each round doubles the reach, up to the guest who opened the table
        follows = follows.gather(-1, follows)
    return tables.gather(-1, follows)
