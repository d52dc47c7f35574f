"""The Gaussian process of a set of trials: y ~ N(constant, variance Matern52(x / lengthscales) + noise).

A proposal evaluates it some hundreds of times on a few dozen rows, where the general `Regression` spends most of its
time on being general. So this one kernel has its gradient written out.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from lvm_lightning.bayesopt.space import Space
from lvm_lightning.core.numerics.lbfgs import maximize_with_gradient
from lvm_lightning.core.numerics.linalg import squared_distances
from lvm_lightning.gp import exact
from lvm_lightning.gp.kernels import Matern52
from lvm_lightning.gp.regression import NOISE_FLOOR
from lvm_lightning.parts.inputs import Inputs

_FREQUENCIES = 512


class TrialProcess:
    """It has the most probable hyperparameters under log-normal priors. theta is the log of each over its median.

    Positions run from 0 to 1 and values are standardized, so one set of priors serves every problem.
    """

    def __init__(self, space: Space, x: Tensor, y: Tensor, noisy: bool) -> None:
        self._inputs, self._kernel, count = Inputs(space.schema()), Matern52(), len(space)
        self.x, self.y = x, y
        noise, noise_sd = (0.03, 2.0) if noisy else (1e-8, 5.0)
        self.medians = y.new_tensor([1.0, *[0.25 * count**0.5] * count, noise])
        self._prior_precision = y.new_tensor([1.5, *[0.8] * count, noise_sd]) ** -2
        ranges = y.new_tensor([[1e-12, *[1e-5] * count, 1e-11], [1e6, *[1e5] * count, 2 / noise]]).log()
        # From little noise a search can only explain noise by wiggles, so it may also start from much.
        starts = y.new_zeros(2, count + 2)
        starts[1, -1] = math.log(0.1 / noise)
        start = max(starts, key=lambda theta: float(self.log_posterior(theta)[0]))
        self.theta = maximize_with_gradient(self.log_posterior, start, ranges, max_iter=50, tol=1e-4).point
        self._condition()

    def _hyperparameters(self, theta: Tensor) -> tuple[float, Tensor, float, float]:
        """Return the variance, each coordinate's lengthscale, the noise's variance, and the least that this can be."""
        values = self.medians * theta.exp()
        variance, *_, noise = values.tolist()
        return variance, values[1:-1][self._inputs.owner], noise, NOISE_FLOOR * max(1, len(self.y) / 100) * variance

    @torch.inference_mode()
    def log_posterior(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """Return log p(y | theta) + log p(theta) without the prior's constant, and its gradient."""
        variance, lengthscales, noise, floor = self._hyperparameters(theta)
        a = self._inputs.forward(self.x, is_checked=False) / lengthscales
        r = squared_distances(a, a).clamp_(min=0).mul_(5).sqrt_()
        decay = r.clamp(max=230).neg_().exp_().mul_(variance)  # any less would be denormal in a product
        slope = decay * (1 + r)  # times -5/6, it is the kernel's derivative in the squared distance
        kernel = torch.addcmul(slope, decay, r.square(), value=1 / 3).fill_diagonal_(variance + max(noise, floor))
        value, gradient = exact.log_marginal_likelihood(self.y, a.new_ones(len(a), 1))(kernel.clone())
        by_kernel = gradient()
        by_diagonal, by_pair = float(by_kernel.trace()), 2 * by_kernel.tril(-1)
        pull = by_pair * slope
        by_coordinate = (pull.sum(0) + pull.sum(1)) @ a.square() - 2 * (a * (pull @ a)).sum(0)
        by_theta = -self._prior_precision * theta
        value = value + 0.5 * by_theta @ theta
        by_theta[1:-1].index_add_(0, self._inputs.owner, by_coordinate, alpha=5 / 3)
        by_theta[0] += (by_pair * kernel).sum() + by_diagonal * variance
        by_theta[-1 if noise > floor else 0] += by_diagonal * max(noise, floor)
        return value, by_theta

    def _condition(self) -> None:
        self._variance, self._lengthscales, noise, floor = self._hyperparameters(self.theta)
        held = self._held = self._scaled(self.x)
        self._solved, jitter = exact.solve_with_jitter(
            lambda: self._between(held, held).fill_diagonal_(self._variance + max(noise, floor)),
            self.y,
            held.new_ones(len(held), 1),
        )
        self.noise_variance = max(noise, floor + jitter)

    def _scaled(self, points: Tensor) -> Tensor:
        return self._inputs.forward(points, is_checked=False) / self._lengthscales

    def _between(self, a: Tensor, b: Tensor) -> Tensor:
        return self._variance * self._kernel.between(a, b)

    def correlation(self, points: Tensor, point: Tensor) -> Tensor:
        """Return the function's prior correlation between these points and one other."""
        return self._kernel.between(self._scaled(points), self._scaled(point[None]))[:, 0]

    def marginals(self, points: Tensor, held_mean: bool = True) -> tuple[Tensor, Tensor]:
        """Return the function's posterior mean and variance. Unless it is held, the constant's uncertainty counts."""
        solved, cross = self._solved, self._between(self._scaled(points), self._held)
        removed = exact.explained(solved.cholesky, cross)
        variance = (self._variance - removed.square().sum(1)).clamp_(min=0)
        if not held_mean:
            variance += exact.mean_effect(solved, points.new_ones(len(points), 1), removed.T)[:, 0].square()
        return torch.addmv(solved.beta, cross, solved.alpha), variance

    def observe_mean(self, points: Tensor) -> Tensor:
        """Take the posterior mean at these points as observed, and return it."""
        guesses = self.marginals(points)[0]
        self.x, self.y = torch.cat([self.x, points]), torch.cat([self.y, guesses])
        self._condition()
        return guesses

    def sample_path(self, generator: torch.Generator) -> Callable[[Tensor], Tensor]:
        """Draw one posterior function: a prior draw of random Fourier features, updated by Matheron's rule."""

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=torch.float64)

        # The spectrum of a Matern 5/2 kernel is Student's t with 5 degrees of freedom.
        frequencies = normal(self._held.shape[1], _FREQUENCIES) / normal(5, _FREQUENCIES).square().mean(0).sqrt()
        weights = normal(2, _FREQUENCIES) * (self._variance / _FREQUENCIES) ** 0.5

        def prior(scaled: Tensor) -> Tensor:
            phases = scaled @ frequencies
            return phases.sin() @ weights[0] + phases.cos() @ weights[1]

        solved, held = self._solved, self._held
        drawn = prior(held) + self.noise_variance**0.5 * normal(len(held))
        alpha = solved.alpha - torch.cholesky_solve(drawn[:, None], solved.cholesky)[:, 0]

        def path(points: Tensor) -> Tensor:
            scaled = self._scaled(points)
            return solved.beta + prior(scaled) + self._between(scaled, held) @ alpha

        return path
