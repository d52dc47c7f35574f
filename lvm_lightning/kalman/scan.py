"""A recursion over time in log2(steps) rounds of batched operations."""

from collections.abc import Callable

from torch import Tensor

Parts = tuple[Tensor, ...]


def scan(
    steps: Parts, first: Parts, join: Callable[[Parts, Parts], Parts], apply: Callable[[Parts, Parts], Parts]
) -> Parts:
    """Return the n + 1 states that n steps lead through, by an associative scan.

    `join` composes two steps into one, and `apply` takes a state through a step.
    """
    n = len(steps[0])
    if not n:
        return tuple(part[None] for part in first)
    even = scan(join(_at(steps, slice(0, n - 1, 2)), _at(steps, slice(1, n, 2))), first, join, apply)
    odd = apply(_at(even, slice((n + 1) // 2)), _at(steps, slice(0, n, 2)))
    states = tuple(part.new_empty((n + 1, *part.shape[1:])) for part in odd)
    for state, at_even, at_odd in zip(states, even, odd, strict=True):
        state[::2], state[1::2] = at_even, at_odd
    return states


def _at(parts: Parts, where: slice) -> Parts:
    return tuple(part[where] for part in parts)


def symmetric(matrices: Tensor) -> Tensor:
    return (matrices + matrices.mT).mul_(0.5)


def affine(matrix: Tensor, shift: Tensor, noise: Tensor, first: Parts) -> Parts:
    """Return the states of the recursion (m, P) -> (matrix m + shift, matrix P matrix' + noise)."""

    def apply(state: Parts, step: Parts) -> Parts:
        return step[1].baddbmm(step[0], state[0]), step[2].baddbmm(step[0] @ state[1], step[0].mT)

    return scan((matrix, shift, noise), first, lambda a, b: (b[0] @ a[0], *apply(a[1:], b)), apply)
