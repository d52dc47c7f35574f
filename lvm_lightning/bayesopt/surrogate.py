"""What the trials so far say about the function: its value anywhere, and the chance that it fails there."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lvm_lightning.bayesopt.space import Space, Trial
from lvm_lightning.functional.lbfgs import maximize
from lvm_lightning.nn.gaussian_process import Regression
from lvm_lightning.nn.kernel_syntax import Given, parse_kernel

# Positions run from 0 to 1 and values are standardized, so one set of priors serves every problem.
_KERNEL = "matern52(variance=lognormal(1, 1.5), lengthscale=lognormal({lengthscale}, 0.8))"
_NOISE = {False: Given((1e-8,), learned=True, prior_sd=5.0), True: Given((0.03,), learned=True, prior_sd=2.0)}
_FREQUENCIES = 512


class Surrogate:
    """A Gaussian process for a function to be minimized. The `first` trials were spread out, and show its scale."""

    def __init__(self, space: Space, trials: Sequence[Trial], noisy: bool, first: int) -> None:
        self.successes = [trial for trial in trials if trial.succeeded]
        self.x = space.points(self.successes)
        values = torch.tensor([trial.value for trial in self.successes], dtype=torch.float64)
        self._scale = _Scale(values, first)
        self.y = self._scale.forward(values)
        self.process = _fitted(space, self.x, self.y, _NOISE[noisy])
        self.levels = self.process.marginals(self.x, with_variance=False)[0] if noisy else self.y
        self.lowest = float(self.levels.min())
        self._outcomes: Regression | None = None
        if failed := [trial for trial in trials if trial.value is not None and not trial.succeeded]:
            signs = torch.tensor([1.0] * len(self.x) + [-1.0] * len(failed), dtype=torch.float64)
            self._outcomes = _fitted(space, torch.cat([self.x, space.points(failed)]), signs, _NOISE[True])
            self.condition_on_mean(space.points(failed), may_improve=False)

    def condition_on_mean(self, points: Tensor, may_improve: bool = True) -> None:
        """Take the posterior mean at these points as observed, so that none is proposed again."""
        guesses = self.process.marginals(points, with_variance=False)[0]
        self.x, self.y = torch.cat([self.x, points]), torch.cat([self.y, guesses])
        self.process.observe(self.x, self.y)
        if may_improve:
            self.lowest = min(self.lowest, float(guesses.min()))

    def predict(self, points: Tensor, held_mean: bool = True) -> tuple[Tensor, Tensor]:
        """Return the standardized function's mean and standard deviation.

        The search holds the prior mean, whose uncertainty would only draw it further to the corners.
        """
        mean, variance = self.process.marginals(points, held_mean=held_mean)
        return mean, variance.clamp(min=1e-14).sqrt()

    def in_own_units(self, values: Tensor) -> Tensor:
        return self._scale.inverse(values)

    def log_success(self, points: Tensor) -> Tensor:
        """Return the log probability that a regression on +1 for success and -1 for failure is positive."""
        if self._outcomes is None:
            return points.new_zeros(len(points))
        mean, variance = self._outcomes.marginals(points, held_mean=True)
        return torch.special.log_ndtr(mean / (variance + self._outcomes.noise_variance()).sqrt())

    def sample_path(self, generator: torch.Generator) -> Callable[[Tensor], Tensor]:
        """Draw one posterior function: a prior draw of random Fourier features, updated by Matheron's rule."""
        process, values = self.process, self.process.hyperparameters()
        term = process.covariance.terms[0]

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=torch.float64)

        # The spectrum of a Matern 5/2 kernel is Student's t with 5 degrees of freedom.
        frequencies = normal(process.x.shape[1], _FREQUENCIES) / normal(5, _FREQUENCIES).square().mean(0).sqrt()
        weights = normal(2, _FREQUENCIES) * (values[term.variance.at] / _FREQUENCIES).sqrt()

        def prior(coordinates: Tensor) -> Tensor:
            phases = term.scaled(values, coordinates) @ frequencies
            return phases.sin() @ weights[0] + phases.cos() @ weights[1]

        drawn = prior(process.x) + process.noise_variance().sqrt() * normal(len(self.y))
        correction = torch.cholesky_solve(drawn[:, None], process.posterior[0].cholesky)[:, 0]

        def path(points: Tensor) -> Tensor:
            coordinates = process.inputs(points)
            deviation = prior(coordinates) - process.covariance.between(values, coordinates, process.x) @ correction
            return process.marginals(points, with_variance=False)[0] + deviation

        return path


class _Scale:
    """Standardizes values. Those far worse than usual grow only logarithmically, or one would flatten the rest."""

    def __init__(self, values: Tensor, first: int) -> None:
        usual = values[:first].median()
        self.unit = float(usual - values.min()) or float((values - usual).abs().max()) or 1.0
        self.fence, self.center, self.spread = float(usual) + 3 * self.unit, 0.0, 1.0
        softened = self.forward(values)
        self.center, self.spread = float(softened.mean()), float(softened.std(correction=0)) or 1.0

    def forward(self, values: Tensor) -> Tensor:
        excess = (values - self.fence) / self.unit
        return (excess.where(excess < 0, excess.log1p()) - self.center) / self.spread

    def inverse(self, values: Tensor) -> Tensor:
        excess = values * self.spread + self.center
        return self.fence + self.unit * excess.where(excess < 0, excess.expm1())


def _fitted(space: Space, x: Tensor, y: Tensor, noise: Given) -> Regression:
    kernel = parse_kernel(_KERNEL.format(lengthscale=0.25 * len(space) ** 0.5))
    process = Regression(space.schema(), kernel, ard=True, mean="constant", noise=noise)
    process.observe(x, y)
    vector = process.hyperparameters

    def log_posterior(theta: Tensor) -> Tensor:
        return process.log_marginal_likelihood(theta) + vector.log_prior(theta)

    # From little noise a search can only explain noise by wiggles, so it also starts from much.
    starts = [vector.theta, vector.theta.clone()]
    starts[1][vector.positions("noise_variance")] = torch.tensor(0.1 / noise.values[0]).log().item()
    bounds = vector.bounds.clone()
    bounds[1, vector.positions("noise_variance")] = torch.tensor(2 / noise.values[0]).log().item()
    with torch.no_grad():
        start = max(starts, key=lambda theta: float(log_posterior(theta)))
    process.set_theta(maximize(log_posterior, start, bounds, max_iter=50, tol=1e-4).point)
    return process
