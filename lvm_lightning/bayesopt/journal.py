"""The log holds trials as the rows of a CSV file. It only gains rows, so whatever its owner typed stays."""

import io
import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from lvm_lightning.bayesopt.space import Categorical, Space, Trial
from lvm_lightning.data.files.disk import atomic_write
from lvm_lightning.data.files.options import TEXT_SUFFIXES, ReadOptions
from lvm_lightning.data.files.read import read_cells
from lvm_lightning.data.files.table import Table
from lvm_lightning.data.files.write import write_text
from lvm_lightning.data.parsing.cells import clean_text, typed
from lvm_lightning.data.parsing.numbers import Readings
from lvm_lightning.data.text import fold
from lvm_lightning.errors import InputError, brief

FORMAT_VERSION = 1
_VERSION = "format_version"  # a column; a file without it is of version 1
_FAILED = ("failed", "fail", "error", "nan", "inf", "-inf")
_USUAL = ReadOptions()


class Journal:
    def __init__(
        self,
        path: Path,
        space: Space,
        objective: str = "value",
        options: ReadOptions = _USUAL,
        outcomes: Collection[str] = (),
    ) -> None:
        if path.suffix.lower() not in TEXT_SUFFIXES:
            raise InputError(f"Trials are kept in a text table, and {path} is none; save it as .csv.")
        self.objective, self.outcomes = objective, list(outcomes)
        self.names = [*space.dimensions, objective, *outcomes]
        for name, count in Counter(map(fold, [*self.names, _VERSION])).items():
            if count > 1:
                raise InputError(f"Two columns of {path} would be named {name!r}; rename a parameter or an outcome.")
        self.path, self.space = path, space
        self.options = replace(options, missing=(), footer_rows=0, may_be_empty=True)
        self.rows: list[int] = []  # the file's number for each trial that was read
        self._contents = b""
        self._table = Table(pd.DataFrame(columns=[*self.names, _VERSION]), str(path))

    def read(self) -> list[Trial]:
        """Return the trials in the file. An empty value means pending, and `failed` means a failure."""
        if not self.path.exists():
            return []
        try:
            self._contents = self.path.read_bytes()
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}.") from error
        if not self._contents:
            return []
        cells = read_cells(self.path, self.options)
        *names, objective = (cells.find(name, "the optimization") for name in (*self.space.dimensions, self.objective))
        for name in (name for name in self.outcomes if cells.named_like(name) is None):
            raise InputError(
                f"{self.path} has no column for the constraint {name!r}; add one, empty where it is unknown."
            )
        outcomes = {name: cells.find(name, "the optimization") for name in self.outcomes}
        text = replace(cells, frame=cells.frame.apply(clean_text, missing=()) if len(cells.frame) else cells.frame)
        self._table, self.rows = cells, list(cells.frame.index)
        if not self.rows:
            return []
        _require_version(text)
        failed = text.frame[objective].str.lower().isin(_FAILED)
        endless = text.frame[[*outcomes.values()]].apply(lambda own: own.str.lower()).to_dict()
        for name in (measured := [objective, *outcomes.values()]):
            text.frame[name] = text.frame[name].mask(text.frame[name].str.lower().isin(_FAILED))
        numeric = [*measured, *(names[j] for j in self.space.numeric)]
        for name in numeric:
            _require_numbers(text, name, "or write failed, or leave it empty" if name in measured else "")
        values = typed(text, dict.fromkeys(numeric, "real"), self.options)
        self._table = replace(cells, decimal=values.decimal)

        def known(row: Any) -> dict[str, float]:
            found = {name: float(values.frame.at[row, column]) for name, column in outcomes.items()}
            found |= {n: float(endless[c][row]) for n, c in outcomes.items() if endless[c][row] in ("inf", "-inf")}
            return {name: value for name, value in found.items() if not math.isnan(value)}

        return [
            replace(self._trial(values, row, names, objective, failed[row]), outcomes=known(row)) for row in self.rows
        ]

    def _trial(self, table: Table, row: Any, names: list[str], objective: str, failed: bool) -> Trial:
        params = {}
        for column, (name, dimension) in zip(names, self.space.dimensions.items(), strict=True):
            if pd.isna(cell := table.frame.at[row, column]):
                raise InputError(f"{table.where(row, column)} is empty; fill it in, or remove the row.")
            try:
                value = _choice(cell, dimension) if isinstance(dimension, Categorical) else float(cell)
                params[name] = dimension._checked(value)
            except InputError as error:
                raise InputError(f"{table.where(row, column)}: {error}; correct it, or change the space.") from None
        value = float(table.frame.at[row, objective])
        return Trial(params, value if math.isfinite(value) else math.nan if failed or math.isinf(value) else None)

    def append(self, trials: Sequence[Trial]) -> None:
        """Add trials in the file's own column order, delimiter, decimal mark, encoding and line ends."""
        table, old = self._table, self._contents
        results = [t.value if t.value is None or t.succeeded else "failed" for t in trials]
        # An empty cell could be an oversight, so the choice None is spelled out.
        columns = {n: ["None" if t.params[n] is None else t.params[n] for t in trials] for n in self.space.dimensions}
        columns |= {name: [trial.outcomes.get(name) for trial in trials] for name in self.outcomes}
        columns |= {self.objective: results, _VERSION: [FORMAT_VERSION] * len(trials)}
        found = {table.named_like(name): cells for name, cells in columns.items()}
        rows = pd.DataFrame({name: found.get(name) for name in table.frame}, dtype=object)
        delimiter = table.delimiter or self.options.delimiter or ("," if self.path.suffix.lower() == ".csv" else "\t")
        decimal = table.decimal or self.options.decimal or ("," if delimiter == ";" else ".")
        known = old.decode(self.options.encoding)
        line_end = "\n" if "\n" in known and "\r\n" not in known else "\r\n"
        new = io.StringIO(newline="")
        new.write(line_end * (known[-1:] not in "\r\n"))
        write_text(rows, new, delimiter, decimal, header=not old, lineterminator=line_end)
        with io.TextIOWrapper(contents := _at_end(old), self.options.encoding, newline="") as file:
            try:
                file.write(new.getvalue())
            except UnicodeError as error:
                raise InputError(f"{self.path} cannot hold the new rows ({error}); save it as CSV UTF-8.") from None
            file.flush()
            whole = contents.getvalue()
        with atomic_write(self.path) as draft:
            draft.write(whole)
            if (self.path.read_bytes() if self.path.exists() else b"") != old:
                raise InputError(f"{self.path} was changed since it was read, and is left as it is; start again.")
        self._contents = whole


