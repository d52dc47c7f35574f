"""Data options that a model, or a kind of file, has no use for. The run goes on without them, and says so."""

from collections.abc import Mapping

from lvm_lightning.data.files.table import ColumnType, Table
from lvm_lightning.data.schema import Needs, Schema

UNUSED_CONDITION = "data.condition is not used: it applies only to vae."


def unused_roles(roles: Mapping[str, str], needs: Needs) -> list[str]:
    in_time = needs.time or needs.target  # to a model that predicts, they are inputs
    uses = {
        "target": (needs.target or needs.time, "models that predict, and kalman"),
        "noise_std": (needs.known_noise, "gp"),
        "time": (in_time, "kalman, and as an input to models that predict"),
        "group": (in_time, "kalman, and as an input to models that predict"),
        "label": (needs.labels, "models that list or plot their rows"),
    }
    return [
        f"data.{role}={roles[role]} is not used, and that column is left out: it applies only to {models}."
        for role, (is_used, models) in uses.items()
        if role in roles and not is_used
    ]


def unused_types(table: Table, types: Mapping[str, ColumnType], schema: Schema, needs: Needs) -> list[str]:
    """A type is used where the column is modelled as that type, or is a constant or a key."""
    inputs = schema.timing.inputs if schema.timing else ()
    kinds = {column.name: column.kind for column in (*schema.columns, *inputs, *schema.conditions)}
    counted = [column.name for column in schema.columns if needs.counts or (needs.categories and not needs.target)]
    counted += [target.name for target in schema.targets if target.kind == "count"]
    warnings = []
    for name, asked in types.items():
        if name in schema.skipped and name not in schema.keys:
            warnings.append(f"{table.type_option(name, asked)} is not used: that column is {schema.skipped[name]}.")
        elif asked == "positive" and (needs.target or needs.time):
            other = "structure=auto chooses logarithms" if needs.time else "see target_transform"
            warnings.append(f"{table.type_option(name, asked)} is not used by this model; {other}.")
        elif asked == "ordinal" and kinds.get(name, asked) != asked:
            warnings.append(
                f"{table.type_option(name, asked)} is not used: it applies only to fa, vae and the mixtures."
            )
        elif name in kinds and asked == "count" and name not in counted:
            how = "as plain numbers" + " unless categories=true" * needs.classes
            warnings.append(f"{table.type_option(name, asked)} is not used: this model takes counts {how}.")
    return warnings
