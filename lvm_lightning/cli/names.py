"""Names and levels as they were typed. Hydra would read the column 1.10 as the number 1.1, and 1e3 as 1000.0."""

import sys
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

from hydra.core.override_parser.overrides_visitor import HydraErrorListener
from hydra.errors import HydraException
from hydra.grammar.gen.OverrideLexer import CommonTokenStream, InputStream, OverrideLexer  # type: ignore[attr-defined]
from hydra.grammar.gen.OverrideParser import OverrideParser

Key = tuple[str, ...]

_COLUMNS = ("columns", "drop", "id", "label", "target", "noise_std", "condition", "time", "group")
_TYPES = ("real", "categorical", "count", "date", "positive", "ordinal")
_READING = ("missing", "sheet", "path", "test_path", "row_table", "root")
# Everything in these options is text, and so are the keys of their dictionaries.
_OF_TEXT = {
    *(("data", name) for name in (*_COLUMNS, *_TYPES, *_READING)),
    *(("model", name) for name in ("pattern", "views")),
    *((name,) for name in ("condition", "objective", "checkpoint", "ckpt_path", "config", "input", "mask")),
    *((name,) for name in ("space", "experiments")),
    ("hydra", "run", "dir"),
    ("hydra", "sweep", "dir"),
}
KEYED_BY_NAMES = _OF_TEXT | {("constraints",)}
_TAKE_TEXT = ("choice", "shuffle", "str")  # of Hydra's functions; the others compute with numbers


def keeping_names(main: Callable[[], Any]) -> Callable[[], Any]:
    """Wrap a Hydra program, so that its jobs and their stored configs all get the names as they were typed."""

    @wraps(main)
    def run() -> Any:
        typed = sys.argv
        sys.argv = [*typed[:1], *map(as_typed, typed[1:])]
        try:
            return main()
        finally:
            sys.argv = typed

    return run


def as_typed(override: str) -> str:
    """Return an override in which each name that Hydra would respell is marked as text."""
    if (tree := _parsed(override)) is None or tree.value() is None:
        return override
    key = tuple(tree.key().getText().split("."))
    for token, text in reversed(list(_replacements(tree.value(), key))):
        override = override[: token.start] + text + override[token.stop + 1 :]
    return override


def with_plain_keys(node: Any, key: Key = ()) -> Any:
    """Return settings in which the names that are keys are text, without the mark that `as_typed` gave them."""
    if not isinstance(node, dict):
        return node
    if key in KEYED_BY_NAMES:
        return {str(name).removesuffix(" "): value for name, value in node.items()}
    return {name: with_plain_keys(value, (*key, name)) for name, value in node.items()}


def holds_text(key: Key) -> bool:
    return any(key[:length] in _OF_TEXT for length in (1, 2, 3))


def _parsed(override: str) -> Any:
    """Return Hydra's own parse tree, or None for a flag or a mistake, which Hydra will report."""
    lexer = OverrideLexer(InputStream(override))
    parser = OverrideParser(CommonTokenStream(lexer))
    for reader in (lexer, parser):
        reader.removeErrorListeners()
        reader.addErrorListener(HydraErrorListener())
    try:
        return parser.override()
    except HydraException:
        return None


def _replacements(node: Any, key: Key, is_in_list: bool = False) -> Iterator[tuple[Any, str]]:
    """Yield the tokens to replace below a node of the tree, from left to right, each with its new text."""
    if isinstance(node, OverrideParser.DictKeyValuePairContext):
        if key in KEYED_BY_NAMES and (token := _respelled(node.dictKey())):
            yield token, token.text + "\\ "  # a key cannot be quoted, but an escaped space makes it text
        yield from _replacements(node.element(), (*key, node.dictKey().getText().strip()))
    elif isinstance(node, OverrideParser.PrimitiveContext):
        if (token := _respelled(node)) and _is_text(key, token, is_in_list):
            yield token, f'"{token.text}"'
    elif not isinstance(node, OverrideParser.FunctionContext) or node.ID().getText() in _TAKE_TEXT:
        is_in_list |= isinstance(node, OverrideParser.ListContainerContext)
        for child in getattr(node, "children", None) or ():
            yield from _replacements(child, key, is_in_list)


def _respelled(node: Any) -> Any:
    """Return a primitive's token, if Hydra would turn it into a value that does not give its spelling back."""
    tokens = [child.symbol for child in node.children if child.symbol.type != OverrideParser.WS]
    if len(tokens) != 1:
        return None
    (token,) = tokens
    if token.type == OverrideParser.INT:
        return None if str(int(token.text)) == token.text else token
    if token.type == OverrideParser.FLOAT:
        return None if str(float(token.text)) == token.text and token.text[-1].isdigit() else token
    return token if token.type in (OverrideParser.BOOL, OverrideParser.NULL) else None


def _is_text(key: Key, token: Any, is_in_list: bool) -> bool:
    """Outside a list, null unsets an option, and data.ordinal=true means all columns."""
    if not holds_text(key):
        return False
    if is_in_list:
        return True
    if token.type == OverrideParser.NULL:
        return key[0] == "condition" and len(key) > 1
    return not (token.type == OverrideParser.BOOL and key == ("data", "ordinal"))
