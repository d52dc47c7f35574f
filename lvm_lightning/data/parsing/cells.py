"""A file's cells to typed columns: numbers, dates or text. What could be read in two ways is an error."""

import datetime
from collections.abc import Mapping
from dataclasses import replace
from numbers import Number

import numpy as np
import pandas as pd

from lvm_lightning.data.files.options import MISSING, ReadOptions
from lvm_lightning.data.files.table import ColumnType, Table, as_objects
from lvm_lightning.data.parsing import dates as date_text
from lvm_lightning.data.parsing.dates import MONTH_WITH_POINT, Reading, date_readings
from lvm_lightning.data.parsing.numbers import Readings
from lvm_lightning.data.parsing.value_labels import with_value_labels
from lvm_lightning.data.text import fold, tidy
from lvm_lightning.errors import InputError

_MISSING_NUMBER = ("-", "--", "\u2013", "\u2014", "na", "n/a", "n.a.", "nan", "null", "none", "missing")
_MOST_HEADER_ROWS = 5
_WITH_UNIT = r"[-+(]?([$€£¥₹]|[A-Z]{3} |[A-Z]{1,2}[$]) ?-?\d[\d.,]*\)?|[-+(]?\d[\d.,]* ?[^\d.,]{1,8}"


def typed(cells: Table, types: Mapping[str, ColumnType | None], options: ReadOptions) -> Table:
    """Return the table with the columns of `types` parsed, each as that type or, for None, as what it holds."""
    labelled, cells = cells.value_labels, with_value_labels(cells, types, options)
    types = {name: "categorical" if name in labelled else kind for name, kind in types.items()}  # labels stay text
    parser = _Parser(cells, options)
    dtypes = cells.frame.dtypes.to_dict()
    parsed = {name: parser.parse(name, kind) for name, kind in types.items() if dtypes[name].kind == "O"}
    parsed |= parser.settle_ambiguous()
    frame = cells.frame.copy(deep=False)
    sentinels = pd.to_numeric(pd.Series(options.missing or [], dtype=object), errors="coerce").dropna().astype(float)
    for name in types:
        if name in parsed:
            frame[name] = parsed[name]
        if len(sentinels) and frame[name].dtype.kind in "iuf":  # -999.0 is as missing as -999
            frame[name] = frame[name].mask(frame[name].isin(sentinels))
    table = replace(cells, frame=frame, decimal=parser.decimal() or parser.assumed, dayfirst=parser.dayfirst)
    by_convention = tuple(parser.undecided) if parser.assumed else ()
    table = replace(table, by_convention=by_convention, notes=cells.notes + parser.notes)
    if options.footer_rows is None and cells.named:
        _refuse_totals(table, [name for name in types if frame[name].dtype.kind == "f"])
    return table


def clean_text(cells: pd.Series, missing: tuple[str, ...] | None) -> pd.Series:
    """Return text without its invisible differences, and NaN where it is missing."""
    text = as_objects(cells).astype("str").str.strip()
    if not text.str.isascii()[text.notna()].all() or text.str.contains("\0", regex=False).any():
        text = text.map({cell: tidy(cell) for cell in text.dropna().unique()}).astype("str")
    return text.mask(text.isin(["", *(MISSING if missing is None else missing)]))


