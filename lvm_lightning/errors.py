"""Errors whose message is meant for the user: the command line prints them without a traceback."""

import re

__all__ = ["DivergedError", "InputError", "LVMError"]

_LONGEST_MESSAGE, _LONGEST_VALUE = 1000, 80  # characters
_GAP = " ... "
_QUOTATION = re.compile(r"""(?<!\w)(['"])(?:\\.|(?!\1)[^\\\n])*+\1""")


class LVMError(Exception):
    """Base of the errors that name their cause and its remedy. No input makes a message exceed 1,000 characters."""

    def __str__(self) -> str:
        """A message that is too long loses the middle of what it quotes, and then, if it must, its own middle."""
        message = super().__str__()
        if len(message) > _LONGEST_MESSAGE:
            message = _QUOTATION.sub(lambda quotation: shortened(quotation[0]), message)
        return shortened(message, _LONGEST_MESSAGE)


class InputError(LVMError, ValueError):
    """A file, a value or an option cannot be used as given."""


class DivergedError(LVMError, ArithmeticError):
    """Training reached NaN or infinity."""


def shortened(text: str, most: int = _LONGEST_VALUE) -> str:
    """Cut the middle out of a text of more than `most` characters. A message has its cause first, its remedy last."""
    if len(text) <= most:
        return text
    end = most // 3
    return text[: most - end - len(_GAP)] + _GAP + text[-end:]


def brief(value: object) -> str:
    """Return a value's repr as one short line, even if it is an array or a network."""
    return shortened(re.sub(r"\n\s*", " ", repr(value)))
