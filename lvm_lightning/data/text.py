"""Names are compared and listed here in the way that people read them."""

import unicodedata


def tidy(text: str) -> str:
    """Remove the differences between texts that nobody can see."""
    return unicodedata.normalize("NFC", text).strip().strip("\0\ufeff\u200b")


def fold(text: str) -> str:
    """Return a key that is equal for two spellings of one name. The apostrophe is our own escape for formulas."""
    return " ".join(unicodedata.normalize("NFKC", tidy(text)).casefold().split()).lstrip("'").rstrip(".")


def listed(names: list[str], most: int = 12, separator: str = ", ") -> str:
    return separator.join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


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
