"""Multiple imputation: completed tables that differ as much as the gaps and the parameters are uncertain.

A model gives `_draw_gaps(rows)`. It may also state that it `_draws_its_parameters` there, or that it `_refits` quickly
enough for a bootstrap, with `_chosen_options()` held. Unless it denies that it `_has_few_factors`, its draws would
flatten the relations that those do not hold, and are redrawn by chained equations.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lvm_lightning._docstrings import is_ours
from lvm_lightning.core.numerics import chained
from lvm_lightning.core.training.fit import fit
from lvm_lightning.core.training.global_state import seeded
from lvm_lightning.core.training.storage import options_of
from lvm_lightning.data.columns.encoding import possible
from lvm_lightning.data.schema import Schema, Support
from lvm_lightning.data.splits.parts import Part, Splits
from lvm_lightning.errors import InputError

_MOST_COORDINATES = 200  # of chained equations, whose cost grows with their cube


@dataclass
class Completed:
    """One completed table. It stands in for the model in `tasks.impute`."""

    schema: Schema
    rows: Tensor

    def impute(self, x: Any, condition: Any = None) -> tuple[Tensor, Tensor]:
        return self.rows, torch.zeros_like(self.rows)


def _can_refit(module: Any) -> bool:
    return getattr(module, "_refits", False) and is_ours(type(module))


def caveat(module: Any, rows: Any) -> str | None:
    """Say what a model's draws for these rows leave out, if anything."""
    if _can_refit(module) or getattr(module, "_draws_its_parameters", False) or _chains_all(module, rows):
        return None
    return (
        f"The draws of {module.name} take its parameters as known, so pooled standard errors are too small where the "
        "training rows are few."
    )


def completions(module: Any, rows: Any, count: int, seed: int | None) -> Iterator[Completed]:
    """Draw the gaps from the model. Where the rows are enough, redraw them to keep the relations that it lacks."""
    if (module.schema.is_image and not module.schema.timing) or not hasattr(module, "_draw_gaps"):
        raise InputError("draws needs a table, and a model that can draw a row's gaps jointly; leave it out.")
    with seeded(seed, torch.device("cpu")):
        seeds = torch.randint(2**31, (count, 2)).tolist()
    predictions = {j: _predicted(module, rows, j) for j in _chained_columns(module, rows)}
    refits = _can_refit(module) and not _chains_all(module, rows)
    for of_fit, of_gaps in seeds:
        model = _refitted(module, rows, of_fit) if refits else module
        with seeded(of_gaps, module.device), torch.no_grad():
            drawn = model._draw_gaps(rows)
        yield Completed(module.schema, _redrawn(module, rows, drawn, predictions, of_gaps) if predictions else drawn)


def _variables(schema: Schema) -> list[chained.Variable]:
    """Describe the columns, then any conditions. An ordered answer counts as its position."""
    return [
        chained.Variable(
            len(column.categories) * (column.kind != "ordinal"),
            column.kind not in ("real", "date") or _is_restricted(column.support or Support()),
            column.log_range,
        )
        for column in (*schema.columns, *schema.conditions)
    ]


def _is_restricted(support: Support) -> bool:
    return support.low > -inf or support.high < inf


def _chained_columns(module: Any, rows: Any) -> list[int]:
    """Return the columns with gaps that are observed often enough to be regressed on all others."""
    if not (module.schema.inferred and getattr(module, "_has_few_factors", True)):
        return []
    variables, seen = _variables(module.schema), (~rows.isnan()).sum(0).tolist()
    if (width := sum(variable.width for variable in variables)) > _MOST_COORDINATES:
        return []
    return [j for j, count in enumerate(seen) if variables[j].width and 3 * width + 10 <= count < len(rows)]


def _chains_all(module: Any, rows: Any) -> bool:
    columns = _chained_columns(module, rows)
    return bool(columns) and len(columns) == int(rows.isnan().any(0).sum())


@torch.no_grad()
def _predicted(module: Any, rows: Tensor, column: int) -> np.ndarray:
    """Return the model's value of a column from each row's other cells."""
    hidden = rows.double().index_fill(1, torch.tensor([column]), torch.nan)
    guess = module.reconstruct(hidden) if hasattr(module, "reconstruct") else module.impute(hidden)[0]
    return guess[:, column].double().cpu().numpy()


def _redrawn(module: Any, rows: Tensor, drawn: Tensor, predictions: dict[int, np.ndarray], seed: int) -> Tensor:
    conditions = [module._condition.cpu()] if module.schema.conditions else []
    start = torch.cat([possible(module.schema, drawn.cpu()).where(rows.isnan(), rows).double(), *conditions], 1)
    variables, generator = _variables(module.schema), np.random.default_rng(seed)
    table = chained.redrawn(start.numpy(), rows.isnan().numpy(), variables, predictions, generator)
    return torch.from_numpy(table[:, : rows.shape[1]])


def _refitted(module: Any, rows: Tensor, seed: int) -> Any:
    """Fit anew to as many rows as the model had, drawn from itself: the parametric bootstrap.

    Where `rows` are enough to be the training table, the drawn ones keep their gaps and their complete columns, on
    which the gaps may depend.
    """
    size, options = module._fitted_with.get("rows", len(rows)), options_of(module)
    with seeded(seed, module.device):
        if len(rows) < size:
            drawn = module.sample(size).cpu()
        else:
            given = rows[torch.randperm(len(rows))[:size]].double()
            is_gappy = given.isnan().any(0)
            drawn = module._draw_gaps(given.masked_fill(is_gappy, torch.nan)).cpu()
            drawn = drawn.where(is_gappy & ~given.isnan(), given)
    again, train = (
        type(module)(**options | getattr(module, "_chosen_options", dict)()),
        Part(drawn[~drawn.isnan().all(1)]),
    )
    fit(again, Splits("The rows drawn from the model", module.schema, {"train": train}), seed=seed, review=False)
    return again
