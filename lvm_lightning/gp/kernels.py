"""Kernels, each as a function of inputs that are already divided by their lengthscales."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from lvm_lightning._registry import Registry
from lvm_lightning.core.numerics.linalg import squared_distances
from lvm_lightning.core.numerics.tracing import is_concrete, shows_any

KERNELS: Registry[type["Kernel"]] = Registry("kernel")

_FAR = 1e3  # lengthscales from the centre; beyond that, a distance by one product loses over six digits


class Kernel:
    """The base of all kernels. A subclass's `name` can be used in a kernel expression, and must be new.

    Every kernel has a `variance` and a `lengthscale`, which are applied for it. Gradients come from autograd.
    The weights of any `torch.nn.Module` or `Parameter` that it holds are fitted with them, unless they are frozen.

    Attributes
    ----------
    name : str
        The kernel's name in an expression.
    starts : dict of str to float
        Further positive hyperparameters with their starting values. They reach the methods as keywords.

    Examples
    --------
    >>> class Quadratic(Kernel):
    ...     name = "quadratic"
    ...     starts = {"offset": 1.0}
    ...
    ...     def between(self, a, b, offset):
    ...         return (offset + a @ b.T) ** 2
    """

    name: ClassVar[str]
    starts: ClassVar[dict[str, float]] = {}
    _reads_inputs: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            KERNELS.add(cls.name.lower(), cls)  # an expression may write it in either case

    def between(self, a: Tensor, b: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Return k(a_i, b_j) at variance 1, for inputs in lengthscales: (n, d), (m, d) -> (n, m)."""
        raise NotImplementedError

    def diagonal(self, a: Tensor, **values: Tensor) -> Tensor:
        return torch.vmap(lambda row: self.between(row[None], row[None], **values)[0, 0])(a)


class Stationary(Kernel):
    """A kernel of the distance alone. A subclass gives `of_squared_distance(r2)`, with r in lengthscales.

    Examples
    --------
    >>> class InverseMultiquadric(Stationary):
    ...     name = "inverse_multiquadric"
    ...
    ...     def of_squared_distance(self, r2):
    ...         return (1 + r2) ** -0.5
    """

    _smooth: ClassVar[bool] = False  # in r^2 at 0, so that rounding error in r^2 does no harm

    def of_squared_distance(self, r2: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        raise NotImplementedError

    def between(self, a: Tensor, b: Tensor, **values: Tensor) -> Tensor:
        if a.shape[1] == 1:
            r2 = (a - b.T).square()
        elif self._smooth and not (a.is_cpu and shows_any(a.abs() > _FAR)):
            r2 = squared_distances(a, b)
        else:
            r2 = _exact_squared_distances(a, b)
        return self.of_squared_distance(_floor_(r2, 1e-36), **values)  # its square root has a gradient

    def diagonal(self, a: Tensor, **values: Tensor) -> Tensor:
        return self.of_squared_distance(a.new_full((1,), 1e-36), **values).expand(len(a))


def _exact_squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """Take the values from differences, and the derivatives from one product.

    The backward pass of `cdist` has no derivative, and on a GPU it allocates rows x rows x columns.
    """
    exact = torch.cdist(a.detach(), b.detach(), compute_mode="donot_use_mm_for_euclid_dist").square()
    if is_concrete(a) and is_concrete(b) and not (torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)):
        return exact
    by_product = squared_distances(a, b)
    return exact + (by_product - by_product.detach()) * (exact > 1e-20)  # at a kink, only rounding would be left


def _floor_(x: Tensor, least: float) -> Tensor:
    """Clamp in place and unseen by autograd, whose mask would cost as much as the kernel and change nothing visible."""
    x.detach().clamp_min_(least)
    return x


def _decay(x: Tensor, rate: Tensor | float = 1.0) -> Tensor:
    """Return exp(-rate x), but at least 1e-100: products of less are denormal numbers, which slow a CPU severalfold."""
    return _floor_(x * (-rate / math.log(2)), -332).exp2_()  # exp2 is up to three times as fast as exp


class RBF(Stationary):
    name = "rbf"
    _smooth = True

    def of_squared_distance(self, r2: Tensor) -> Tensor:
        return _decay(r2, 0.5)


class Matern12(Stationary):
    name = "matern12"

    def of_squared_distance(self, r2: Tensor) -> Tensor:
        return _decay(r2.sqrt())


class Matern32(Stationary):
    name = "matern32"
    _smooth = True

    def of_squared_distance(self, r2: Tensor) -> Tensor:
        r = (3 * r2).sqrt()
        return (1 + r) * _decay(r)


class Matern52(Stationary):
    name = "matern52"
    _smooth = True

    def of_squared_distance(self, r2: Tensor) -> Tensor:
        r = (5 * r2).sqrt()
        return torch.add(1 + r, r2, alpha=5 / 3) * _decay(r)


class RationalQuadratic(Stationary):
    name = "rq"
    starts: ClassVar[dict[str, float]] = {"alpha": 1.0}
    _smooth = True

    def of_squared_distance(self, r2: Tensor, alpha: Tensor) -> Tensor:
        return _decay(torch.log(1 + r2 / (2 * alpha)), alpha)


class Periodic(Kernel):
    """exp(-2 sum sin^2(pi d / period) / lengthscale^2): the RBF of points on a circle.

    It alone gets its inputs divided by the period, and its lengthscale, which has no unit, as a keyword.
    """

    name = "periodic"
    starts: ClassVar[dict[str, float]] = {"lengthscale": 1.0}

    def between(self, a: Tensor, b: Tensor, lengthscale: Tensor) -> Tensor:
        a, b = (torch.cat([(2 * math.pi * x).sin(), (2 * math.pi * x).cos()], 1) / lengthscale for x in (a, b))
        return _decay(squared_distances(a, b), 0.5)

    def diagonal(self, a: Tensor, **values: Tensor) -> Tensor:
        return a.new_ones(len(a))


class Linear(Kernel):
    name = "linear"

    def between(self, a: Tensor, b: Tensor) -> Tensor:
        return a @ b.T

    def diagonal(self, a: Tensor, **values: Tensor) -> Tensor:
        return a.square().sum(1)


class Constant(Stationary):
    name = "constant"
    _reads_inputs = False

    def between(self, a: Tensor, b: Tensor, **values: Tensor) -> Tensor:
        return a.new_ones(1, 1).expand(len(a), len(b))

    def of_squared_distance(self, r2: Tensor) -> Tensor:
        return torch.ones_like(r2)


class White(Constant):
    """Noise that is independent for each row, also for rows with equal inputs."""

    name = "white"

    def between(self, a: Tensor, b: Tensor, **values: Tensor) -> Tensor:
        return a.new_zeros(1, 1).expand(len(a), len(b))
