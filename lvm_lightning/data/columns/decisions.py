"""What the cells decided about the columns, in words. It quotes no cell, so that a report can show it."""

from math import inf

from lvm_lightning.data.schema import Schema, Support
from lvm_lightning.data.text import listed


def decisions(schema: Schema) -> list[str]:
    """Return a line for each kind of decision. A type that the user gives overrules any of them."""
    lines, by_support = [], dict[str, list[str]]()
    if names := [column.name for column in schema.columns if column.log_range]:
        lines.append(f"sizes, so the model's parameters are of their logarithms: {listed(names)}")
    if names := [column.name for column in schema.columns if column.is_binned]:
        lines.append(f"numbers with few values, so modelled as categories: {listed(names)}")
    if names := [column.name for column in (*schema.columns, *schema.conditions) if column.is_respelled]:
        lines.append(f"words that differ only in case or spacing count as one category: {listed(names)}")
    for column in schema.columns:
        if column.support and (words := _in_words(column.support)):
            by_support.setdefault(words, []).append(column.name)
    if by_support:
        kept = [f"{words}: {listed(names, 6)}" for words, names in by_support.items()]
        lines.append(f"results are kept {listed(kept, 6, '; ')}")
    return lines


def _in_words(support: Support) -> str:
    if support.levels:
        return "to the values that occur"
    lower = "above 0" if support.low > 0 else "at 0 or above" if support.low == 0 else "above a floor"
    parts = (
        "whole" if support.whole else "",
        lower if support.low > -inf else "",
        "under a ceiling" if support.high < inf else "",
    )
    return " and ".join(filter(None, parts))
