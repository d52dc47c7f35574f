"""Delimited text to cells. CleverCSV finds the delimiter and Arrow does the parsing."""

import csv
import gzip
import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv as arrow_csv

from lvm_lightning.data.files.header import column_names, find_header, text_of
from lvm_lightning.data.files.options import MISSING, ReadOptions
from lvm_lightning.data.files.table import Table, require_size
from lvm_lightning.data.text import fold
from lvm_lightning.errors import InputError

_TOP_ROWS = 100
_QUOTED_LINES = 2000
_LONGEST_ROW = 2**26  # bytes
_VALUES = re.compile(r"[-+]?[\d.]*,?\d+")
_PLAIN_NUMBER = re.compile(r"[-+]?(0|[1-9]\d{0,14})?(\.\d*)?(e[-+]?\d+)?", re.IGNORECASE)


def unpacked_size(path: Path, limit: int) -> int:
    """Return the number of bytes in a text file. A gzipped one is unpacked only until it passes the limit."""
    if not _is_gzipped(path):
        return path.stat().st_size
    with gzip.open(path) as file:
        return file.seek(limit + 1)


def _is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def _open(path: Path, encoding: str, newline: str | None = None) -> IO[str]:
    if _is_gzipped(path):
        return gzip.open(path, "rt", encoding=encoding, newline=newline)
    return path.open(encoding=encoding, newline=newline)


def read_csv(path: Path, size: int, options: ReadOptions, keep_as_text: Collection[str] | None) -> Table:
    """Read cells as text, except columns of plain numbers that are not in `keep_as_text`. None keeps all as text."""
    try:
        "".encode(options.encoding)
    except LookupError as error:
        raise InputError(f"data.encoding={options.encoding} is not an encoding; try cp1252 or utf-16.") from error
    longest = csv.field_size_limit(_LONGEST_ROW)
    try:
        return _read(path, size, options, keep_as_text)
    except UnicodeError as error:
        with _open(path, "latin-1") as file:
            row = next((i for i, line in enumerate(file, 1) if not _decodes(line, options.encoding)), 1)
        raise InputError(
            f"{path}, row {row} is not {options.encoding.removesuffix('-sig')} text. Set data.encoding: cp1252 for "
            "Western European Excel, utf-16 for its 'Unicode Text'. Or save the file as 'CSV UTF-8'."
        ) from error
    except (csv.Error, pa.ArrowInvalid) as error:
        raise InputError(f"{path} cannot be read as a table ({error}); look for a quote that is not closed.") from error
    finally:
        csv.field_size_limit(longest)


def _decodes(line: str, encoding: str) -> bool:
    return "\ufffd" not in line.encode("latin-1").decode(encoding, errors="replace")


