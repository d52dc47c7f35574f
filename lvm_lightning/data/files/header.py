"""Which row of a sheet or a text file holds the column names."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from lvm_lightning.data.files.options import ReadOptions
from lvm_lightning.data.text import listed, tidy
from lvm_lightning.errors import InputError

UNNAMED = "unnamed {}"
_VALUE = re.compile(r"[-+]?[\d.,]*\d(e[-+]?\d+)?|\d{1,4}[-/.]\d\d?[-/.]\d{1,4}( 00:00:00)?", re.IGNORECASE)


def text_of(cell: Any) -> str:
    """Return a header cell as text. A sheet stores 2024 as 2024.0."""
    return tidy(str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell))


def find_header(source: str, top: Sequence[Sequence[Any]], options: ReadOptions) -> tuple[int, list[str]]:
    """Return the header's row number, from 1 or 0 for none, and what to tell the user. `top` is the first rows.

    A title fills a cell or two; the header is the first row that fills most of the table's width.
    """
    filled = [[j for j, cell in enumerate(row) if text_of(cell)] for row in top]
    if not any(filled):
        raise InputError(f"{source} is empty.")
    if (header_row := options.header_row) is None:
        width = len(set().union(*[row for row in filled if row][-20:]))
        # The first name alone may be blank: pandas and R write their row names so.
        fitting = (i for i, row in enumerate(filled, 1) if len(row) > width / 2 or (width == 2 and row == [1]))
        header_row = next(fitting, 1)
        usual = options.as_in_training.header_row
        has_values = any(map(_VALUE.fullmatch, map(text_of, top[header_row - 1])))
        if has_values and usual is not None and (usual or header_row == 1):
            header_row = header_row if usual else 0
        else:
            _require_names(source, top, header_row)
    elif header_row > len(top):
        raise InputError(f"{source} has no row {header_row}; correct data.header_row.")
    above = [text_of(top[i][row[0]]) for i, row in enumerate(filled[: max(0, header_row - 1)]) if row]
    return header_row, [f"The names are in row {header_row}; text above them is skipped: {t!r}." for t in above[:1]]


def _require_names(source: str, top: Sequence[Sequence[Any]], number: int) -> None:
    for cell in map(text_of, top[number - 1]):
        if _VALUE.fullmatch(cell):
            one_column = number == 2 and (len(top[0]), len(top[1])) == (1, 2)
            raise InputError(
                f"{source}, row {number} should hold the column names, but has the value {cell!r}. If these are the "
                f"names set data.header_row={number}; if the file has none set data.header_row=0."
                + (" If it is one column with decimal commas, set data.delimiter=semicolon." if one_column else "")
            )


def column_names(source: str, header: Sequence[Any] | None, width: int) -> list[str]:
    if header is None:
        return [f"x{j}" for j in range(width)]
    given = [text_of(cell) for cell in header[:width]] + [""] * (width - len(header))
    names = [name or UNNAMED.format(j) for j, name in enumerate(given, 1)]
    for name, count in Counter(names).items():
        if count > 1:
            places = listed([str(j) for j, other in enumerate(names, 1) if other == name], 5, " and ")
            raise InputError(
                f"{source}: columns {places} are all named {name!r}. Rename them. If a text file or a sheet has "
                "its names in another row, set data.header_row."
            )
    return names
