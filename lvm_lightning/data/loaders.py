"""The forms in which a user's DataLoader may give a batch: a tensor, a tuple or a dictionary."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor

from lvm_lightning.data.schema import Schema
from lvm_lightning.errors import InputError

CONDITION, FACTORS = "condition", "factors"  # their keys in a batch
_ROW_KEYS, _LABEL_KEYS = ("x", "image"), ("y", "label", "target")


def as_tuple(batch: Any) -> tuple[Any, ...]:
    """Return a batch as a tuple that starts with its rows. Any labels or targets come next."""
    if isinstance(batch, Mapping):
        batch = {key: value for key, value in batch.items() if key not in (CONDITION, FACTORS)}
        rows = _entry(batch, _ROW_KEYS, [key for key, value in batch.items() if getattr(value, "ndim", 0) > 1])
        if rows is None:
            raise InputError(f"A batch has the keys {list(batch)}; call the one that holds the rows 'x' or 'image'.")
        labels = _entry(batch, _LABEL_KEYS, [key for key, value in batch.items() if getattr(value, "ndim", 0) == 1])
        batch = (rows,) if labels is None else (rows, labels)
    batch = tuple(batch) if isinstance(batch, list | tuple) and batch else (batch,)
    if not isinstance(batch[0], Tensor):
        raise InputError(
            f"A batch's rows must be a tensor, not a {type(batch[0]).__name__}. Give a tensor, a tuple that "
            "starts with one, or a dictionary."
        )
    return batch


def first_tensor(batch: Any) -> Tensor:
    """Return the rows of a batch of any form: those that `as_tuple` finds, or else its first tensor."""
    with suppress(InputError):
        return as_tuple(batch)[0]
    for tensor in tensors_of(batch):
        return tensor
    raise InputError(f"A batch, a {type(batch).__name__}, holds no tensor; give it one with an entry for each row.")


def tensors_of(batch: Any) -> list[Tensor]:
    """Return the tensors of nested tuples, dictionaries and other objects, in order. Single numbers do not count."""
    if isinstance(batch, Tensor):
        return [batch] if batch.ndim else []
    if isinstance(batch, Mapping | list | tuple):
        parts = batch.values() if isinstance(batch, Mapping) else batch
        return [tensor for part in parts for tensor in tensors_of(part)]
    return tensors_of(vars(batch)) if hasattr(batch, "__dict__") and not callable(batch) else []


def labels_of(batch: Any) -> Any:
    """Return the second part of a batch, if it has one of the usual forms."""
    with suppress(InputError, IndexError):
        return as_tuple(batch)[1]


def condition_of(batch: Any) -> Tensor | None:
    """Return a batch's conditions as (rows, conditions), if it has any."""
    if not isinstance(batch, Mapping) or (values := batch.get(CONDITION)) is None:
        return None
    if not isinstance(values, Tensor):
        raise InputError(f"A batch's condition must be a tensor of numbers, not a {type(values).__name__}.")
    return values[:, None] if values.ndim == 1 else values


def given_beside(batch: Any, schema: Schema) -> dict[str, Tensor]:
    """Return what a model's methods take beside a batch's rows."""
    if schema.conditions and condition_of(batch) is None:
        raise InputError("This model is conditional; give batches as {'x': rows, 'condition': conditions}.")
    return {CONDITION: batch[CONDITION]} if schema.conditions else {}


def _entry(batch: Mapping[Any, Any], usual: tuple[str, ...], of_that_shape: list[Any]) -> Any:
    keys = [key for key in usual if key in batch][:1] or of_that_shape
    return batch[keys[0]] if len(keys) == 1 else None
