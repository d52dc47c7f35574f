"""Which row of a sheet or a text file holds the column names."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from lvm_lightning.data.files import qualtrics
from lvm_lightning.data.files.options import ReadOptions
from lvm_lightning.data.text import listed, tidy
from lvm_lightning.errors import InputError

UNNAMED = "unnamed {}"
_VALUE = re.compile(r"[-+]?[\d.,]*\d(e[-+]?\d+)?|\d{1,4}[-/.]\d\d?[-/.]\d{1,4}( 00:00:00)?", re.IGNORECASE)


def text_of(cell: Any) -> str:
    """Return a header cell as text. A sheet stores 2024 as 2024.0."""
    return tidy(str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell))


class Header(NamedTuple):
    row: int  # of the names, from 1; 0 for none
    last_row: int  # of those that are skipped below the names
    notes: list[str]
    aside: dict[str, str]  # the columns that are no measurements


def find_header(source: str, top: Sequence[Sequence[Any]], options: ReadOptions) -> Header:
    """Find the names, and any more rows before the data. `top` is the first rows."""
    row, notes = _row_of_names(source, top, options)
    names, *below = ([text_of(cell) for cell in cells] for cells in top[row - 1 : row + 2]) if row else ([],)
    of_qualtrics = qualtrics.header_rows(names, below) if options.infers else 0
    skipped = of_qualtrics if options.skip_rows is None else options.skip_rows
    if skipped and row + skipped >= len(top) and not options.may_be_empty:
        remedy = "" if options.skip_rows is None else "; lower data.skip_rows"
        raise InputError(f"{source} has no rows after the {skipped} that are skipped below its names{remedy}.")
    if options.skip_rows:
        notes.append(f"Rows skipped below the names, as data.skip_rows asks: {skipped}.")
    elif skipped:
        notes.append(f"Rows skipped below the names, as Qualtrics' own header: {skipped}; data.skip_rows changes that.")
    return Header(row, row + skipped, notes, qualtrics.metadata_columns(names) if of_qualtrics else {})


def _row_of_names(source: str, top: Sequence[Sequence[Any]], options: ReadOptions) -> tuple[int, list[str]]:
    """Return the row's number, from 1 or 0 for none, and what to tell the user.

    A title fills a cell or two; the header is the first row that fills most of the table's width.
    """
    filled = [[j for j, cell in enumerate(row) if text_of(cell)] for row in top]
    if not any(filled):
        raise InputError(f"{source} is empty.")
    if (header_row := options.header_row) is None:
        width = len(set().union(*[row for row in filled if row][-20:]))
        # The first name alone may be blank: pandas and R write their row names so.
        fitting = (i for i, row in enumerate(filled, 1) if len(row) > width / 2 or (width == 2 and row == [1]))
        header_row = _below_titles(top, filled, next(fitting, 1))
        usual = options.as_in_training.header_row
        has_values = bool(_values_in(top[header_row - 1]))
        if has_values and usual is not None and (usual or header_row == 1):
            header_row = header_row if usual else 0
        else:
            _require_names(source, top, header_row)
    elif header_row > len(top):
        raise InputError(f"{source} has no row {header_row}; correct data.header_row.")
    above = [text_of(top[i][row[0]]) for i, row in enumerate(filled[: max(0, header_row - 1)]) if row]
    return header_row, [f"The names are in row {header_row}; text above them is skipped: {t!r}." for t in above[:1]]


def _below_titles(top: Sequence[Sequence[Any]], filled: list[list[int]], number: int) -> int:
    """Titles may be nearly as wide as a narrow table. Then an empty row and a wider row of names follow them."""
    widest = 0
    for i in range(number - 1, min(len(top), number + 10)):
        if i >= number and len(filled[i]) > widest and filled[i][-1] >= widest:
            is_names = not filled[i - 1] and not _values_in(top[i]) and i + 1 < len(top) and bool(filled[i + 1])
            return i + 1 if is_names and _values_in(top[i + 1]) else number
        widest = max(widest, len(filled[i]))
    return number


def _values_in(row: Sequence[Any]) -> list[str]:
    """Return the cells that are unlike names. Successive years after a name are names, as in a World Bank download."""
    cells = [text_of(cell) for cell in row]
    values = [cell for cell in cells if _VALUE.fullmatch(cell)]
    if len(values) > 2 and cells[0] != values[0] and all(re.fullmatch(r"(1[789]|2[01])\d\d", cell) for cell in values):
        steps = {int(later) - int(year) for year, later in pairwise(values)}
        return [] if steps in ({1}, {5}, {10}, {-1}) else values
    return values


def _require_names(source: str, top: Sequence[Sequence[Any]], number: int) -> None:
    for cell in _values_in(top[number - 1])[:1]:
        one_column = number == 2 and (len(top[0]), len(top[1])) == (1, 2)
        raise InputError(
            f"{source}, row {number} should hold the column names, but has the value {cell!r}. If these are the "
            f"names set data.header_row={number}; if they are below a title, give their row; if the file has none "
            "set data.header_row=0."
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
