"""Names are compared and listed here in the way that people read them."""

import unicodedata
from collections.abc import Collection
from fnmatch import fnmatchcase

from lvm_lightning.errors import shortened

_LONGEST_LIST = 500  # characters


def tidy(text: str) -> str:
    """Remove the differences between texts that nobody can see."""
    return unicodedata.normalize("NFC", text).strip().strip("\0\ufeff\u200b")


def fold(text: str) -> str:
    """Return a key that is equal for two spellings of one name. The apostrophe is our own escape for formulas."""
    return " ".join(unicodedata.normalize("NFKC", tidy(text)).casefold().split()).lstrip("'").rstrip(".")


def counted(number: float, noun: str) -> str:
    return f"{number:,.10g} {noun}" + ("" if number == 1 else "s")


def listed(names: list[str], most: int = 12, separator: str = ", ") -> str:
    """Join the first `most` names, or fewer if they are long, and count the others."""
    shown = [shortened(name, _LONGEST_LIST) for name in names[:most]]
    while len(separator.join(shown)) > _LONGEST_LIST:
        shown.pop()
    others = len(names) - len(shown)
    return separator.join(shown) + (f" and {others:,} more" if others else "")


class Quoting(str):
    """A note that quotes cells or ids. The terminal gets it whole, and a file that may be shared gets `shareable`."""

    shareable: str

    @classmethod
    def of(cls, whole: str, shareable: str) -> "Quoting":
        note = cls(whole)
        note.shareable = shareable
        return note


def shareable(notes: list[str]) -> list[str]:
    return [note.shareable if isinstance(note, Quoting) else note for note in notes]


def spell_time(time: object) -> str:
    """Write a time as text, and midnight as a plain date."""
    return str(time).removesuffix(" 00:00:00")


def matching(pattern: str, names: Collection[str]) -> list[str]:
    """Return the name that equals the pattern, or else those that fit it in any case, with * and ? as in a shell."""
    if pattern in names:
        return [pattern]
    return [name for name in names if fold(name) == fold(pattern) or fnmatchcase(fold(name), fold(pattern))]
