"""A Gaussian process with its training rows: the marginal likelihood of any hyperparameters, and its posterior."""

import math
from functools import cached_property, partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lvm_lightning.data.schema import Schema
from lvm_lightning.functional import gp, laplace, linalg
from lvm_lightning.nn.covariance import Covariance
from lvm_lightning.nn.hyperparameters import Hyperparameters
from lvm_lightning.nn.inputs import Inputs
from lvm_lightning.nn.kernel_syntax import Combination, Given, Term
from lvm_lightning.training.internals import NoticesMoves

Mean = Literal["zero", "constant", "linear"]

NOISE_FLOOR = 1e-12  # of the prior variance, for each 100 rows: about what a Cholesky factor can resolve


class GaussianProcess(NoticesMoves):
    """What regression and classification share. `posterior` is factorized on first use, and kept."""

    unit = 1.0  # the target's standard deviation, where it has one
    x: Tensor  # coordinates
    y: Tensor

    def __init__(self, schema: Schema, kernel: Term | Combination, ard: bool, variance: float) -> None:
        super().__init__()
        self.inputs, self.hyperparameters = Inputs(schema), Hyperparameters()
        self.covariance = Covariance(kernel, self.inputs, self.hyperparameters, variance, ard)
        for name in ("x", "y"):
            self.register_buffer(name, torch.zeros(0, dtype=torch.float64))
        self.register_load_state_dict_post_hook(_forget)

    def log_marginal_likelihood(self, theta: Tensor, rows: Any = slice(None)) -> Tensor:
        """Return log p(y | x, theta) of the training rows, or of some of them. It is differentiable in theta."""
        raise NotImplementedError

    def log_likelihood_without_kernel(self) -> float:
        raise NotImplementedError

    def set_theta(self, theta: Tensor) -> None:
        self.hyperparameters.theta = theta.detach()
        _forget(self)

    def _before_move(self) -> None:
        _forget(self)  # it would stay on the old device

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key != "posterior"}

    def _block(self, x: Tensor) -> gp.Block:
        return lambda values, rows, columns: self.covariance.between(values, x[rows], x[columns])

    def _chunks(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.inputs(x).split(max(256, 2**20 // len(self.x)))


def _forget(process: nn.Module, *args: Any) -> None:
    vars(process).pop("posterior", None)


class Regression(GaussianProcess):
    """y = mean(x) + f(x) + noise, in the target's own units."""

    known_noise: Tensor  # variances
    kept_row: Tensor  # for each training row, its place in x, which it shares with its copies

    def __init__(self, schema: Schema, kernel: Term | Combination, ard: bool, mean: Mean, noise: Given | None) -> None:
        target = schema.columns[-1]
        super().__init__(schema, kernel, ard, target.scale**2 + (target.center**2 if mean == "zero" else 0))
        self.mean, self.offset, self.unit = mean, 0.0 if mean == "zero" else target.center, target.scale
        self.noise = self.hyperparameters.add("noise", "noise_variance", noise, [0.1 * target.scale**2])
        self.covariance.add_weights()
        self.register_buffer("known_noise", torch.zeros(0, dtype=torch.float64))
        self.register_buffer("kept_row", torch.zeros(0, dtype=torch.int64))

    def observe(self, x: Tensor, y: Tensor, noise_std: Tensor | None = None) -> None:
        self.kept_row = torch.arange(len(y), device=y.device)
        self.x, self.y = self.inputs(x), y - self.offset
        self.known_noise = torch.zeros_like(y) if noise_std is None else noise_std.square()
        _forget(self)

    def _basis(self, x: Tensor) -> Tensor:
        linear = x / self.inputs.scale[self.inputs.owner] if self.mean == "linear" else x[:, :0]
        return torch.cat([x.new_ones(len(x), int(self.mean != "zero")), linear], 1)

    def _floor(self, prior_variance: Tensor) -> Tensor:
        return NOISE_FLOOR * max(1, len(prior_variance) / 100) * prior_variance.mean().clamp(min=1e-12 * self.unit**2)

    def _diagonal(self, values: Tensor, rows: Any) -> Tensor:
        prior = self.covariance.diagonal(values, self.x[rows])
        return prior + torch.maximum(values[self.noise.at] + self.known_noise[rows], self._floor(prior))

    def log_marginal_likelihood(self, theta: Tensor, rows: Any = slice(None)) -> Tensor:
        values, x = self.hyperparameters(theta), self.x[rows]
        function = gp.log_marginal_likelihood(self.y[rows], self._basis(x))
        return gp.with_kernel_gradient(function, self._block(x), values, self._diagonal(values, rows))

    @cached_property
    def posterior(self) -> tuple[gp.Solved, Tensor]:
        """The factorization, and the least noise variance that it took: the floor, and any jitter."""
        with torch.inference_mode(False):
            values = self.hyperparameters()
            diagonal = self._diagonal(values, slice(None))
            build = partial(gp.lower_triangle, self._block(self.x), values, diagonal)
            solved, jitter = gp.solve_with_jitter(build, self.y, self._basis(self.x))
            return solved, self._floor(self.covariance.diagonal(values, self.x)) + jitter

    def noise_variance(self, known: Tensor | float = 0.0) -> Tensor:
        return torch.maximum(self.hyperparameters()[self.noise.at.start] + known, self.posterior[1])

    def _prior_mean(self, x: Tensor) -> Tensor:
        return self.offset + self._basis(x) @ self.posterior[0].beta

    def marginals(self, x: Tensor, with_variance: bool = True, held_mean: bool = False) -> tuple[Tensor, Tensor]:
        """Return the function's posterior mean h' beta + k' C^-1 (y - H beta) and variance k(x, x) - k' C^-1 k.

        The uncertainty of the mean's coefficients beta adds to that variance, unless they are `held_mean`.
        """
        solved, values, means, variances = self.posterior[0], self.hyperparameters(), [], []
        for part in self._chunks(x):
            cross, variance = self.covariance.between(values, part, self.x), self.covariance.diagonal(values, part)
            means.append(self._prior_mean(part) + cross @ solved.alpha)
            if with_variance:
                whitened = linalg.solve_lower(solved.cholesky, cross.T)
                variance = (variance - whitened.square().sum(0)).clamp(min=0)
                if not held_mean:
                    variance += gp.mean_effect(solved, self._basis(part), whitened).square().sum(1)
            variances.append(variance)
        return torch.cat(means), torch.cat(variances)

    def joint(self, x: Tensor, prior: bool = False) -> tuple[Tensor, Tensor]:
        """Return the function's mean and full covariance, under the posterior or the prior."""
        solved, values, points = self.posterior[0], self.hyperparameters(), self.inputs(x)
        mean, covariance = self._prior_mean(points), self.covariance.among(values, points)
        if prior:
            return mean, covariance
        cross = self.covariance.between(values, points, self.x)
        whitened = linalg.solve_lower(solved.cholesky, cross.T)
        covariance -= whitened.T @ whitened
        covariance.diagonal().clamp_(min=0)
        effect = gp.mean_effect(solved, self._basis(points), whitened)
        return mean + cross @ solved.alpha, covariance.addmm_(effect, effect.T)

    def leave_one_out(self) -> tuple[Tensor, Tensor]:
        mean, variance = gp.leave_one_out(self.posterior[0], self.y)
        return self.offset + mean[self.kept_row], variance[self.kept_row]

    def log_likelihood_without_kernel(self) -> float:
        """Return the highest log-likelihood of a model with the mean and independent noise alone."""
        basis = self._basis(self.x)
        left = self.y - basis @ (torch.linalg.pinv(basis, rtol=1e-10) @ self.y)
        return -0.5 * len(left) * (1 + (2 * math.pi * left.square().mean()).log().item())


class Classification(GaussianProcess):
    """Has one latent function for two classes. For more it has one for each against the rest, all with one kernel."""

    def __init__(self, schema: Schema, kernel: Term | Combination, ard: bool) -> None:
        super().__init__(schema, kernel, ard, variance=4.0)
        self.covariance.add_weights()
        self.classes = len(schema.columns[-1].categories)
        self._warm: dict[int, list[Tensor | None]] = {}

    def observe(self, x: Tensor, y: Tensor) -> None:
        self.x, self.y = self.inputs(x), nn.functional.one_hot(y.long(), self.classes).double()[:, self.classes == 2 :]
        self._warm = {}
        _forget(self)

    def log_marginal_likelihood(self, theta: Tensor, rows: Any = slice(None)) -> Tensor:
        values, x = self.hyperparameters(theta), self.x[rows]
        modes = self._warm.setdefault(len(x), [None] * self.y.shape[1])
        function = laplace.log_marginal_likelihood(self.y[rows], modes)
        return gp.with_kernel_gradient(function, self._block(x), values, self.covariance.diagonal(values, x))

    def log_likelihood_without_kernel(self) -> float:
        """Return the log-likelihood of a model that knows only the classes' shares."""
        shares = self.y.mean(0)
        return len(self.y) * float((shares.xlogy(shares) + (1 - shares).xlogy(1 - shares)).sum())

    @cached_property
    def posterior(self) -> list[laplace.Mode]:
        values = self.hyperparameters()
        lower = gp.lower_triangle(self._block(self.x), values, self.covariance.diagonal(values, self.x))
        kernel = laplace.symmetric(lower)
        return [laplace.find_mode(kernel, y) for y in self.y.T]

    def marginals(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the latent functions' means and variances, each (n, functions)."""
        values, means, variances = self.hyperparameters(), [], []
        for part in self._chunks(x):
            cross = self.covariance.between(values, part, self.x)
            whitened = (linalg.solve_lower(mode.cholesky, (cross * mode.sqrt_curvature).T) for mode in self.posterior)
            explained = torch.column_stack([each.square().sum(0) for each in whitened])
            means.append(torch.column_stack([cross @ mode.alpha for mode in self.posterior]))
            variances.append((self.covariance.diagonal(values, part)[:, None] - explained).clamp(min=0))
        return torch.cat(means), torch.cat(variances)
