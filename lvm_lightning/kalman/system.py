"""The matrices of a linear-Gaussian state-space model."""

from typing import Any, NamedTuple, Self

from torch import Tensor

from lvm_lightning.errors import InputError
from lvm_lightning.kalman import covariances

# The user's name for each of a System's tensors, and its shape in states (k) and channels (d).
OPTIONS = {
    "A": ("transition_matrix", "kk"),
    "Q": ("transition_covariance", "kk"),
    "C": ("observation_matrix", "dk"),
    "offset": ("offset", "d"),
    "R": ("observation_covariance", "dd"),
    "initial_mean": ("initial_mean", "k"),
    "initial_covariance": ("initial_covariance", "kk"),
}
MAY_VARY = "A", "Q", "C", "offset", "R"


def varies(name: str, value: Tensor) -> bool:
    return value.ndim > len(OPTIONS[name][1])


class System(NamedTuple):
    """z_t+1 ~ N(A z_t, Q) and x_t ~ N(C z_t + offset, R).

    Each of those five may have a first axis of steps, and the initial state one of series. A diagonal R is the
    column of its variances.
    """

    A: Tensor
    Q: Tensor
    C: Tensor
    offset: Tensor
    R: Tensor
    initial_mean: Tensor
    initial_covariance: Tensor
    diffuse: bool = False  # then B is the square root of initial_covariance's diagonal

    @property
    def states(self) -> int:
        return self.A.shape[-1]

    @property
    def width(self) -> int:
        return self.C.shape[-2]

    @property
    def has_diagonal_noise(self) -> bool:
        return covariances.is_column(self.R)

    @property
    def noise_variance(self) -> Tensor:
        return covariances.variances(self.R)

    def varying(self) -> dict[str, Tensor]:
        """Return the tensors that have an axis of steps."""
        return {name: value for name in MAY_VARY if varies(name, value := getattr(self, name))}

    def typical(self) -> Self:
        """Return the system of their means over the steps."""
        means: dict[str, Any] = {name: value.mean(0) for name, value in self.varying().items()}
        return self._replace(**means)

    def reach(self) -> dict[str, int]:
        """Return the length of the series that each of them covers. No transition follows the last step."""
        return {name: len(value) + (name in ("A", "Q")) for name, value in self.varying().items()}

    def at(self, index: Tensor | None) -> Self:
        """Return the system with a matrix for each of these places on the axis of steps."""
        if index is None or not (varying := self.varying()):
            return self
        needed = int(index.max()) + 1
        for name in (name for name, reach in self.reach().items() if reach < needed):
            raise InputError(
                f"{OPTIONS[name][0]} has {len(varying[name]):,} steps, and a series runs to step {needed:,}. Give it "
                "one for every step, with the held-out ones and those of any forecast."
            )
        own: dict[str, Any] = {name: value[index.clamp(max=len(value) - 1)] for name, value in varying.items()}
        return self._replace(**own)
