"""torch and SciPy each keep a pool of threads that spin while idle. Taking turns with both can cost tenfold."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, reduce
from operator import add
from typing import Any, Literal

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


def sum_of(function: Callable[[Any], Any], items: Sequence[Any]) -> Any:
    """Sum a function over items, with each of torch's threads working alone on its share of them."""
    count = min(torch.get_num_threads(), len(items))

    def share(number: int) -> Any:
        torch.set_num_threads(1)  # a new thread's BLAS would start with all of them
        return reduce(add, map(function, items[number::count]))

    if count == 1:
        return reduce(add, map(function, items))
    with only("none"), ThreadPoolExecutor(count) as pool:
        return reduce(add, pool.map(share, range(count)))