class _Parser:
    def __init__(self, table: Table, options: ReadOptions) -> None:
        self.table, self.options = table, options
        self.marks: set[str] = set()  # decimal marks that some column has shown beyond doubt
        self.undecided: dict[str, tuple[Readings, pd.Series]] = {}
        self.assumed: str | None = None  # the training table's mark, where nothing else settled it
        self.dayfirst = options.dayfirst
        self.notes: list[str] = []

    def decimal(self) -> str | None:
        return self.options.decimal or (next(iter(self.marks)) if len(self.marks) == 1 else None)

    def parse(self, name: str, kind: ColumnType | None) -> pd.Series:
        cells = as_objects(self.table.frame[name])
        stored = _stored_numbers(cells)
        text = clean_text(cells, self.options.missing)
        if kind == "categorical":
            return text.mask(stored.notna(), stored.dropna().map("{:.15g}".format)) if stored.notna().any() else text
        if cells.dtype == object and any(isinstance(cell, datetime.timedelta) for cell in cells):
            self.notes.append(f"The durations in {name!r} are read as numbers of days.")
        is_month = (
            kind is None
            and text.count()
            and text.dropna().str.fullmatch(MONTH_WITH_POINT).all()
            and text.str.startswith("0").any()
        )
        numbers = (
            None
            if kind == "date" or is_month
            else self._numbers(name, text.mask(stored.notna()), stored, kind is not None)
        )
        if numbers is not None:
            return numbers
        dates = self._dates(name, text, required=kind == "date")
        if dates is not None:
            return dates
        if (with_unit := text.str.fullmatch(_WITH_UNIT)).sum() > text.count() / 2 and text[with_unit].nunique() > 12:
            row = with_unit.idxmax()
            raise InputError(
                f"{self.table.where(row, name)}: {text[row]!r} is a number with a unit. Remove the unit from the "
                f"column's cells, or leave the column out with {self.table.type_option(name, 'drop')}."
            )
        return text

    def _numbers(self, name: str, text: pd.Series, stored: pd.Series, required: bool) -> pd.Series | None:
        readings = Readings.of(text)
        words = text[text.notna() & ~readings.is_number()]
        if self.options.missing is None:
            words = words[~words.str.lower().isin(_MISSING_NUMBER)]
        count = readings.is_number().sum() + stored.count()
        is_code = text.str.fullmatch(r"0\d+|\d{17,}").any()  # postcodes and long ids
        if not required and (count < len(words) or is_code or (not count and text.count())):
            return None
        if len(words):
            raise self._stray(name, words, readings.is_number() | stored.notna(), "numbers")
        mark = self.options.decimal or max(".,", key=readings.votes)
        if (other := readings.is_number() & np.isnan(readings.by_mark[mark])).any():
            row = text.index[other.argmax()]
            raise InputError(
                f"{self.table.where(row, name)}: {text[row]!r} is no number with {mark!r} as the decimal mark. "
                "Write the whole column one way, or set data.decimal."
            )
        if readings.votes(mark):
            self.marks.add(mark)
        elif not self.options.decimal and readings.is_ambiguous().any():
            self.undecided[name] = readings, stored
        return stored.fillna(pd.Series(readings.by_mark[mark], text.index))

    def settle_ambiguous(self) -> dict[str, pd.Series]:
        """Columns of cells such as 1,234 follow the file's other columns."""
        settled = {}
        for name, (readings, stored) in self.undecided.items():
            row = stored.index[readings.is_ambiguous().argmax()]
            cell, mark = self.table.frame.at[row, name], self.decimal()
            if mark is None:
                self.assumed = mark = self.options.as_in_training.decimal
            if mark is None and ("," in cell or self.table.delimiter == ";"):
                raise InputError(
                    f"{self.table.where(row, name)}: in {cell!r} the mark could be for decimals or for thousands; "
                    "set data.decimal=point or data.decimal=comma."
                )
            settled[name] = stored.fillna(pd.Series(readings.by_mark[mark or "."], stored.index))
        return settled

    def _dates(self, name: str, text: pd.Series, required: bool) -> pd.Series | None:
        readings = date_readings(text, self.options.dayfirst)
        if not required and (not readings or readings[0].dates.count() <= text.count() / 2):
            return None
        dates = readings[0].dates if readings else pd.Series(pd.NaT, text.index, dtype="datetime64[us]")
        if (unread := text.notna() & dates.isna()).any():
            raise self._stray(name, text[unread], dates.notna(), "dates")
        if not readings:
            return dates
        usual = self.options.as_in_training.dayfirst
        if len(readings) > 1 and usual is not None and usual in (reading.dayfirst for reading in readings):
            readings = [reading for reading in readings if reading.dayfirst == usual][:1]
        if len(readings) > 1:
            row = ((dates != readings[1].dates) & text.notna()).idxmax()
            raise InputError(
                f"{self.table.where(row, name)}: {text[row]!r} could have the day or the month first; "
                "set data.dayfirst=true or data.dayfirst=false."
            )
        self.dayfirst = readings[0].dayfirst if self.dayfirst is None else self.dayfirst
        if "%y" in readings[0].form:
            return self._with_century(name, text, readings[0])
        return date_text.in_own_zone(readings[0].dates, text)

    def _with_century(self, name: str, text: pd.Series, reading: Reading) -> pd.Series:
        usual = self.options.as_in_training.first_years.get(fold(name))
        if (first := self.options.first_year or usual or date_text.plain_first_year(reading)) is None:
            row = text.first_valid_index()
            raise InputError(
                f"{self.table.where(row, name)}: {text[row]!r} has a two-digit year, or none, and the column does not "
                "show its century. Write the years in full, or set data.first_year to the earliest that they can be."
            )
        dates = date_text.from_first_year(reading.dates, first)
        self.notes.append(
            f"The two-digit years in {name!r} are read as {dates.min().year} to {dates.max().year}; "
            "data.first_year chooses another century."
        )
        return dates

    def _stray(self, name: str, strays: pd.Series, is_read: pd.Series, among: str) -> InputError:
        row, cell, header_row = strays.index[0], strays.iloc[0], self.table.header_row
        remedy = (
            "Correct it, or list it in data.missing, or fit a model that takes categories with "
            f"{self.table.type_option(name, 'categorical')}."
        )
        leading = strays.index[strays.index < is_read.idxmax()]
        if header_row is not None and 0 < len(leading) <= _MOST_HEADER_ROWS:
            remedy += (
                f" If this row holds the names, set data.header_row={row}; if it holds units or questions, set "
                f"data.skip_rows={leading[-1] - header_row}."
            )
        elif row == self.table.frame.index[-1]:
            remedy += " If this last row is no data, set data.footer_rows=1."
        return InputError(f"{self.table.where(row, name)}: {cell!r} stands among {among}. {remedy}")


def _stored_numbers(cells: pd.Series) -> pd.Series:
    """Return the cells that a sheet or a Parquet file holds as numbers or durations, and NaN for the others."""
    if cells.dtype != object:
        return pd.Series(np.nan, cells.index)
    numbers = [cell / datetime.timedelta(days=1) if isinstance(cell, datetime.timedelta) else cell for cell in cells]
    is_number = [isinstance(cell, Number) and not isinstance(cell, bool) for cell in numbers]
    return pd.Series(numbers, cells.index, object).where(is_number).astype(float)


def _refuse_totals(table: Table, numeric: list[str]) -> None:
    filled = [table.frame[name].to_numpy(float, na_value=np.nan) for name in numeric]
    filled = [values for values in filled if np.isfinite(values[-1]) and values[-1] != 0]
    sums = [
        np.count_nonzero(np.nan_to_num(values[:-1])) >= 5
        for values in filled
        if np.isclose(np.sum(values[:-1], where=~np.isnan(values[:-1])), values[-1], rtol=1e-6, atol=0)
    ]
    if sum(sums) > len(filled) / 2:
        raise InputError(
            f"{table.source}, row {table.frame.index[-1]} holds the totals of the rows above it. "
            "Set data.footer_rows=1 to skip it, or data.footer_rows=0 if it is data."
        )
