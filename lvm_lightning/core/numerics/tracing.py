"""Branching on a tensor's values, which `torch.func` and `torch.compile` do not allow."""

import torch
from torch import Tensor


def is_concrete(x: Tensor) -> bool:
    """Say whether Python can read the values."""
    return not torch.compiler.is_compiling() and torch.func.debug_unwrap(x) is x


def shows_any(mask: Tensor) -> bool:
    """Say whether an entry is known to be true. A check of the input passes where the values cannot be read."""
    return is_concrete(mask) and bool(mask.any())


def may_have_gaps(x: Tensor) -> bool:
    """Say whether NaN must be masked. A GPU would have to wait for the answer, so there it always is."""
    return not (x.is_cpu and is_concrete(x)) or bool(x.sum().isnan())