def _at_end(contents: bytes) -> io.BytesIO:
    """Seek to the end of the file, where an encoder writes no second byte-order mark."""
    buffer = io.BytesIO(contents)
    buffer.seek(0, io.SEEK_END)
    return buffer


def _require_version(table: Table) -> None:
    if (name := table.named_like(_VERSION)) is not None:
        versions = pd.to_numeric(table.frame[name], errors="coerce")
        if (versions > FORMAT_VERSION).any():
            raise InputError(
                f"{table.where(versions.idxmax(), name)} has format version {versions.max():g}, and this release "
                f"reads up to {FORMAT_VERSION}; upgrade lvm_lightning."
            )


def _require_numbers(table: Table, name: str, other_remedy: str) -> None:
    cells = table.frame[name]
    if len(words := cells[cells.notna() & ~Readings.of(cells).is_number()]):
        remedy = ", ".join(filter(None, ["correct it", other_remedy]))
        raise InputError(f"{table.where(words.index[0], name)}: {brief(words.iloc[0])} is no number; {remedy}.")


def _choice(cell: str, dimension: Categorical) -> Any:
    """Find the choice that a cell means. A spreadsheet writes true as TRUE, and 0.50 as 0.5 or 0,5."""
    for spelling in (fold, _as_number):
        if len(alike := [c for c in dimension.choices if spelling(str(c)) == spelling(cell)]) == 1:
            return alike[0]
    return cell


def _as_number(text: str) -> float:
    return pd.to_numeric(text.replace(",", "."), errors="coerce")
