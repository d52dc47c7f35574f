"""A state-space model's parameters: those that a user gives, where the others start, and which of them are learned."""

from typing import Annotated, Any

import numpy as np
import torch
from pydantic import BeforeValidator
from torch import Tensor

from lvm_lightning.errors import InputError
from lvm_lightning.kalman import starts
from lvm_lightning.kalman.inference import System
from lvm_lightning.kalman.learning import Learnable

Matrix = Annotated[
    float | list[float] | list[list[float]],
    BeforeValidator(lambda given: np.asarray(given).tolist() if hasattr(given, "shape") else given),
]

# The user's name for each of a System's tensors, and its shape in states (k) and channels (d).
OPTIONS = {
    "A": ("transition_matrix", "kk"),
    "Q": ("transition_covariance", "kk"),
    "C": ("observation_matrix", "dk"),
    "offset": ("offset", "d"),
    "R": ("observation_covariance", "dd"),
    "initial_mean": ("initial_mean", "k"),
    "initial_covariance": ("initial_covariance", "kk"),
}


def implied_states(options: Any, channels: int) -> int | None:
    """Return the state's size, where a given vector or matrix shows it."""
    for option, axes in OPTIONS.values():
        if "k" in axes and isinstance(value := options[option], list) and value:
            if isinstance(value[0], list):
                return len(value[0])
            return 1 if axes == "dk" and channels > 1 else len(value)
    return channels if options["observation_matrix"] is not None else None


def starting_point(
    options: Any, parts: list[list[starts.Component]] | None, size: int, data: starts.Summary, series: int
) -> tuple[System, list[Learnable]]:
    """Return the first system, and what may be learned of the transition, the observation and the initial state."""
    width, device, states = len(data.change), data.change.device, list(range(size))
    given = _given_parameters(options, size, width, device)
    system = starts.structural(parts, data) if parts else starts.dynamic_factor(size, data, given)
    ties = starts.ties(parts).to(device) if parts else None
    system = system._replace(**given, diffuse=system.diffuse and "initial_covariance" not in given)
    floor = starts.NOISE_FLOOR * data.change
    diagonal = not (system.R - system.R.diag().diag()).any() if "R" in given else options["noise"] == "diagonal"
    if torch.linalg.cholesky_ex(system.R).info:
        system = system._replace(R=system.R + floor.diag())
    # Where A and C are free to make up for any Q, it stays I and sets the states' scale.
    learns_q = "Q" not in given and bool(parts or "C" in given or ("A" in given and system.A.any()))
    transition = Learnable([] if parts or "A" in given else states, 1e-9 * system.Q.diag() if learns_q else None, ties)
    loadings = [] if parts or "C" in given else states + [size] * ("offset" not in given)
    noise = None if "R" in given else floor, torch.arange(width, device=device) if diagonal else None
    learns_start = series >= 2 * size + 2 and not system.diffuse  # one series shows nothing of its spread
    spread = 1e-6 * system.initial_covariance.diag() if learns_start and "initial_covariance" not in given else None
    initial = Learnable([0] * (learns_start and "initial_mean" not in given), spread)
    return system._replace(diagonal=diagonal), [transition, Learnable(loadings, *noise), initial]


def _given_parameters(options: Any, states: int, channels: int, device: torch.device) -> dict[str, Any]:
    """A number stands for itself in every entry of a vector or of a diagonal, and a vector for a diagonal."""
    given = {}
    for name, (option, axes) in OPTIONS.items():
        if options[option] is None:
            continue
        shape = tuple({"k": states, "d": channels}[axis] for axis in axes)
        try:
            value = torch.tensor(options[option], dtype=torch.float64, device=device)
        except ValueError:
            raise InputError(f"The rows of {option} differ in length; make it {shape}.") from None
        value = value.expand(shape[0]) if value.ndim == 0 else value
        if value.ndim == 1 and len(shape) == 2:
            value = value.diag() if shape[0] == shape[1] else value[:, None] if shape[1] == 1 else value[None]
        if value.shape != shape:
            raise InputError(
                f"{option} has shape {np.shape(options[option])}; {states} state(s) and {channels} modelled column(s) "
                f"need {shape}."
            )
        if option.endswith("covariance"):
            _require_covariance(option, value)
        given[name] = value.contiguous()
    return given


def _require_covariance(option: str, matrix: Tensor) -> None:
    scale = matrix.diagonal().abs().sqrt().clamp(min=1e-150)
    unit = matrix / scale / scale[:, None]
    if not (unit - unit.T).abs().max() < 1e-9 or torch.linalg.eigvalsh(unit)[0] < -1e-9:
        raise InputError(f"{option} is no covariance: it must be symmetric, without a negative eigenvalue.")
