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


def masked(x: Tensor, mask: Tensor | None) -> Tensor:
    """Return x with NaN where `mask` is false. A mask without x's last axis is for all of that."""
    if mask is None:
        return x
    if mask.dtype != torch.bool:
        raise InputError(f"mask has the dtype {mask.dtype}; give booleans, with True where a value is observed.")
    require_shape("mask", mask, tuple(x.shape), tuple(x.shape[:-1]))
    return x.where(mask if mask.ndim == x.ndim else mask[..., None], torch.nan)
