"""The checks of tensors that a user hands to a function."""

from functools import reduce

import torch
from torch import Tensor

from lvm_lightning.errors import InputError


def require_shape(name: str, given: Tensor, *shapes: tuple[int, ...]) -> None:
    if given.shape not in shapes:
        raise InputError(f"{name} has shape {tuple(given.shape)}; it must be {' or '.join(map(str, shapes))}.")


def common_dtype(*tensors: Tensor) -> torch.dtype:
    return reduce(torch.promote_types, (tensor.dtype for tensor in tensors), torch.float32)
