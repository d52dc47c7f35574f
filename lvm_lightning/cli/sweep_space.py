"""Hydra's sweep syntax as a space to search."""

from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override

from lvm_lightning.bayesopt.space import Categorical, Dimension, Integer, Real
from lvm_lightning.cli.names import as_typed
from lvm_lightning.errors import InputError


def fixed_and_searched(arguments: list[str], loader: ConfigLoader) -> tuple[list[str], dict[str, Dimension]]:
    """Divide overrides into fixed and searched ones. A choice stays as it was typed, and the later of two counts."""
    latest = {o.key_or_group: o for o in OverridesParser.create(loader).parse_overrides(list(map(as_typed, arguments)))}
    fixed, space = [], {}
    for override in latest.values():
        if not override.is_sweep_override():
            fixed.append(str(override.input_line))
            continue
        try:
            space[override.get_key_element()] = _dimension(override)
        except InputError as error:
            raise InputError(f"{override.input_line}: {error}") from None
    if not space:
        raise InputError("There is nothing to tune; give an override such as 'model.latent_dim=range(2,32)'.")
    return fixed, space


def _dimension(override: Override) -> Dimension:
    sweep: Any = override.value()
    tags: set[str] = getattr(sweep, "tags", set())
    if unknown := tags - {"log"}:
        raise InputError(f"{min(unknown)} is no tag of this sweeper; it knows only log.")
    if override.is_interval_sweep():
        kind = Integer if isinstance(sweep.start, int) and isinstance(sweep.end, int) else Real
        return kind(sweep.start, sweep.end, log="log" in tags)
    if override.is_range_sweep() and len(values := sorted(sweep.range())) > 1:
        kind = Integer if isinstance(values[0], int) else Real
        return kind(values[0], values[-1], log="log" in tags, step=abs(sweep.step))
    return Categorical(list(override.sweep_string_iterator()))
