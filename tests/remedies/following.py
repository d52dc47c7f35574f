r"""A row is an attempt, the words with which its message names a remedy, and each way to follow those words.

An attempt is a command line, or a `partial` for a call in Python. A remedy changes it:

    "data.decimal=comma"   sets an option, or replaces it; \1 stands for a group of the words
    "-data.sheet"          leaves an option out
    {"X": clean}           replaces arguments of a call
    a callable             is another call altogether
"""

import re
import shlex
from functools import partial

import pytest


def rows(*table):
    return pytest.mark.parametrize("row", table, ids=[re.sub(r"\W+", "_", row[1])[:60].strip("_") for row in table])


class _BareWords(dict):
    """A message writes `likelihood=auto` and `ard=false` for both faces, and Python's user adds the quotes."""

    def __missing__(self, word):
        return {"true": True, "false": False, "dict": dict}.get(word, word)


def changed_call(call, remedy, match):
    if callable(remedy):
        return remedy
    options = dict(call.keywords)
    if isinstance(remedy, dict):
        options |= remedy
    elif remedy.startswith("-"):
        for name in match.expand(remedy).split():
            del options[name[1:]]
    else:
        options |= eval(f"dict({match.expand(remedy)})", {}, _BareWords())
    return partial(call.func, *call.args, **options)


def changed_line(line, remedy, match):
    command, *overrides = shlex.split(line)
    by_key = {override.partition("=")[0]: override for override in overrides}
    for word in shlex.split(match.expand(remedy)):
        if word.startswith("-"):
            del by_key[word[1:]]
        else:
            by_key[word.partition("=")[0]] = word
    return shlex.join([command, *by_key.values()])
