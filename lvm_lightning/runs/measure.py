"""What a run's log-likelihood is a density or a probability of. Only scores of one measure can be ranked."""

from typing import Any

from lvm_lightning._docstrings import is_ours
from lvm_lightning.data.schema import Schema
from lvm_lightning.errors import InputError


def declared_measure(module: Any, schema: Schema) -> str | None:
    """Return the measure that a model declares, completed with its targets and conditions as a built-in model's is."""
    if (measure := module.log_likelihood_measure) is None:
        return None
    if not isinstance(measure, str) or not measure.strip():
        raise InputError(
            f"{module.name}.log_likelihood_measure cannot be {measure!r}; set it to text, such as 'density' or "
            "'probability'."
        )
    targets, given = (", ".join(sorted(c.name for c in columns)) for columns in (schema.targets, schema.conditions))
    measure = measure.strip()
    if targets and not measure.endswith(f" of {targets}"):
        measure += f" of {targets}"
    if given and not measure.endswith(f", given {given}"):
        measure += f", given {given}"
    return measure


def measure_is_known(module: Any) -> bool:
    """Say whether the model declares its measure, or is scored by a built-in model's own code."""
    scorer = next((cls for cls in type(module).__mro__ if "log_likelihood" in vars(cls)), None)
    return module.log_likelihood_measure is not None or scorer is None or is_ours(scorer)
