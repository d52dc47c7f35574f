"""A latent variable of several levels, each of which depends on those above it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Normal

from lvm_lightning.core.numerics.distributions import described, factors
from lvm_lightning.errors import InputError


class Levels(Distribution):
    """p(z_1) p(z_2 | z_1) p(z_3 | z_1, z_2) ..., over the levels side by side on one axis, the top one first.

    `top` is a distribution over vectors. Each function in `below` gets the values of all levels above it, with any
    leading axes, and returns the next level's distribution.

    Examples
    --------
    >>> import torch
    >>> from torch.distributions import Independent, Normal
    >>> top = Independent(Normal(torch.zeros(2), 1), 1)
    >>> Levels(top, lambda above: Independent(Normal(above, 0.1), 1)).sample((5,)).shape
    torch.Size([5, 4])
    """

    arg_constraints = {}  # noqa: RUF012

    def __init__(self, top: Distribution, *below: Callable[..., Distribution]) -> None:
        self.levels, self.sizes = (lambda: top, *below), list[int]()
        values: list[Tensor] = []
        self.has_rsample = True
        for level in self.levels:
            if len(getattr(given := level(*values), "event_shape", ())) != 1:
                raise InputError(f"A level is {described(given)}; give each an event_shape of one axis.")
            with torch.random.fork_rng([]), torch.no_grad():  # a value shows the next level's size
                values.append(single.loc if type(single := factors(given)) is Normal else given.sample())
            self.sizes.append(given.event_shape[0])
            self.has_rsample &= given.has_rsample
        super().__init__(top.batch_shape, torch.Size([sum(self.sizes)]), validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        values = value.split(self.sizes, -1)
        return sum(level(*values[:k]).log_prob(values[k]) for k, level in enumerate(self.levels))  # type: ignore[return-value]

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self._drawn(lambda given, k: _draw(given, () if k else sample_shape))

    def from_noise(self, noise: Tensor) -> Tensor:
        """Return the draws (samples, n, latent) that N(0, 1) noise of that shape fixes, at each Gaussian level."""

        def draw(given: Distribution, k: int) -> Tensor:
            if type(single := factors(given)) is Normal:
                return single.loc + single.scale * noise.split(self.sizes, -1)[k]
            return _draw(given, () if k else noise.shape[:1])

        return self._drawn(draw)

    def _drawn(self, draw: Callable[[Distribution, int], Tensor]) -> Tensor:
        values: list[Tensor] = []
        for k, level in enumerate(self.levels):
            values.append(draw(level(*values), k))
        return torch.cat(values, -1)


def _draw(distribution: Distribution, shape: Any) -> Tensor:
    return distribution.rsample(shape) if distribution.has_rsample else distribution.sample(shape)
