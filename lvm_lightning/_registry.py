"""The one way in which models, kernels, priors and sections are found by name."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from lvm_lightning.errors import InputError

Entry = TypeVar("Entry", bound=Callable[..., Any])


class Registry(dict[str, Entry]):
    """A dictionary of the classes or functions of one kind, which refuses a name that is taken."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind

    def add(self, name: str, entry: Entry) -> Entry:
        """Register `entry`. A definition that is run again, as a notebook's cell is, replaces itself with a warning."""
        if name in self:
            taken = _full_name(self[name])
            if taken != _full_name(entry):
                raise InputError(f"The {self.kind} name {name!r} belongs to {taken}; give yours another name.")
            warnings.warn(f"The {self.kind} {name!r} is defined again, and replaces the earlier one.", stacklevel=3)
        self[name] = entry
        return entry

    def named(self, name: str) -> Callable[[Entry], Entry]:
        """Return a decorator that registers what it decorates."""
        return lambda entry: self.add(name, entry)


def _full_name(entry: Callable[..., Any]) -> str:
    return f"{entry.__module__}.{entry.__qualname__}"
