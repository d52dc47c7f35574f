"""The variational E-step of a linear model in which some columns are counts or 0/1 answers.

Each such cell stands in as a Gaussian one, whose log density has the slope and the curvature of E_q log p(y | f). So it
has a value and a precision of its own, and the Gaussian M-step serves.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lvm_lightning.core.numerics import linalg
from lvm_lightning.linear import em_steps
from lvm_lightning.linear.em_steps import Expected, Parameters
from lvm_lightning.parts.likelihoods import Bernoulli, ByColumn, Likelihood, NegativeBinomial

_ITERATIONS = 6
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(5)
_NUDGE = 0.01  # of a shape's logarithm
_LOG_SHAPES = -4.0, 9.0
_CELLS = 2**18


@dataclass
class ExpectedAtSites(Expected):
    """Its sums weigh each cell by its precision. `log_likelihood` is what the true cells add to their stand-ins'."""

    by_shape: Tensor  # (3, counts): the expected log-likelihood just below, at and just above each shape

    def log_shapes(self, before: Tensor) -> Tensor:
        """Take Newton's step, by at most a half."""
        below, at, above = self.by_shape
        slope, curvature = (above - below) / (2 * _NUDGE), (2 * at - above - below) / _NUDGE**2
        return (before + slope / curvature.maximum(2 * slope.abs()).clamp(min=1e-3)).clamp(*_LOG_SHAPES)


class Sites(NamedTuple):
    binary: Tensor  # positions of columns
    counts: Tensor
    log_shapes: Tensor

    @property
    def at(self) -> Tensor:
        return torch.cat([self.binary, self.counts])

    def likelihood(self) -> Likelihood:
        """Return that of the columns `at`."""
        binary, counts = torch.arange(len(self.at), device=self.at.device).tensor_split([len(self.binary)])
        return ByColumn((binary, Bernoulli()), (counts, NegativeBinomial(self.log_shapes.exp())))

    def as_numbers(self, x: Tensor) -> Tensor:
        """Return the rows with each such cell replaced by the f that it suggests."""
        return x.index_copy(1, self.at, self.likelihood().site(x[:, self.at])[0])

    def e_step(self, x: Tensor, model: Parameters, mean_var: Tensor) -> ExpectedAtSites:
        size = max(16, _CELLS // max(x.shape[1], model.weight.shape[1] ** 2))
        parts = (self._of_chunk(rows, model, mean_var) for rows in x.split(size))
        return sum(parts, next(parts))

    def _of_chunk(self, x: Tensor, model: Parameters, mean_var: Tensor) -> ExpectedAtSites:
        at, likelihood, seen, weight = self.at, self.likelihood(), (~x.isnan()).to(x), model.weight[self.at]
        y, values, precisions = x[:, at].nan_to_num(), x.nan_to_num(), seen.clone()
        nodes, shares = (x.new_tensor(part)[:, None, None] for part in (_NODES, _WEIGHTS / _WEIGHTS.sum()))
        uncertain = (
            (weight.new_zeros(1, 1, 1) if model.weight_cov is None else model.weight_cov[at])
            .expand(len(at), weight.shape[1], weight.shape[1])
            .flatten(1)
        )
        center, width = likelihood.site(y)
        value, precision = center, width**-2
        for _ in range(_ITERATIONS):
            values[:, at], precisions[:, at] = value, precision * seen[:, at]
            cov, log_det = linalg.inverse_and_log_det(em_steps.precision(model, precisions))
            z = (cov @ ((precisions * (values - model.mean) / model.noise) @ model.weight)[..., None])[..., 0]
            second, mean = (cov + linalg.outer(z, z)).flatten(1), model.mean[at] + z @ weight.T
            variance = cov.flatten(1) @ linalg.outer(weight, weight).flatten(1).T + second @ uncertain.T + mean_var[at]
            f = mean + variance.sqrt() * nodes
            slope, curvature = ((shares * part).sum(0) for part in likelihood.slope_and_curvature(y, f))
            precision = curvature.maximum(slope.abs() / 3).clamp(min=1e-9)  # so that no step is longer than 3
            value = mean + slope / precision

        values[:, at], precisions[:, at] = value, precision * seen[:, at]
        true = (shares * likelihood.log_prob(y, f)).sum(0) + precision * ((value - mean).square() + variance) / 2
        own, weighted, size = slice(len(self.binary), None), precisions * values, z.shape[1]
        nudged = (NegativeBinomial((self.log_shapes + side * _NUDGE).exp()) for side in (-1, 0, 1))
        by_shape = [
            (shares * each.log_prob(y[:, own], f[..., own]) * seen[:, self.counts]).sum((0, 1)) for each in nudged
        ]
        by_column = precisions.sum(0), weighted.sum(0), (weighted * values).sum(0), weighted.T @ z, precisions.T @ z
        squares = (precisions.T @ second).view(x.shape[1], size, size), z.sum(0), second.sum(0).view(size, size)
        totals = -log_det.sum(), (true * seen[:, at]).sum(), torch.stack(by_shape)
        return ExpectedAtSites(len(x), *by_column, *squares, *totals)
