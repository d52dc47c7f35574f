"""A checkpoint holds no code, so it recognizes a user's own parts by what they compute.

It stores each part's response to a fixed, synthetic input. With the stored weights, the same code responds alike.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.distributions import Distribution

from lvm_lightning.core.numerics.distributions import base_and_transforms, transformed
from lvm_lightning.core.training.global_state import evaluating
from lvm_lightning.errors import InputError

Call = tuple[tuple[Any, ...], dict[str, Any]]  # arguments by position and by name

_ROWS = 2
_ONLY_FOR_TRAINING = ("optimizer", "scheduler")


def is_plain(value: Any, also: tuple[type, ...] = ()) -> bool:
    """Say whether a checkpoint can hold the value without naming any code."""
    if type(value) in (list, tuple, dict):
        return all(is_plain(item, also) for item in (value.items() if isinstance(value, dict) else value))
    return type(value) in (type(None), bool, int, float, str, *also)


def among(arguments: Mapping[str, Any]) -> dict[str, object]:
    """Return those of a model's arguments that are parts of it, and that a checkpoint cannot hold."""
    return {name: value for name, value in arguments.items() if not is_plain(value) and name not in _ONLY_FOR_TRAINING}


def noting_first_calls(module: Any, batch_idx: int) -> AbstractContextManager[None]:
    """An epoch's first batch shows how each of the user's own parts is called, which a checkpoint must know."""
    return nullcontext() if batch_idx else noting_calls(module._own_parts(), module._calls)


@contextmanager
def noting_calls(parts: Mapping[str, object], calls: dict[str, Call]) -> Iterator[None]:
    """Add to `calls` the first call of each part, with synthetic values in place of the user's rows."""

    def note(name: str, part: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if name not in calls and is_plain((args, kwargs), also=(Tensor,)):
            calls[name] = apply_to_collection((args, kwargs), Tensor, _synthetic)

    with ExitStack() as hooks:
        for name, part in parts.items():
            if isinstance(part, nn.Module):
                hooks.enter_context(part.register_forward_pre_hook(partial(note, name), with_kwargs=True))
        yield


def _synthetic(like: Tensor) -> Tensor:
    """Return two rows of values between 0 and 1, which suit pixels, scales and probabilities alike."""
    shape = like[:_ROWS].shape if like.ndim else like.shape
    return (0.5 + 0.45 * torch.arange(shape.numel()).sin()).view(shape).to(like.dtype)


def adapt(name: str, part: Any, rows: Tensor) -> None:
    """Let a part measure the rows. What it learns must go where a checkpoint finds it."""
    keys, attributes = set(part.state_dict()), dict(vars(part))
    part.adapt(rows)
    changed = [key for key, value in vars(part).items() if value is not attributes.get(key)]
    if lost := [*changed, *(set(part.state_dict()) - keys)]:
        raise InputError(
            f"The {name}'s adapt sets {lost[0]!r}, which a checkpoint could not restore. Create it in __init__ as "
            "a buffer, such as torch.nn.Buffer(torch.zeros(()))."
        )


def response(part: nn.Module, call: Call) -> dict[str, Any] | None:
    """Return what a checkpoint stores of a part, or None if it does not answer the synthetic input repeatably."""
    tolerance = 1e-4 if _device_of(part).type == "cpu" else 1e-2
    for wide in (True, False):  # values from -4 to 4 show more of it, if it takes them
        with suppress(Exception):  # its code is the user's, and may need inputs that only real rows give
            values, points = _respond(part, call, wide, None)
            stored = {"call": call, "wide": wide, "points": points, "values": values, "tolerance": tolerance}
            if len(values) and values.isfinite().all() and responds_alike(part, stored):
                return stored
    return None


def responds_alike(part: nn.Module, stored: dict[str, Any]) -> bool:
    try:
        values = _respond(part, stored["call"], stored["wide"], stored["points"], draws_before=1)[0]
    except Exception:
        return False
    expected, share = stored["values"], stored["tolerance"] if _device_of(part).type == "cpu" else 1e-2
    return values.shape == expected.shape and torch.allclose(
        values, expected, share, share * expected.abs().mean().item()
    )


def _device_of(part: nn.Module) -> torch.device:
    return next(iter(part.state_dict().values()), torch.empty(0)).device


def _respond(
    part: nn.Module, call: Call, wide: bool, points: list[Tensor] | None, draws_before: int = 0
) -> tuple[Tensor, list[Tensor]]:
    """Return all numbers that the part gives. A distribution gives its log density at `points` or new draws."""
    device, values = _device_of(part), [torch.empty(0)]
    used: list[Tensor] = []

    def read(output: Tensor | Distribution) -> None:
        if isinstance(output, Distribution):
            base, transforms = base_and_transforms(output)
            used.append(base.sample((4,)).cpu() if points is None else points[len(used)])
            point = transformed(used[-1].to(device), transforms)  # so that a flow needs no inverse
            values.extend([point.flatten()[:256], output.log_prob(point)])
        else:
            values.append(output)

    def as_input(value: Tensor) -> Tensor:
        return (9 * (value - 0.5) if wide and value.is_floating_point() else value).to(device, copy=True)

    with evaluating(part), torch.autocast(device.type, enabled=False):
        torch.rand(draws_before, device=device)  # so a part that draws at random does not repeat itself
        args, kwargs = apply_to_collection(call, Tensor, as_input)
        apply_to_collection(part(*args, **kwargs), (Tensor, Distribution), read)
    return torch.cat([value.flatten().float().cpu() for value in values]), used
