"""From the columns that the user named, and the cells of all, to a schema."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from lvm_lightning.data.columns import choose_columns
from lvm_lightning.data.header import UNNAMED
from lvm_lightning.data.regressors import choose_inputs
from lvm_lightning.data.rows import conventions_of
from lvm_lightning.data.schema import Schema, Timing
from lvm_lightning.data.splits import Needs
from lvm_lightning.data.table import ColumnType, ReadOptions, Table
from lvm_lightning.data.targets import require_inputs, with_target
from lvm_lightning.data.unused import unused_roles, unused_types
from lvm_lightning.data.values import typed

_WHY_ASIDE = {
    "id": "the id",
    "label": "the label, which only colours plots",
    "target": "the target, which this model does not use",
    "noise_std": "the target's known noise, which this model does not use",
    "time": "the time, which this model does not use",
    "group": "the group, which this model does not use",
}


@dataclass
class Roles:
    """The options that name columns, as they were typed."""

    single: Mapping[str, str]  # id, label, target, ...
    types: Mapping[ColumnType, list[str]]
    columns: list[str] | None
    drop: list[str]

    def found_in(self, cells: Table) -> dict[str, str]:
        return {role: cells.find(name, f"data.{role}") for role, name in self.single.items()}


def understand(
    cells: Table, asked: Roles, needs: Needs, options: ReadOptions
) -> tuple[Table, Schema, Tensor, list[str]]:
    """The cells typed, their schema, yet unscaled, their rows, and warnings of options that are not used."""

    def find(option: str, names: list[str] | None) -> list[str]:
        return list(dict.fromkeys(cells.find(name, f"data.{option}") for name in names or ()))

    roles, chosen = asked.found_in(cells), find("columns", asked.columns)
    types = {name: kind for kind, names in asked.types.items() for name in find(kind, names)}
    if asked.columns is None:
        aside = {name: "without a name" for j, name in enumerate(cells.frame, 1) if name == UNNAMED.format(j)}
    else:
        aside = {name: "not in data.columns" for name in cells.frame if name not in chosen}
    inputs = ("time", "group") if needs.target else ()
    aside |= dict.fromkeys(find("drop", asked.drop), "in data.drop")
    aside |= {name: _WHY_ASIDE[role] for role, name in roles.items() if role not in inputs}
    offered = [name for name in chosen or cells.frame if name not in aside]
    used = {"target": needs.target or needs.time, "noise_std": needs.known_noise, "time": True}
    parsed = {name: types.get(name) for name in (*offered, *(roles[role] for role in roles if used.get(role)))}
    cells = typed(cells, parsed, options)

    if needs.time and "target" in roles:
        schema, rows = choose_columns(cells, [roles["target"]], types, [roles["target"]], needs)
        regressors, unusable = choose_inputs(cells, offered, types, chosen)
        schema = replace(
            schema, skipped=unusable, timing=Timing(roles.get("time"), roles.get("group"), inputs=regressors)
        )
    else:
        schema, rows = choose_columns(cells, offered, types, chosen, needs)
        schema = replace(schema, timing=Timing(roles.get("time"), roles.get("group")) if needs.time else None)
    if needs.target:
        known_noise = roles.get("noise_std") if needs.known_noise else None
        schema, rows = with_target(schema, rows, cells, roles["target"], known_noise, needs)
        require_inputs(schema, rows, cells)
    in_use = [*schema.value_names, *(roles.get(role) for role in ("time", "group") if needs.time)]
    skipped = {name: why for name, why in aside.items() if name not in in_use} | schema.skipped
    keys = tuple(roles[role] for role in ("id", "group", "time") if role in roles)
    reading = {"missing": options.missing, "conventions": conventions_of(cells, options)}
    schema = replace(schema, skipped=skipped, keys=keys, reading=reading)
    return cells, schema, rows, unused_roles(roles, needs) + unused_types(cells, types, schema, needs)


def id_notes(schema: Schema, rows: Tensor) -> list[str]:
    notes = []
    for column, top in zip(schema.inputs.columns, rows[:1000].T, strict=False):
        counts_up = len(top) > 10 and bool((top.diff() == 1).all())
        meant = column.name in schema.keys or len(schema.inputs.columns) == 1
        if column.kind == "real" and not meant and (counts_up or column.name.lower() == "id"):
            notes.append(f"{column.name!r} is fitted, but looks like an id or a time; see data.id and data.time.")
    return notes
