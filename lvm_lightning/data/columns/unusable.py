"""Data options that a model, or a kind of file, has no use for. Each is refused, so that none is ignored."""

from collections.abc import Mapping

from lvm_lightning.data.columns.choice import EMPTY
from lvm_lightning.data.files.table import ColumnType, Table
from lvm_lightning.data.schema import Needs, Schema
from lvm_lightning.errors import InputError

UNUSABLE_CONDITION = "data.condition applies only to vae; leave it out."


def refuse(problems: list[str], needs: Needs) -> None:
    """A fit from before such options were refused can still be resumed with them."""
    if problems and needs.infers:
        raise InputError(problems[0])


def unusable_roles(roles: Mapping[str, str], needs: Needs) -> list[str]:
    uses = {
        "target": (needs.target or needs.time, "models that predict, and kalman"),
        "noise_std": (needs.known_noise, "gp"),
    }
    return [
        f"data.{role} applies only to {models}; leave it out. To keep {roles[role]!r} out of this model, name it in "
        "data.drop instead."
        for role, (is_used, models) in uses.items()
        if role in roles and not is_used
    ]


def unusable_types(table: Table, types: Mapping[str, ColumnType], schema: Schema, needs: Needs) -> list[str]:
    """A type is used where the column is modelled as that type, or is a constant or a key."""
    inputs = schema.input_columns if schema.target else schema.timing.inputs if schema.timing else ()
    kinds = {column.name: column.kind for column in (*schema.columns, *inputs, *schema.conditions)}
    given = {column.name for column in (*inputs, *schema.conditions)}
    classes = {target.name for target in schema.targets if target.categories}
    problems = []
    for name, asked in types.items():
        option = table.type_option(name, asked)
        if name in schema.skipped and name not in schema.keys:
            if schema.skipped[name] != EMPTY:
                problems.append(f"{option} cannot be used: that column is {schema.skipped[name]}. Leave the type out.")
        elif asked == "ordinal" and kinds.get(name, asked) != asked:
            problems.append(f"{option} applies only to the columns that fa, vae and the mixtures model; leave it out.")
        elif asked in ("positive", "count") and name in given | classes:
            problems.append(f"{option} does not apply to an input, a condition or a class; leave it out.")
        elif (
            schema.targets and name not in given and asked in ("categorical", "date") and name in kinds.keys() - classes
        ):
            problems.append(f"{option} does not apply to a regression's target; leave it out.")
    return problems
