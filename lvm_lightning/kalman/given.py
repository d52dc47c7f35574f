"""The matrices that a user gives: whole or with NaN for the entries to learn, and constant or one for each step."""

from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import BeforeValidator
from torch import Tensor

from lvm_lightning.errors import InputError
from lvm_lightning.kalman.system import MAY_VARY, OPTIONS, varies


def _plain(given: Any) -> Any:
    """Spell NaN and None as "nan", which equals itself, so that stored options can be compared."""
    given = np.asarray(given).tolist() if hasattr(given, "shape") else given
    if isinstance(given, list | tuple):
        return [_plain(entry) for entry in given]
    return "nan" if given is None or given != given or str(given).lower() == "nan" else given


Entry = float | Literal["nan"]
Matrix = Annotated[Entry | list[Entry] | list[list[Entry]] | list[list[list[Entry]]], BeforeValidator(_plain)]


def _shape(given: Any) -> tuple[int, ...]:
    return (len(given), *(_shape(given[0]) if given else ())) if isinstance(given, list) else ()


def _has_nan(given: Any) -> bool:
    return any(map(_has_nan, given)) if isinstance(given, list) else given == "nan"


def has_steps(options: Any) -> bool:
    return any(len(_shape(options[option])) > len(axes) for option, axes in OPTIONS.values())


def is_partly_learned(options: Any) -> bool:
    return any(_has_nan(options[option]) for option, _ in OPTIONS.values())


def implied_states(options: Any, channels: int) -> int | None:
    """Return the state's size, where a given vector or matrix shows it."""
    for option, axes in OPTIONS.values():
        if "k" in axes and (shape := _shape(options[option])) and shape[-1]:
            return 1 if len(shape) == 1 and axes == "dk" and channels > 1 else shape[-1]
    return channels if options["observation_matrix"] is not None else None


def given_parameters(options: Any, states: int, channels: int, device: torch.device) -> dict[str, Tensor]:
    """A number stands for itself in every entry of a vector or of a diagonal, and a vector for a diagonal."""
    given = {}
    for name, (option, axes) in OPTIONS.items():
        if options[option] is None:
            continue
        shape = tuple({"k": states, "d": channels}[axis] for axis in axes)
        try:
            value = torch.tensor(np.array(options[option], float), device=device)
        except ValueError:
            raise InputError(f"The rows of {option} differ in length; make it {shape}.") from None
        value = value.expand(shape[0]) if value.ndim == 0 else value
        if value.ndim == 1 and len(shape) == 2:
            value = value.diag() if shape[0] == shape[1] else value[:, None] if shape[1] == 1 else value[None]
        if value.shape != shape and not (name in MAY_VARY and value.shape[1:] == shape and len(value)):
            by_step = f", or (steps, {', '.join(map(str, shape))}) if it varies" if name in MAY_VARY else ""
            raise InputError(
                f"{option} has shape {np.shape(options[option])}; {states} state(s) and {channels} modelled column(s) "
                f"need {shape}{by_step}."
            )
        if value.shape != shape and not (value.isnan() == value[0].isnan()).all():
            raise InputError(f"An entry of {option} is NaN at only some steps; a learned entry must be NaN at all.")
        if option.endswith("covariance"):
            _require_covariance(option, value)
        given[name] = value.contiguous()
    if len({len(given[name]) for name in ("C", "offset") if name in given and varies(name, given[name])}) > 1:
        raise InputError("observation_matrix and offset have different numbers of steps; give them the same.")
    return given


def _require_covariance(option: str, matrix: Tensor) -> None:
    """Free entries must make whole blocks, as only then does every value of a block leave a covariance."""
    free = matrix.isnan()
    in_block = free.diagonal(dim1=-2, dim2=-1)
    touches = in_block[..., None] | in_block[..., None, :]
    are_blocks = free.equal(free.mT) and free.equal(free.double() @ free.double() > 0)
    if not are_blocks or (matrix[touches & ~free] != 0).any():
        raise InputError(
            f"The NaN of {option} must be variances, or whole blocks of variances and their covariances, with 0 in the "
            "rest of their rows and columns."
        )
    matrix = matrix.nan_to_num()
    scale = matrix.diagonal(dim1=-2, dim2=-1).abs().sqrt().clamp(min=1e-150)
    unit = matrix / scale[..., None] / scale[..., None, :]
    if not (unit - unit.mT).abs().max() < 1e-9 or torch.linalg.eigvalsh(unit).min() < -1e-9:
        raise InputError(f"{option} is no covariance: it must be symmetric, without a negative eigenvalue.")
