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


def spell_time(time: object) -> str:
    """Write a time as text, and midnight as a plain date."""
    return str(time).removesuffix(" 00:00:00")
