"""Kernel expressions, such as `rbf + periodic(period=365.25) * rbf`. They are parsed, and never evaluated."""

import ast
import math
from dataclasses import dataclass, field
from typing import Literal

from lvm_lightning.errors import InputError
from lvm_lightning.gp.kernels import KERNELS, Kernel

_LONGEST = 100_000
_MOST_TERMS = 50


@dataclass(frozen=True)
class Given:
    """A hyperparameter as the user wrote it: `2` is held, `about(2)` is a start, `lognormal(2, 0.5)` a prior."""

    values: tuple[float, ...]
    learned: bool = False
    prior_sd: float | None = None  # of its logarithm


@dataclass
class Term:
    kernel: type[Kernel]
    given: dict[str, Given] = field(default_factory=dict)
    columns: list[str | int] | None = None
    ard: bool | None = None


@dataclass
class Combination:
    operator: Literal["+", "*"]
    parts: list["Term | Combination"]


class _Mistake(Exception):
    pass


def parse_kernel(text: str) -> Term | Combination:
    try:
        tree = _tree(text)
        if sum(isinstance(node, ast.BinOp) for node in ast.walk(tree)) >= _MOST_TERMS:
            raise _Mistake(f"it has more than {_MOST_TERMS} terms")
        return _expression(tree)
    except _Mistake as mistake:
        raise InputError(f"kernel cannot be {text[:200]!r}: {mistake}.") from None


def parse_value(option: str, value: float | str) -> Given:
    try:
        return Given((value,)) if not isinstance(value, str) else _given(_tree(value))
    except _Mistake as mistake:
        raise InputError(f"{option} cannot be {value!r}: {mistake}.") from None


def hyperparameters(kernel: type[Kernel]) -> list[str]:
    """Name a kernel's hyperparameters: the variance, any that is in the inputs' units, then those without a unit."""
    in_units = ["period" if "lengthscale" in kernel.starts else "lengthscale"] if kernel._reads_inputs else []
    return ["variance", *in_units, *kernel.starts]


def _tree(text: str) -> ast.expr:
    try:
        if len(text) <= _LONGEST:
            return ast.parse(f"({text.strip()}\n)", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        pass
    raise _Mistake("write it like rbf + periodic(period=12) * matern52(columns=['a b'])")


def _expression(node: ast.expr) -> Term | Combination:
    match node:
        case ast.BinOp(left, ast.Add() | ast.Mult() as sign, right):
            operator: Literal["+", "*"] = "+" if isinstance(sign, ast.Add) else "*"
            parts = map(_expression, (left, right))
            nested = (p.parts if isinstance(p, Combination) and p.operator == operator else [p] for p in parts)
            return Combination(operator, [part for own in nested for part in own])
        case ast.Constant(int() | float()):
            return Term(KERNELS["constant"], {"variance": _given(node)})
        case ast.Name(name):
            return _term(name, [])
        case ast.Call(ast.Name(name), [], keywords):
            return _term(name, keywords)
    raise _Mistake(f"{ast.unparse(node)} is no kernel; use names, + and *, with options such as rbf(lengthscale=2)")


def _term(name: str, keywords: list[ast.keyword]) -> Term:
    if name.lower() not in KERNELS:
        raise _Mistake(
            f"there is no kernel {name!r}, only {', '.join(KERNELS)}. One of your own must be defined before it is used"
        )
    term = Term(KERNELS[name.lower()])
    known = hyperparameters(term.kernel) + (["columns", "ard"] if term.kernel._reads_inputs else [])
    for keyword in keywords:
        if keyword.arg not in known:
            raise _Mistake(f"{name} has no option {keyword.arg!r}, only {', '.join(known)}")
        if [other.arg for other in keywords].count(keyword.arg) > 1:
            raise _Mistake(f"{name} has {keyword.arg} twice")
        if keyword.arg == "columns":
            term.columns = [_column(item) for item in _items(keyword.value)]
        elif keyword.arg == "ard":
            if (word := ast.unparse(keyword.value).lower()) not in ("true", "false"):
                raise _Mistake("ard is true or false")
            term.ard = word == "true"
        else:
            term.given[keyword.arg] = _given(keyword.value)
    return term


def _items(node: ast.expr) -> list[ast.expr]:
    items = node.elts if isinstance(node, ast.List | ast.Tuple) else [node]
    if not items:
        raise _Mistake("a list is empty")
    return items


def _column(node: ast.expr) -> str | int:
    match node:
        case ast.Name(name) | ast.Constant(str() | int() as name):
            return name
    raise _Mistake(f"{ast.unparse(node)} is no column; put a name with unusual characters in quotes")


def _given(node: ast.expr) -> Given:
    match node:
        case ast.Call(ast.Name("about"), [start], []):
            return Given(tuple(map(_positive, _items(start))), learned=True)
        case ast.Call(ast.Name("lognormal"), [median, sd], []):
            return Given(tuple(map(_positive, _items(median))), learned=True, prior_sd=_positive(sd))
    return Given(tuple(map(_positive, _items(node))))


def _positive(node: ast.expr) -> float:
    match node:
        case ast.Constant(int() | float() as number) if 0 < number < 1e300 and math.isfinite(number):
            return float(number)
    raise _Mistake(f"{ast.unparse(node)} is not a positive number, about(start) or lognormal(median, sd)")
