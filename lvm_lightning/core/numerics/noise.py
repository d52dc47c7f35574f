"""Random numbers for whole rows, cut as windows out of one pool.

A window costs a copy, a twentieth of drawing its numbers on a CPU. Choosing it by a hash of the row makes
a Monte Carlo score a function of the row alone: the same in any batch, order or process.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Literal

import torch
from torch import Tensor

_WINDOWS = 262_139  # prime, so that the hash depends on every bit of a row

Law = Literal["uniform", "normal"]


@lru_cache(maxsize=16)
def _windows(law: Law, width: int, stream: int, device: torch.device) -> Tensor:
    with ThreadPoolExecutor(1) as untraced:  # torch.export and torch.func would leave their own tensors in the cache
        return untraced.submit(_new_windows, law, width, stream, device).result()


def _new_windows(law: Law, width: int, stream: int, device: torch.device) -> Tensor:
    draw = torch.rand if law == "uniform" else torch.randn
    pool = draw(_WINDOWS + width, generator=torch.Generator().manual_seed(stream), dtype=torch.float32)
    return pool.to(device).unfold(0, width, 1)


def row_keys(x: Tensor) -> Tensor:
    """Hash each row's float32 values: (n, d) -> (n,)."""
    bits = (x.float().nan_to_num(nan=math.pi) + 0.0).view(torch.int32)  # adding zero turns -0.0 into 0.0
    weights = (_windows("uniform", x.shape[1], 0, x.device)[0] * 2**16).long() + 1
    return (bits * weights).sum(1) % _WINDOWS


def keyed_uniform(keys: Tensor, width: int) -> Tensor:
    """Return the U(0, 1) draws that the keys fix: (n,) -> (n, width)."""
    return _windows("uniform", width, 1, keys.device).index_select(0, keys)


def keyed_normal(keys: Tensor, samples: int, width: int, stream: int = 0) -> Tensor:
    """Return the N(0, 1) draws that the keys fix: (n,) -> (samples, n, width). Streams are independent."""
    noise = _windows("normal", samples * width, 2 + stream, keys.device).index_select(0, keys)
    return noise.view(len(keys), samples, width).transpose(0, 1)


def fresh_uniform(like: Tensor) -> Tensor:
    """Return U(0, 1) draws shaped like an (n, d) tensor. They are new on each call, and follow torch's generator."""
    if like.is_cuda:
        return torch.rand_like(like)
    return keyed_uniform(torch.randint(_WINDOWS, (len(like),)), like.shape[1]).to(like.dtype)
