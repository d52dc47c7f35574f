"""Imputation by kernel regression (Nadaraya and Watson): a gap is the weighted mean of the rows that have that cell.

A kernel density's own conditional would be too wide. It adds the kernel's width to the donors' spread, and a training
row's own kernel, which knows nothing of its gaps, would outweigh all others.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_FAINT = -250  # a log weight whose square still has its digits
_LEAST_VARIANCE = 1e-12


class Donors(NamedTuple):
    """For each cell, the weighted mean and variance of its donors, and the sum of their squared weights."""

    mean: Tensor
    variance: Tensor
    concentration: Tensor  # 1 for a single donor

    @classmethod
    def of(cls, log_weights: Tensor, points: Tensor, wanted: Tensor) -> "Donors":
        """Weigh training `points` (m, d) by `log_weights` (n, m), for the `wanted` cells (n, d).

        A cell without any donor has the mean 0, and the uncertainty of a single one.
        """
        seen, values = (~points.isnan()).to(points), points.nan_to_num()
        found = cls(points.new_zeros(wanted.shape), points.new_zeros(wanted.shape), points.new_ones(wanted.shape))
        left = wanted.clone()
        while len(rows := left.any(1).nonzero()[:, 0]):  # again for cells whose donors all lie far behind another's
            logits = log_weights[rows].masked_fill_(left[rows].to(seen) @ seen.T == 0, -math.inf)
            top = logits.amax(1, keepdim=True)
            weights = logits.sub_(top).clamp_(min=_FAINT - 50).exp_()
            total = weights @ seen
            mean = weights @ values / total
            own = mean, (weights @ values.square() / total - mean.square()).clamp(min=0), weights**2 @ seen / total**2
            is_found = left[rows] & (total > math.exp(_FAINT))
            for result, part in zip(found, own, strict=True):
                result[rows] = part.where(is_found, result[rows])
            left[rows] &= ~is_found & top.isfinite()
        return found

    def calibration(self, truth: Tensor) -> Tensor:
        """Return each column's noise variance and the scale of `squared_error`, as (2, d), from cells left out.

        `truth` is NaN elsewhere. The scale, a posterior mean, takes out the part of the donors' variance that is the
        regression's slope.
        """
        squares, known = (truth - self.mean).square(), ~truth.isnan()
        noise = (squares.nansum(0) / (known * (1 + self.concentration)).sum(0)).nan_to_num(1).clamp(min=_LEAST_VARIANCE)
        ratios = squares / self.squared_error(torch.stack([noise, torch.ones_like(noise)]))
        scale = (ratios.nansum(0) / (known.sum(0) - 2)).where(known.sum(0) > 2, 1)
        return torch.stack([noise, scale.clamp(min=_LEAST_VARIANCE)])

    def squared_error(self, calibration: Tensor) -> Tensor:
        """The donors' variance lacks the share `concentration` of the noise, and their mean errs by that share."""
        noise, scale = calibration
        return scale * (self.variance + self.concentration * noise) * (1 + self.concentration)

    def draw(self, log_weights: Tensor, points: Tensor, wanted: Tensor, calibration: Tensor) -> Tensor:
        """Draw cells with that mean and error. A row takes them from one donor, as far as that has them."""
        keys, drawn = log_weights - torch.empty_like(log_weights).exponential_().log(), self.mean.clone()
        for j in wanted.any(0).nonzero()[:, 0].tolist():
            donors = keys[wanted[:, j]].masked_fill_(points[:, j].isnan(), -math.inf).argmax(1)
            drawn[wanted[:, j], j] = points[donors, j].nan_to_num()
        noise, scale = calibration
        deviation = drawn - self.mean + (self.concentration * noise).sqrt() * torch.randn_like(drawn)
        return self.mean + (scale * (1 + self.concentration)).sqrt() * deviation
