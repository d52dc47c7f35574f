"""Where the search for a Gaussian process's hyperparameters starts."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from lvm_lightning.functional.cycles import strongest_cycles
from lvm_lightning.nn.gaussian_process import GaussianProcess


def period_candidates(process: GaussianProcess) -> Iterator[tuple[int, list[float]]]:
    """For each period that the user did not give, its place among the hyperparameters and the values worth trying."""
    x, y = process.x.cpu().numpy(), process.y.reshape(len(process.y), -1)[:, 0].cpu().numpy()
    owner = process.inputs.owner.cpu().numpy()
    for term in process.covariance.terms:
        if term.length is not None and term.length.name == "period" and term.length.given is None:
            for j, column in enumerate(term.columns):
                times = x[:, owner == column][:, 0]
                if len(np.unique(times)) > 5:
                    peaks = strongest_cycles(times, y, x[:, owner != column], count=3)
                    # A wave that is no sine may be stronger in an overtone than in its own period.
                    multiples = [k * peaks[0] for k in (2, 3) if k * peaks[0] < np.ptp(times) / 2]
                    is_new = [not any(math.isclose(m, peak, rel_tol=1e-3) for peak in peaks) for m in multiples]
                    yield term.length.at.start + j, peaks + [m for m, new in zip(multiples, is_new, strict=True) if new]


def other_start(process: GaussianProcess, number: int) -> Tensor:
    """Restart `number`, from 1: odd ones try a wiggly function with little noise, even ones a smooth one."""
    vector = process.hyperparameters
    generator = torch.Generator().manual_seed(number)
    theta = torch.randn(len(vector.theta), generator=generator, dtype=torch.float64).to(vector.theta)
    theta *= 0.5 if number <= 2 else 1.0
    inputs = len(process.inputs.columns)
    theta[vector.positions("lengthscale")] += -3 / inputs**0.5 if number % 2 else 1.0
    theta[vector.positions("noise_variance")] += -3.0 if number % 2 else -1.0
    theta[vector.positions("period")] = 0  # elsewhere there is only a thicket of local maxima
    return theta.clamp(*vector.bounds)
