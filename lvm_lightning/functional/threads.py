"""torch and SciPy each keep a pool of threads that spin while idle. Taking turns with both can cost tenfold."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Literal

import scipy.linalg  # noqa: F401  (the controller sees only the libraries that are loaded)
import torch
from threadpoolctl import ThreadpoolController

Pool = Literal["none", "torch", "scipy", "both"]


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(internal_api="openblas")


@contextmanager
def only(pool: Pool) -> Iterator[None]:
    """Let one library use its threads, and keep the other to one thread meanwhile."""
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(threads if pool in ("torch", "both") else 1)
        with _blas().limit(limits=None if pool in ("scipy", "both") else 1):
            yield
    finally:
        torch.set_num_threads(threads)


def for_matrix(side: int) -> Pool:
    """Choose the pool for work that alternates between filling a matrix of this side and factorizing it."""
    return "none" if side <= 500 else "scipy" if side <= 4000 else "both"
