"""The parameters of a Bayesian GP-LVM, its bound, and the posterior of a new row's latent input."""

import math
from functools import partial

import torch
from torch import Tensor, nn

from lvm_lightning.core.numerics.ascent import maximize_each
from lvm_lightning.core.numerics.densities import LOG_2PI, kl_to_standard_normal
from lvm_lightning.data.schema import Column, Schema
from lvm_lightning.errors import InputError
from lvm_lightning.gp import lvm_bound
from lvm_lightning.gp.covariance import Covariance
from lvm_lightning.gp.hyperparameters import Hyperparameters
from lvm_lightning.gp.kernel_syntax import Combination, Term
from lvm_lightning.gp.kernels import RBF, White
from lvm_lightning.parts.inputs import Inputs

_STARTS = 3  # training rows from whose posteriors a new row's is sought
_ROWS_AT_ONCE = 128


class LatentProcess(nn.Module):
    """Works on standardized rows. A point of the search holds theta, the inducing inputs, and each row's q."""

    z: Tensor  # the inducing inputs
    posteriors: Tensor  # (training rows, 2 latent): the means, then the logarithms of the variances
    weights: Tensor
    explained: Tensor

    def __init__(self, size: int, kernel: Term | Combination) -> None:
        super().__init__()
        self.size, self.hyperparameters = size, Hyperparameters()
        inputs = Inputs(Schema((size,), tuple(Column(f"z{j + 1}") for j in range(size))))
        self.covariance = Covariance(kernel, inputs, self.hyperparameters, 1.0, ard=True)
        self.noise = self.hyperparameters.add("noise", "noise_variance", None, [0.03])
        self.hyperparameters.bounds[0, -1] = math.log(1e-5 / 0.03)  # less would be lost in the jitter
        self.covariance.add_weights()
        if any(isinstance(term.kernel, White) for term in self.covariance.terms):
            raise InputError("gplvm learns its own noise; leave white out of the kernel.")
        for name in ("z", "posteriors", "weights", "explained"):
            self.register_buffer(name, torch.zeros(0, dtype=torch.float64))

    def _expectations(
        self, values: Tensor, z: Tensor, posteriors: Tensor, counted: Tensor | None = None
    ) -> lvm_bound.Expectations:
        covariance, (mean, log_variance) = self.covariance, posteriors.chunk(2, 1)
        if len(covariance.terms) == 1 and type((term := covariance.terms[0]).kernel) is RBF:
            mean, std, z = (term.scaled(values, part) for part in (mean, (log_variance / 2).exp(), z))
            return lvm_bound.rbf_expectations(mean, std.square(), z, values[term.variance.at.start], counted)
        cross, diagonal = partial(covariance.between, values, b=z), partial(covariance.diagonal, values)
        return lvm_bound.cubature_expectations(mean, log_variance.exp(), cross, diagonal, counted)

    def point(self) -> Tensor:
        return torch.cat([self.hyperparameters.theta, self.z.flatten(), self.posteriors.flatten()])

    def _parts(self, point: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        theta, z, posteriors = point.split([len(self.hyperparameters.theta), self.z.numel(), self.posteriors.numel()])
        return theta, z.view_as(self.z), posteriors.view_as(self.posteriors)

    def _collapsed(self, x: Tensor, point: Tensor) -> lvm_bound.Collapsed:
        theta, z, posteriors = self._parts(point)
        values = self.hyperparameters(theta)
        expect = partial(self._expectations, values, z, posteriors)
        return lvm_bound.Collapsed(x, expect, self.covariance.between(values, z, z), values[self.noise.at.start])

    def elbo(self, x: Tensor, point: Tensor) -> Tensor:
        """Return the lower bound on log p(x) of the training rows, with any prior of the hyperparameters."""
        theta, _, posteriors = self._parts(point)
        divergence = kl_to_standard_normal(*posteriors.chunk(2, 1)).sum()
        return self._collapsed(x, point).bound - divergence + self.hyperparameters.log_prior(theta)

    def set(self, x: Tensor, point: Tensor) -> None:
        self.weights, self.explained = self._collapsed(x, point).mapping()
        self.hyperparameters.theta, self.z, self.posteriors = (part.clone() for part in self._parts(point))

    def noise_variance(self) -> Tensor:
        return self.hyperparameters()[self.noise.at.start]

    def relevance(self) -> Tensor:
        """Return each latent dimension's variance / lengthscale^2, summed over the kernel's terms."""
        values, total = self.hyperparameters(), self.z.new_zeros(self.size)
        for term in self.covariance.terms:
            if term.length is not None:
                total[term.columns] += values[term.variance.at] / values[term.length.at].square()
        return total

    def moments(self, posteriors: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and variance of each column's function, with z drawn from each row's posterior."""
        mapping, values = lvm_bound.Mapping(self.weights, self.explained), self.hyperparameters()
        parts = (mapping.moments(self._expectations(values, self.z, part)) for part in posteriors.split(1024))
        means, variances = zip(*parts, strict=True)
        return torch.cat(means), torch.cat(variances)

    def at(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Return the `moments` at latent points that are known."""
        return self.moments(torch.cat([z, torch.full_like(z, -100)], 1))

    @torch.inference_mode(False)  # a Trainer tests in that mode, whose tensors take no part in a gradient
    def infer(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the q(z) that maximizes each row's bound, E log p(observed cells | z) - KL, and that bound."""
        mean, variance = self.moments(self.posteriors)
        squares, divergence = mean.square() + variance, kl_to_standard_normal(*self.posteriors.chunk(2, 1)).sum(1)
        second_moment = lvm_bound.Mapping(self.weights, self.explained).second_moment()
        noise, found, reached = self.noise_variance(), [], []
        for part in x.detach().clone().split(_ROWS_AT_ONCE):
            seen, filled = (~part.isnan()).to(part), part.nan_to_num()
            trials = (filled @ mean.T - 0.5 * seen @ squares.T) / noise - divergence  # the bound under each training q
            starts = self.posteriors[trials.topk(min(_STARTS, len(mean))).indices]
            points, bounds = self._maximized(seen, filled, seen @ second_moment, starts)
            best = (bounds - 1e-6 * torch.arange(bounds.shape[1]).to(bounds)).argmax(1)  # ties go to the first
            found.append(points[range(len(best)), best])
            reached.append(bounds[range(len(best)), best])
        return torch.cat(found), torch.cat(reached)

    def _maximized(self, seen: Tensor, filled: Tensor, by_psi2: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        values, noise = self.hyperparameters(), self.noise_variance()
        by_psi1, count = filled @ self.weights.T, seen.sum(1)
        constant = -0.5 * (count * (LOG_2PI + noise.log()) + filled.square().sum(1) / noise)

        def bound(posteriors: Tensor, which: Tensor) -> Tensor:
            at, rows = self._expectations(values, self.z, posteriors), which // starts.shape[1]
            squares = count[rows] * at.psi0 + (at.psi2 * by_psi2[rows]).sum(1) - 2 * (at.psi1 * by_psi1[rows]).sum(1)
            return constant[rows] - 0.5 * squares / noise - kl_to_standard_normal(*posteriors.chunk(2, 1)).sum(1)

        flat = starts.flatten(0, 1)  # at its best, q's variance is the inverse of the curvature in its mean
        guess = torch.cat([flat[:, self.size :].exp(), torch.full_like(flat[:, self.size :], 2)], 1).diag_embed()
        points, bounds = maximize_each(bound, flat, guess)
        return points.view_as(starts), bounds.view(starts.shape[:2])
