"""From the columns that the user named, and the cells of all, to a schema."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from lvm_lightning.data.columns.choice import choose_columns, choose_inputs
from lvm_lightning.data.columns.conditions import choose_conditions
from lvm_lightning.data.columns.encoding import rows_of
from lvm_lightning.data.columns.new_rows import conventions_of
from lvm_lightning.data.columns.targets import with_targets
from lvm_lightning.data.files.header import UNNAMED
from lvm_lightning.data.files.options import ReadOptions
from lvm_lightning.data.files.table import ColumnType, Table
from lvm_lightning.data.schema import Column, Needs, Schema, Timing
from lvm_lightning.errors import InputError

_WHY_ASIDE = {
    "id": "the id",
    "label": "the label, which is never fitted",
    "target": "the target, which this model does not use",
    "noise_std": "the target's known noise, which this model does not use",
    "time": "the time, which is copied into results",
    "group": "the group, whose rows stay on one side of a split",
}


@dataclass
class Roles:
    """The options that name columns."""

    single: Mapping[str, str]  # the id, label, target and so on
    types: Mapping[ColumnType, list[str]]
    columns: list[str] | None
    drop: list[str]
    conditions: list[str] = field(default_factory=list)
    orders: Mapping[str, list[Any]] = field(default_factory=dict)  # of ordinal columns
    more_targets: list[str] = field(default_factory=list)  # after the one in `single`
    all_ordinal: bool = False
    factors: list[str] = field(default_factory=list)


class Assignment:
    """What each column of one table is for, given the options and the model."""

    def __init__(self, cells: Table, asked: Roles, needs: Needs) -> None:
        def find(option: str, names: list[str] | None) -> list[str]:
            return list(dict.fromkeys(cells.find(name, f"data.{option}") for name in names or ()))

        self.needs, self.roles = needs, {role: cells.find(name, f"data.{role}") for role, name in asked.single.items()}
        self.chosen = find("columns", asked.columns)
        self.types = {name: kind for kind, names in asked.types.items() for name in find(kind, names)}
        if asked.columns is None:
            self.aside = {name: "without a name" for j, name in enumerate(cells.frame, 1) if name == UNNAMED.format(j)}
            asked_for = {*self.types, *self.roles.values()}
            self.aside |= {name: why for name, why in cells.unmeasured().items() if name not in asked_for}
        else:
            self.aside = {name: "not in data.columns" for name in cells.frame if name not in self.chosen}
        inputs = ("time", "group") if needs.target else ()
        self.aside |= dict.fromkeys(find("drop", asked.drop), "in data.drop")
        self.aside |= {name: _WHY_ASIDE[role] for role, name in self.roles.items() if role not in inputs}
        self.factors = find("factors", asked.factors)
        self.aside |= dict.fromkeys(self.factors, "a known factor, which is never fitted")
        self.targets = find("target", [asked.single["target"], *asked.more_targets]) if "target" in self.roles else []
        if len(self.targets) > 1 and not needs.several_targets:
            raise InputError(f"data.target names {len(self.targets)} columns, and only gp takes several; name one.")
        self.aside |= dict.fromkeys(self.targets[1:], _WHY_ASIDE["target"])
        self.conditions = find("condition", asked.conditions)
        self.aside |= dict.fromkeys(self.conditions, "a condition, which this model does not use")
        self.offered = [name for name in self.chosen or cells.frame if name not in self.aside]
        self.orders = {cells.find(name, "data.ordinal"): order for name, order in asked.orders.items()}
        if asked.all_ordinal:
            self.types |= {name: "ordinal" for name in self.offered if name not in self.types}

    def to_parse(self) -> dict[str, ColumnType | None]:
        """Return the columns whose cells must be parsed, each with the type that the user gave it, if any."""
        used = {"target": self.needs.target or self.needs.time, "noise_std": self.needs.known_noise, "time": True}
        names = *self.offered, *(name for role, name in self.roles.items() if used.get(role)), *self.targets[1:]
        # An ordinal column's cells show whether it holds numbers or text.
        types: dict[str, Any] = {n: {"ordinal": None, "positive": "real"}.get(k, k) for n, k in self.types.items()}
        return {name: types.get(name) for name in (*names, *self.conditions * self.needs.conditions)}

    @property
    def units(self) -> list[str]:
        """The columns whose equal values keep rows on one side of a split."""
        return [self.roles[role] for role in ("id", "group") if role in self.roles]

    def described_conditions(self, values: Table, rows: Any) -> tuple[Column, ...]:
        if not (self.conditions and self.needs.conditions):
            return ()
        return choose_conditions(values, self.conditions, self.types, rows if self.needs.infers else None)[0]

    def encode(self, values: Table, options: ReadOptions) -> tuple[Schema, Tensor]:
        """Return the schema of the parsed table, without its scales, and all its rows."""
        roles, needs, values.orders = self.roles, self.needs, self.orders
        timing = Timing(roles.get("time"), roles.get("group"), any_times=needs.any_times) if needs.time else None
        if timing and "target" in roles:
            schema = choose_columns(values, [roles["target"]], self.types, [roles["target"]], needs)
            regressors, unusable = choose_inputs(values, self.offered, self.types, self.chosen, needs.infers)
            schema, timing = replace(schema, skipped=unusable), replace(timing, inputs=regressors)
        else:
            schema = choose_columns(values, self.offered, self.types, self.chosen, needs)
        rows = rows_of(values, schema)
        if needs.target:
            noise_std = roles.get("noise_std") if needs.known_noise else None
            added = replace(values, frame=values.frame[[*self.targets, *filter(None, [noise_std])]])
            schema, rows = with_targets(schema, rows, added, needs, noise_std, self.types)
        in_use = [*schema.value_names, *(roles.get(role) for role in ("time", "group") if needs.time)]
        schema = replace(schema, conditions=self.described_conditions(values, rows.numpy()))
        in_use += [column.name for column in schema.conditions]
        skipped = {name: why for name, why in self.aside.items() if name not in in_use} | schema.skipped
        keys = tuple(roles[role] for role in ("id", "group", "time") if role in roles)
        reading: dict[str, Any] = {"missing": options.missing, "conventions": conventions_of(values, options)}
        reading |= {"factors": self.factors} if self.factors else {}
        return replace(schema, timing=timing, skipped=skipped, keys=keys, reading=reading), rows
