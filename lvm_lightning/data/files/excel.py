"""A sheet of an Excel workbook to cells. Calamine does the parsing."""

import datetime
import posixpath
import re
import zipfile
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import pandas as pd
from python_calamine import CalamineWorkbook
from xlsxwriter.utility import xl_cell_to_rowcol

from lvm_lightning.data.files.header import column_names, find_header
from lvm_lightning.data.files.options import ReadOptions
from lvm_lightning.data.files.table import Table, require_bytes
from lvm_lightning.errors import InputError

MAX_SHEET_BYTES = 2**30  # unpacked
_FILLED_CELL = rb'<(?:\w+:)?c (?:[^>]*? )?r="([A-Z]+)(\d+)"[^>]*(?<!/)>'
_NEGATIVE_CELL = _FILLED_CELL + rb"(?:<(?:\w+:)?f\b[^>]*>(?:[^<]*</[^>]*>)?)?<(?:\w+:)?v>(-[^<]+)<"
_DAY_ZERO = datetime.datetime(1899, 12, 30)


def read_xlsx(path: Path, options: ReadOptions) -> Table:
    with zipfile.ZipFile(path) as archive:
        require_bytes(path, sum(member.file_size for member in archive.infolist()), MAX_SHEET_BYTES)
        with CalamineWorkbook.from_path(path) as book:
            sheets, usual = book.sheet_names, options.as_in_training.sheet
            sheet = options.sheet or (usual if usual is not None and usual in sheets else sheets[0])
            if sheet not in sheets:
                raise InputError(f"{path} has no sheet {sheet!r}; set data.sheet to one of {sheets}.")
            # The data may be on another sheet, so every error about this one says which it is.
            source = f"{path} (sheet {sheet!r}; data.sheet chooses another)" if len(sheets) > 1 else str(path)
            _require_compact(source, xml := _sheet_xml(archive, sheet))
            rows = book.get_sheet_by_name(sheet).to_python(skip_empty_area=False)
    _restore_early_dates(rows, xml)
    top = rows[: 100 + (options.header_row or 0) + (options.skip_rows or 0)]
    header_row, last_row, notes, aside = find_header(source, top, options)
    if len(sheets) > 1 and not options.sheet:
        notes.append(f"Of the sheets {sheets}, only {sheet!r} is read; data.sheet chooses another.")
    names = column_names(source, rows[header_row - 1] if header_row else None, len(rows[0]))
    frame = pd.DataFrame(rows[last_row:], range(last_row + 1, len(rows) + 1), names, dtype=object)
    return Table(frame, source, from_file=True, named=bool(header_row), notes=notes, header_row=header_row, aside=aside)


def _sheet_xml(archive: zipfile.ZipFile, name: str) -> bytes:
    try:
        book = ElementTree.parse(archive.open("xl/workbook.xml"))
        links = ElementTree.parse(archive.open("xl/_rels/workbook.xml.rels"))
        entry = next(sheet for sheet in book.iterfind(".//{*}sheet") if sheet.get("name") == name)
        targets = {link.get("Id"): link.get("Target", "") for link in links.getroot()}
        target = next(targets[value] for key, value in entry.items() if key.endswith("}id"))
        return archive.read(posixpath.normpath(posixpath.join("/xl", target)).lstrip("/"))
    except (KeyError, StopIteration, ElementTree.ParseError) as error:
        raise ValueError(f"its sheet {name!r} is not where the workbook says") from error


def _require_compact(source: str, xml: bytes) -> None:
    """Calamine holds every cell from A1 to the last row and column, however few of them are filled."""
    count, lowest, rightmost = 0, (b"A", b"1"), (b"A", b"1")
    for count, cell in enumerate(re.finditer(_FILLED_CELL, xml), 1):  # noqa: B007
        lowest = cell[1], cell[2]  # rows come in order
        if (len(cell[1]), cell[1]) > (len(rightmost[0]), rightmost[0]):
            rightmost = lowest
    last_row, last_column = (b"".join(cell).decode() for cell in (lowest, rightmost))
    rows, columns = xl_cell_to_rowcol(last_row)[0] + 1, xl_cell_to_rowcol(last_column)[1] + 1
    if rows * columns > max(2_000_000, 100 * count):
        raise InputError(
            f"{source} has {count:,} filled cells spread over {rows:,} rows and {columns:,} columns, reaching "
            f"{' and '.join(dict.fromkeys([last_row, last_column]))}. Delete the stray cell, or copy the table to a "
            "new sheet."
        )


def _restore_early_dates(rows: list[list[Any]], xml: bytes) -> None:
    """A date before 1900 is a negative number of days, of which Calamine keeps only the time of day."""
    if not any(datetime.time in map(type, row) for row in rows):
        return
    for column, number, days in re.findall(_NEGATIVE_CELL, xml):
        i, j = xl_cell_to_rowcol((column + number).decode())
        if isinstance(rows[i][j], datetime.time):
            rows[i][j] = _DAY_ZERO + datetime.timedelta(seconds=round(86400 * max(float(days), -693_593)))
