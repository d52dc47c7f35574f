"""An option or attribute is described once, in the docstring of one class. Other classes that have it get a copy."""

import inspect
import re
from collections.abc import Iterable, Mapping

_SECTION = r"^{}\n-+\n((?:\w+(?: : .*)?\n(?:    .*\n)+)+)\n?"
_ENTRY = re.compile(r"^(\w+)( : .*)?\n((?:    .*\n)+)", re.MULTILINE)
_HEADING = re.compile(r"^\w[\w ]*\n-+\n|\Z", re.MULTILINE)


def entries(section: str, *classes: type) -> dict[str, tuple[str, str]]:
    """Return the type and description of each name in a NumPy-style section of these classes and their ancestors."""
    found: dict[str, tuple[str, str]] = {}
    for source in filter(is_ours, (ancestor for cls in classes for ancestor in cls.__mro__)):
        text = re.search(_SECTION.format(section), inspect.cleandoc(source.__doc__ or "") + "\n", re.MULTILINE)
        for name, kind, meaning in _ENTRY.findall(text[1] if text else ""):
            found.setdefault(name, (kind.partition(", default=")[0], meaning))
    return found


def complete_docstring(cls: type, sources: Iterable[type] = (), renamed: Mapping[str, str] = {}) -> None:
    """List every argument of `cls` with its default, and every attribute that it or an ancestor describes.

    Arguments may also be described by `sources`. `renamed` maps an argument's name to the one that they use.
    """
    if not (cls.__doc__ and is_ours(cls)):  # a user's own sections may be in a form that we would not copy whole
        return
    described, parameters = entries("Parameters", cls, *sources), ""
    arguments = inspect.signature(cls).parameters.items()
    for name, argument in sorted(arguments, key=lambda item: item[0] in ("accelerator", "random_state", "verbose")):
        if found := described.get(name) or described.get(renamed.get(name, "")):
            parameters += f"{name}{found[0]}, default={argument.default!r}\n{found[1]}"
    for ours, theirs in renamed.items():
        parameters = parameters.replace(f"`{theirs}`", f"`{ours}`")
    attributes = "".join(name + "\n".join(entry) for name, entry in entries("Attributes", cls).items())
    text = re.sub(_SECTION.format("(?:Parameters|Attributes)"), "", inspect.cleandoc(cls.__doc__) + "\n", flags=re.M)
    at, sections = next(_HEADING.finditer(text)).start(), {"Parameters": parameters, "Attributes": attributes}
    added = "".join(f"{title}\n----------\n{body}\n" for title, body in sections.items() if body)
    cls.__doc__ = f"{text[:at].rstrip()}\n\n{added}{text[at:]}".rstrip()


def is_ours(cls: object) -> bool:
    return cls.__module__.startswith(f"{__package__}.")
