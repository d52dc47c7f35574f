"""Where a state-space model's parameters start, and which of them are learned."""

from typing import Any

import torch
from torch import Tensor

from lvm_lightning.kalman import covariances, starts
from lvm_lightning.kalman.given import given_parameters
from lvm_lightning.kalman.learning import Learnable
from lvm_lightning.kalman.system import System, varies


def starting_point(
    options: Any, parts: list[list[starts.Component]] | None, size: int, data: starts.Summary, series: int
) -> tuple[System, list[Learnable]]:
    """Return the first system, and what may be learned of the transition, the observation and the initial state."""
    width, device, states = len(data.change), data.change.device, list(range(size))
    given = given_parameters(options, size, width, device)
    diagonal = _is_diagonal(given["R"]) if "R" in given else options["noise"] == "diagonal" or width == 1
    if "R" in given and diagonal:
        given["R"] = covariances.variances(given["R"])[..., None]
    typical = {name: value.mean(0) if varies(name, value) else value for name, value in given.items()}
    held = {name: value for name, value in typical.items() if name != "R"}
    system = starts.structural(parts, data) if parts else starts.around_held_entries(size, data, held)
    system = system if diagonal else system._replace(R=covariances.as_matrix(system.R))
    ties = starts.ties(parts).to(device) if parts else None
    filled: dict[str, Any] = {name: value.where(~value.isnan(), getattr(system, name)) for name, value in given.items()}
    system = system._replace(**filled, diffuse=system.diffuse and "initial_covariance" not in given)
    floor = starts.NOISE_FLOOR * data.change
    if covariances.is_singular(system.R).any():
        system = system._replace(R=system.R + covariances.diagonal_like(system.R, floor))

    # Where A and C are free to make up for any Q, it stays I and sets the states' scale.
    learns_q = "Q" not in given and bool(parts or "C" in given or ("A" in given and _fixes_scale(given["A"])))
    least_q, least_spread = 1e-9 * system.typical().Q.diag(), 1e-6 * system.initial_covariance.diag()
    transition = Learnable([] if parts or "A" in given else states, least_q if learns_q else None, ties)
    loadings = [] if parts or "C" in given else states + ([size] if "offset" not in given else [])
    noise = None if "R" in given else floor, torch.arange(width, device=device) if diagonal else None
    learns_start = series >= 2 * size + 2 and not system.diffuse  # one series shows nothing of its spread
    spread = least_spread if learns_start and "initial_covariance" not in given else None
    initial = Learnable(([0] if learns_start and "initial_mean" not in given else []), spread)

    def nan_in(name: str) -> Tensor:
        return typical[name].isnan() if name in given else torch.zeros_like(getattr(system, name), dtype=torch.bool)

    return system, [
        _with_entries(transition, nan_in("A"), nan_in("Q"), least_q),
        _with_entries(
            Learnable(loadings, *noise), torch.column_stack([nan_in("C"), nan_in("offset")]), nan_in("R"), floor
        ),
        _with_entries(initial, nan_in("initial_mean")[:, None], nan_in("initial_covariance"), least_spread),
    ]


def _is_diagonal(matrix: Tensor) -> bool:
    return covariances.is_column(matrix) or not matrix[..., ~torch.eye(matrix.shape[-1], dtype=torch.bool)].ne(0).any()


def _fixes_scale(A: Tensor) -> bool:
    """Say whether some entry that is held would change with the states' basis."""
    return bool(A.nan_to_num().any())


def _with_entries(free: Learnable, in_coefficient: Tensor, in_covariance: Tensor, floor: Tensor) -> Learnable:
    """Add the single entries that NaN leaves to be learned."""
    if in_coefficient.any():
        in_coefficient[:, free.columns] = True
        free = free._replace(columns=list(range(in_coefficient.shape[1])), in_coefficient=in_coefficient)
    if in_covariance.any():
        ties = torch.arange(len(floor), device=floor.device) if _is_diagonal(in_covariance) else None
        free = free._replace(floor=floor, ties=ties, in_covariance=in_covariance)
    return free
