"""Linear regression with w ~ N(0, tau^2 I) and noise of variance sigma^2, in the eigenbasis of the features' scatter.

The target is in units of its standard deviation. A variance that is not given is integrated over:

    tau^2 ~ inverse Gamma(1/2, s/2), where s is the weight variance at which the features would explain all of y
    sigma ~ half-Cauchy(1)

The first is worth one weight of that size. It keeps tau from 0, where every weight would be certain.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

FLOOR = 1e-12  # of either variance
_POINTS = 96  # along each axis of the grid
NEGLIGIBLE = 30  # nats below the highest density


class WeightPosterior(NamedTuple):
    """The weights along the m eigenvectors have this mean, and the covariance diag(variances) + between between'."""

    mean: Tensor
    variances: Tensor
    between: Tensor  # (m, rank): how the mean varies with the two variances
    weight_variance: float  # its geometric mean, since the arithmetic one may be infinite
    noise_variance: float


@dataclass
class Ridge:
    rows: int
    axes: Tensor  # (m, m), the eigenvectors
    spectrum: Tensor  # (m,), their eigenvalues
    fitted: Tensor  # (m,), the features' products with the target along them
    residual_squares: Tensor  # the target's sum of squares that least squares leaves

    @classmethod
    def of(cls, scatter: Tensor, rows: int, unit: float) -> Self:
        """Decompose the centred products of the features and, in the last row and column, the target."""
        spectrum, axes = torch.linalg.eigh(scatter[:-1, :-1])
        spectrum = spectrum.where(spectrum > 1e-14 * spectrum[-1], 0)
        fitted = (spectrum > 0) * (axes.T @ scatter[:-1, -1]) / unit
        residual_squares = scatter[-1, -1] / unit**2 - (fitted.square() / spectrum.where(spectrum > 0, 1)).sum()
        return cls(rows, axes, spectrum, fitted, residual_squares.clamp(min=0))

    @property
    def natural_variance(self) -> float:
        """The weight variance s at which the features would explain all of the target's variance."""
        return self.rows / float(self.spectrum.sum() or self.rows)

    def log_marginal_likelihood(self, ratio: Tensor, noise: Tensor) -> Tensor:
        """Return log p(y | tau^2 = ratio * noise, sigma^2 = noise), with the intercept at the targets' mean."""
        spread = 1 + ratio[..., None] * self.spectrum
        along = self.fitted.square() / self.spectrum.where(self.spectrum > 0, 1)
        squares = (along / spread).sum(-1) + self.residual_squares
        return -0.5 * (squares / noise + spread.log().sum(-1) + self.rows * (2 * math.pi * noise).log())

    def posterior(self, weight_variance: float | None, noise_variance: float | None) -> WeightPosterior:
        """Return the mean and covariance of the weights' posterior, a mixture of Gaussians over a grid of variances."""
        ratio, noise, probability = self._grid(weight_variance, noise_variance)
        shares, gain = probability.sum(1), ratio / (1 + ratio * self.spectrum)
        mean = shares @ (means := gain * self.fitted)
        between = torch.linalg.qr(shares.sqrt()[:, None] * (means - mean)).R.T
        usual_weight, usual_noise = (probability * (ratio * noise).log()).sum().exp(), (probability * noise).sum()
        return WeightPosterior(
            mean, (probability * noise).sum(1) @ gain, between, usual_weight.item(), usual_noise.item()
        )

    def _grid(self, weight: float | None, noise: float | None) -> tuple[Tensor, Tensor, Tensor]:
        """Return ratios (g, 1), noise variances and their probabilities (g, h), on a grid that zooms in on the mass."""
        lowest, highest = math.log(FLOOR), math.log(1e4)
        if weight and noise:
            ratios = (math.log(weight / noise),) * 2
        elif weight:
            ratios = math.log(weight) - highest, math.log(weight) - lowest
        else:
            ratios = lowest + math.log(min(1, self.natural_variance)), 2 * -lowest - math.log(noise or 1)
        box = [ratios, (math.log(noise or 1),) * 2 if weight or noise else (lowest, highest)]
        for _ in range(20):
            logs = [
                torch.linspace(a, b, _POINTS if a < b else 1, dtype=torch.float64).to(self.residual_squares)
                for a, b in box
            ]
            ratio = logs[0].exp()[:, None]
            variance = weight / ratio if weight else logs[1].exp()[None]
            # The logarithms' density. Integrating over the intercept gives back one factor of sigma.
            density = self.log_marginal_likelihood(ratio, variance) + variance.log() - variance.log1p()
            if not weight:
                density -= 0.5 * ((ratio * variance).log() + self.natural_variance / (ratio * variance))
            held = density > density.max() - NEGLIGIBLE
            narrower = [around(logs[0], held.any(1)), around(logs[1], held.any(0))]
            if all(b - a >= 0.7 * (d - c) for (a, b), (c, d) in zip(narrower, box, strict=True)):
                break
            box = narrower
        return ratio, variance, density.flatten().softmax(0).view_as(density)


def around(points: Tensor, held: Tensor) -> tuple[float, float]:
    at = held.nonzero()[:, 0].tolist()
    return points[max(0, at[0] - 2)].item(), points[min(len(points) - 1, at[-1] + 2)].item()
