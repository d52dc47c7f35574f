"""Multiple imputation: completed tables that differ as much as the gaps and the parameters are uncertain."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lvm_lightning._docstrings import is_ours
from lvm_lightning.data.schema import Schema
from lvm_lightning.data.splits.parts import Part, Splits
from lvm_lightning.errors import InputError
from lvm_lightning.training.fit import fit
from lvm_lightning.training.global_state import seeded


@dataclass
class Completed:
    """One completed table. It stands in for the model in `tasks.impute`."""

    schema: Schema
    rows: Tensor

    def impute(self, x: Any, condition: Any = None) -> tuple[Tensor, Tensor]:
        return self.rows, torch.zeros_like(self.rows)


def _can_refit(module: Any) -> bool:
    return getattr(module, "_refits", False) and is_ours(type(module))


def caveat(module: Any) -> str | None:
    """Say what a model's draws leave out, if anything."""
    if _can_refit(module):
        return None
    return (
        f"The draws of {module.name} take its parameters as known, so pooled standard errors are too small where the "
        "training rows are few. Those of ppca, fa, bayesian_pca and the mixtures include that uncertainty."
    )


def completions(module: Any, rows: Any, count: int, seed: int | None) -> Iterator[Completed]:
    if module.schema.is_image or not hasattr(module, "_draw_gaps"):
        raise InputError("draws needs a table, and a model that can draw a row's gaps jointly; leave it out.")
    with seeded(seed, torch.device("cpu")):
        seeds = torch.randint(2**31, (count, 2)).tolist()
    for of_fit, of_gaps in seeds:
        model = _refitted(module, rows, of_fit) if _can_refit(module) else module
        with seeded(of_gaps, module.device), torch.no_grad():
            drawn = model._draw_gaps(rows)
        yield Completed(module.schema, drawn)


def _refitted(module: Any, rows: Tensor, seed: int) -> Any:
    """Fit anew to as many rows as the model had, drawn from itself: the parametric bootstrap.

    Where `rows` are enough to be the training table, the drawn ones keep their gaps and their complete columns, on
    which the gaps may depend.
    """
    size, options = module._fitted_with.get("rows", len(rows)), module._options()
    with seeded(seed, module.device):
        if len(rows) < size:
            drawn = module.sample(size).cpu()
        else:
            given = rows[torch.randperm(len(rows))[:size]].double()
            is_gappy = given.isnan().any(0)
            drawn = module._draw_gaps(given.masked_fill(is_gappy, torch.nan)).cpu()
            drawn = drawn.where(is_gappy & ~given.isnan(), given)
    again, train = type(module)(**options | module._chosen_options()), Part(drawn[~drawn.isnan().all(1)])
    fit(again, Splits("The rows drawn from the model", module.schema, {"train": train}), seed=seed, review=False)
    return again