def _read(path: Path, size: int, options: ReadOptions, keep_as_text: Collection[str] | None) -> Table:
    with _open(path, options.encoding, newline="") as file:
        lines = _top_lines(file, _TOP_ROWS + (options.header_row or 0) + (options.skip_rows or 0))
    delimiter = options.delimiter or _as_in_training(lines, options.as_in_training.delimiter)
    is_settled, delimiter = delimiter is not None, delimiter or _detect_delimiter(lines)
    reader = csv.reader(lines, delimiter=delimiter)
    top, line_ends = [], [0]
    for row in reader:
        top.append(row)
        line_ends.append(reader.line_num)
    header_row, last_row, notes, aside = find_header(str(path), top, options)
    header = top[header_row - 1] if header_row else None
    body = [row for row in top[last_row:] if any(map(text_of, row))]
    if not body and len(lines) < _TOP_ROWS:
        if options.may_be_empty:
            empty = pd.DataFrame(columns=column_names(str(path), header, len(header or ())))
            return Table(empty, str(path), from_file=True, delimiter=delimiter, header_row=header_row)
        raise InputError(f"{path} has column names but no rows.")
    width = Counter(map(len, body or top)).most_common(1)[0][0]
    if header is not None:
        _require_matching_header(path, header, header_row, body, width, delimiter_given=is_settled)
    names = column_names(str(path), header, width)
    require_size(str(path), size * len(lines) // sum(map(len, lines)), width)

    missing = ["", *(MISSING if options.missing is None else options.missing)]
    numeric = []
    if keep_as_text is not None and delimiter != ";" and options.decimal != ",":
        kept = set(map(fold, keep_as_text))
        numeric = [name for name in _plain_columns(names, body, missing) if fold(name) not in kept]
    layout = {"skip_rows": line_ends[last_row], "column_names": names, "encoding": options.encoding}
    # Arrow reads UTF-8 and its BOM itself, at twice the speed of Python's codec; only that can name a bad byte.
    native = layout | {"encoding": "utf8"} if options.encoding == "utf-8-sig" else layout
    try:
        frame, blank_rows = _parse(path, native, delimiter, numeric, missing, careful=False)
    except pa.ArrowInvalid:
        frame, blank_rows = _parse(path, layout, delimiter, [], missing, careful=True)
    numbers = np.arange(last_row + 1, last_row + 1 + len(frame) + len(blank_rows))
    blank_rows = [row - (line_ends[last_row] - last_row) for row in blank_rows]  # Arrow counts the header's lines
    frame.index = pd.Index(np.setdiff1d(numbers, blank_rows) if blank_rows else numbers)
    table = Table(frame, str(path), from_file=True, named=header is not None, delimiter=delimiter, notes=notes)
    return replace(table, header_row=header_row, aside=aside)


def _top_lines(file: Iterable[str], rows: int) -> list[str]:
    """Return the lines of the first rows. A row of question texts may have hundreds of line breaks within quotes."""
    lines, is_quoted = [], False
    for line in islice(file, rows + _QUOTED_LINES):
        lines.append(line)
        is_quoted ^= line.count('"') % 2 == 1
        if not is_quoted and not (rows := rows - 1):
            break
    return lines


def _as_in_training(lines: list[str], usual: str | None) -> str | None:
    """Return the delimiter that training was told, if every line has it, or the names show a single column."""
    filled = [line for line in lines if line.strip()]
    if usual is None or not filled:
        return None
    is_one_column = not re.search(r"[;\t|]", "".join(filled)) and "," not in filled[0] and len(filled) > 1
    return (
        usual
        if all(usual in line for line in filled[-30:]) or (is_one_column and _VALUES.fullmatch(filled[1].strip()))
        else None
    )


def _detect_delimiter(lines: list[str]) -> str:
    import clevercsv  # which takes a third of a second

    # The last lines are past any title; a few suffice, and a wide table's are long.
    filled = [line.rstrip("\r\n") for line in lines if line.strip()]
    short = [line for line in filled if len(line) < 20_000]
    sample = "\n".join((short if len(short) > len(filled) / 2 else filled)[-30:]).replace("\0", "")[:20_000]
    try:
        dialect = clevercsv.Sniffer().sniff(sample, delimiters=[",", ";", "\t", "|"]) if sample else None
    except clevercsv.Error as error:
        raise csv.Error(error) from error
    return (dialect and dialect.delimiter) or ","


def _require_matching_header(
    path: Path, header: list[str], number: int, body: list[list[str]], width: int, delimiter_given: bool
) -> None:
    extra_names = any(map(text_of, header[width:]))
    extra_values = any(text_of(cell) for row in body if len(row) == width for cell in row[len(header) :])
    if extra_names or extra_values:
        raise InputError(
            f"{path}, row {number} has {len(header)} names, and the rows below have {width} cells. Give each column a "
            "name, or set data.header_row, or data.delimiter (';' for one column with decimal commas)."
        )
    if not delimiter_given and all(re.search(r"\S[;\t]\S", " ".join(row)) for row in (header, *body)):
        raise InputError(f"{path}: the delimiter is unclear, as every row holds two kinds; set data.delimiter.")


def _plain_columns(names: list[str], body: list[list[str]], missing: list[str]) -> list[str]:
    """Return columns whose first cells are all plain numbers; none if a comma anywhere might be a decimal mark."""
    columns = list(zip(*(row for row in body if len(row) == len(names)), strict=True))
    if any(re.search(r"\d,\d", cell) for cells in columns for cell in cells):
        return []
    return [
        name
        for name, cells in zip(names, columns, strict=False)
        if all(cell in missing or _PLAIN_NUMBER.fullmatch(cell) for cell in cells)
    ]


def _parse(
    path: Path, layout: dict[str, Any], delimiter: str, numeric: list[str], missing: list[str], careful: bool
) -> tuple[pd.DataFrame, list[int]]:
    """Return the cells, and the numbers of the blank rows that were skipped. Only a `careful` parse numbers rows."""
    blank_rows: list[Any] = []
    ragged: list[Any] = []

    def on_ragged(row: Any) -> str:
        (ragged if row.text.replace(delimiter, "").strip(" \t\x1a") else blank_rows).append(row)
        return "skip"

    types = dict.fromkeys(layout["column_names"], pa.large_string()) | dict.fromkeys(numeric, pa.float64())
    cells = arrow_csv.read_csv(
        path,
        arrow_csv.ReadOptions(**layout, use_threads=not careful, block_size=_LONGEST_ROW if careful else 2**22),
        arrow_csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=len(numeric) < len(types),  # costs a quarter, and no number holds one
            ignore_empty_lines=False,
            invalid_row_handler=on_ragged if careful else None,
        ),
        arrow_csv.ConvertOptions(column_types=types, null_values=missing),
    )
    if ragged:
        row = ragged[0]
        raise InputError(
            f"{path}, row {row.number} has {row.actual_columns} cells where the others have {row.expected_columns}: "
            f"{row.text[:60]!r}. Remove the row if it is no data; otherwise put quotes around text that holds "
            f"{delimiter!r}, or set data.delimiter."
        )
    frame = cells.to_pandas()  # the numbers as one block, which becomes the tensor without a copy
    del cells  # on this thread: what `self_destruct` frees on Arrow's own is not given back
    pa.default_memory_pool().release_unused()
    return frame, [row.number for row in blank_rows]
