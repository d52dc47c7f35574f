"""A Gaussian process with its training rows: the marginal likelihood of any hyperparameters, and its posterior."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from lvm_lightning.core.training.private_api import NoticesMoves
from lvm_lightning.gp import exact, hyperprior, sparse
from lvm_lightning.gp.covariance import Covariance
from lvm_lightning.gp.hyperparameters import Hyperparameters
from lvm_lightning.gp.kernel_syntax import Combination, Term
from lvm_lightning.gp.sparse import Cells, Projection
from lvm_lightning.parts.inputs import Inputs
from lvm_lightning.parts.likelihoods import Likelihood

_KEPT = ("posterior", "sparse_posterior", "_at_draws")


class GaussianProcess(NoticesMoves):
    """What regression and classification share. A posterior is factorized on first use, and kept.

    An exact process holds its training cells. A sparse one holds inducing inputs `z` and its sites' sums instead.
    Its own hyperparameters are their mode. Where it has draws of them too, its `components` answer for it.
    """

    unit = 1.0  # the target's standard deviation, where it has one
    is_gaussian = False  # its likelihood
    prior_kinds = hyperprior.OF_NUMBERS
    x: Tensor  # coordinates
    y: Tensor
    z: Tensor
    site_precision: Tensor
    site_shift: Tensor
    drawn_theta: Tensor  # (draws, size)
    drawn_site_precision: Tensor
    drawn_site_shift: Tensor

    def __init__(self, inputs: Inputs, kernel: Term | Combination, ard: bool, variance: float) -> None:
        super().__init__()
        self.inputs, self.hyperparameters = inputs, Hyperparameters()
        self.covariance = Covariance(kernel, self.inputs, self.hyperparameters, variance, ard)
        drawn = "drawn_theta", "drawn_site_precision", "drawn_site_shift"
        for name in ("x", "y", "z", "site_precision", "site_shift", *drawn):
            self.register_buffer(name, torch.zeros(0, dtype=torch.float64))
        self.register_load_state_dict_post_hook(GaussianProcess.forget)

    def add_weak_priors(self) -> None:
        self.hyperparameters.add_weak_priors(self.prior_kinds)

    def written_kernel(self) -> str:
        """Return the kernel expression with its fitted values."""
        return self.covariance.written(self.hyperparameters())

    @property
    def is_thread_safe(self) -> bool:
        """A kernel's own network has its weights swapped for each call."""
        return all(term.networks.is_empty for term in self.covariance.terms)

    def between(self, values: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return self.covariance.between(values, a, b)

    def diagonal(self, values: Tensor, a: Tensor) -> Tensor:
        return self.covariance.diagonal(values, a)

    def basis(self, a: Tensor) -> Tensor:
        return a[:, :0]

    def likelihood(self, values: Tensor, cells: Cells) -> Likelihood:
        raise NotImplementedError

    def hold(self, cells: Cells, counts_copies: bool = True) -> None:
        """Make these the training cells."""
        raise NotImplementedError

    def log_marginal_likelihood(self, theta: Tensor, rows: Any = slice(None)) -> Tensor:
        """Return log p(y | x, theta) of the training cells, or of some of them. It is differentiable in theta."""
        raise NotImplementedError

    def log_evidences(self, thetas: Tensor) -> Tensor:
        """Return log p(y | x, theta) for each row of `thetas`, up to a constant and without a gradient."""
        return torch.stack([self.log_marginal_likelihood(theta) for theta in thetas])

    def bound_noise(self) -> bool:
        """Raise the noise's lower bound to what tied targets allow, and say whether theta now lies below it."""
        return False

    def set_theta(self, theta: Tensor) -> None:
        self.hyperparameters.theta = theta.detach()
        self.forget()

    def set_sparse(self, theta: Tensor, posterior: sparse.SparsePosterior) -> None:
        self.z, self.site_precision, self.site_shift = posterior.projection.z, posterior.precision, posterior.shift
        self.set_theta(theta)

    def set_draws(self, thetas: Tensor, posteriors: Sequence[sparse.SparsePosterior] = ()) -> None:
        """A sparse process also needs its posterior under each draw."""
        self.drawn_theta = thetas
        if posteriors:
            self.drawn_site_precision = torch.stack([posterior.precision for posterior in posteriors])
            self.drawn_site_shift = torch.stack([posterior.shift for posterior in posteriors])
        self.forget()

    @property
    def components(self) -> list[Self]:
        """The process at each draw of its hyperparameters, or where there is none, itself."""
        return self._at_draws or [self]

    @cached_property
    def _at_draws(self) -> list[Self]:
        processes = []
        for j, theta in enumerate(self.drawn_theta):
            processes.append(process := _sharing_tensors(self))
            process.hyperparameters, process.drawn_theta = _sharing_tensors(self.hyperparameters), theta[:0]
            process.set_theta(theta)
            if self.is_sparse:
                process.site_precision, process.site_shift = self.drawn_site_precision[j], self.drawn_site_shift[j]
        return processes

    @property
    def is_sparse(self) -> bool:
        return len(self.z) > 0

    @cached_property
    def sparse_posterior(self) -> sparse.SparsePosterior:
        with torch.inference_mode(False):
            projection = Projection(self, self.hyperparameters(), self.z)
            projection.cholesky  # noqa: B018  (so that it is not made in inference mode)
            return sparse.SparsePosterior.of(projection, self.site_precision, self.site_shift)

    def forget(self, *args: Any) -> None:
        for name in _KEPT:
            vars(self).pop(name, None)

    def _before_move(self) -> None:
        self.forget()  # it would stay on the old device

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key not in _KEPT}

    def _block(self, x: Tensor) -> exact.Block:
        return lambda values, rows, columns: self.between(values, x[rows], x[columns])

    def _chunks(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.inputs(x).split(max(256, 2**17 // len(self.z) if self.is_sparse else 2**20 // len(self.x)))


def _sharing_tensors(module: Any) -> Any:
    """Return a copy of a module whose buffers and parts are the same objects, until they are replaced."""
    other = copy.copy(module)
    vars(other).update(_buffers=dict(module._buffers), _modules=dict(module._modules))
    return other
