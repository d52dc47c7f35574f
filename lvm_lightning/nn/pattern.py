"""A confirmatory pattern: which columns load on which named factor."""

from collections.abc import Mapping

import torch
from torch import Tensor

from lvm_lightning.data.schema import Schema
from lvm_lightning.data.text import fold, listed
from lvm_lightning.errors import InputError
from lvm_lightning.functional.confirmatory import undetermined_factors


def mask_of(pattern: Mapping[str, list[str]], schema: Schema) -> Tensor:
    """Return 1 where a loading is free, as (columns, factors)."""
    names, mask = schema.value_names, torch.zeros(schema.width, len(pattern), dtype=torch.float64)
    for j, (factor, columns) in enumerate(pattern.items()):
        places = [_place(column, names, factor) for column in columns]
        if len(set(places)) < len(places):
            raise InputError(f"pattern names a column twice for {factor!r}; name each once.")
        mask[places, j] = 1
    if (left_out := mask.sum(1) == 0).any():
        raise InputError(f"pattern gives no factor to {schema.quoted(left_out)}; add them, or leave those columns out.")
    return mask


def _place(column: str, names: list[str], factor: str) -> int:
    alike = [names.index(column)] if column in names else [j for j, n in enumerate(names) if fold(n) == fold(column)]
    if len(alike) != 1:
        raise InputError(
            f"pattern gives {factor!r} the column {column!r}, which is absent, constant or not of numbers. The "
            f"columns that can be modelled are {listed(names, 30)}."
        )
    return alike[0]


def require_identified(mask: Tensor, factors: list[str]) -> None:
    if not (loose := undetermined_factors(mask)):
        return
    (width, count), sizes = mask.shape, mask.sum(0).long().tolist()
    wanted, known = int(mask.sum()) + count * (count - 1) // 2, width * (width - 1) // 2
    if single := [repr(factors[j]) for j in loose if sizes[j] == 1]:
        why = f"{listed(single)} has one column, whose own noise cannot be told from the factor; give it more"
    elif wanted > known:
        why = f"it has {wanted} loadings and correlations to fit from {known} covariance(s); add columns, or free fewer"
    else:
        names = listed([repr(factors[j]) for j in loose])
        why = f"other loadings on {names} would fit any data as well; give each of them columns that it alone has"
    raise InputError(f"The pattern is not identified: {why}.")
