"""An option is described once, in the Parameters section of one class. Other classes that take it get a copy."""

import inspect
import re
from collections.abc import Iterable, Mapping

_PARAMETERS = re.compile(r"^Parameters\n-+\n((?:\w+(?: : .*)?\n(?:    .*\n)+)+)\n?", re.MULTILINE)
_ENTRY = re.compile(r"^(\w+)( : .*)?\n((?:    .*\n)+)", re.MULTILINE)
_HEADING = re.compile(r"^\w[\w ]*\n-+\n|\Z", re.MULTILINE)


def complete_parameters(cls: type, sources: Iterable[type] = (), renamed: Mapping[str, str] | None = None) -> None:
    """Give the docstring of `cls` an entry, with its default, for each argument that it or a source describes.

    The sources are its ancestors and those given. `renamed` maps an argument's name to the one that they use.
    """
    text, renamed = inspect.cleandoc(cls.__doc__ or "") + "\n", renamed or {}
    described: dict[str, tuple[str, str]] = {}
    for source in (ancestor for each in (cls, *sources) for ancestor in each.__mro__):
        if source.__module__.startswith(f"{__package__}."):
            section = _PARAMETERS.search(inspect.cleandoc(source.__doc__ or "") + "\n")
            for name, kind, meaning in _ENTRY.findall(section[1] if section else ""):
                described.setdefault(name, (kind.partition(", default=")[0], meaning))
    entries = ""
    for name, argument in inspect.signature(cls).parameters.items():
        if found := described.get(name) or described.get(renamed.get(name, "")):
            default = "" if argument.default is argument.empty else f", default={argument.default!r}"
            entries += f"{name}{found[0] or ' : object'}{default}\n{found[1]}"
    for ours, theirs in renamed.items():
        entries = entries.replace(f"`{theirs}`", f"`{ours}`")
    # A user's class is left alone: its own section may be in a form that we would not copy whole.
    if cls.__doc__ and entries and cls.__module__.startswith(f"{__package__}."):
        text = _PARAMETERS.sub("", text)
        at = next(_HEADING.finditer(text)).start()
        cls.__doc__ = f"{text[:at].rstrip()}\n\nParameters\n----------\n{entries}\n{text[at:]}".rstrip()
