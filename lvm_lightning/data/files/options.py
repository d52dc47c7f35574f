"""These options settle how a file is read where it could be read in more than one way."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, StringConstraints

from lvm_lightning._options import checked

MISSING = ("NA", "N/A", "n/a", "NaN", "nan", "NAN", "NULL", "null", "#N/A", "<NA>", "NaT", "?", ".")
TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".tab")
_MARKS = {"point": ".", "comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "space": " "}

# data.drop=age means data.drop=[age].
Names = Annotated[list[str], BeforeValidator(lambda names: names if isinstance(names, list | tuple) else [names])]


@dataclass(frozen=True)
class Conventions:
    """How the training table was read. A new file follows that wherever its own contents leave the reading open."""

    delimiter: str | None = None
    decimal: str | None = None
    dayfirst: bool | None = None
    header_row: int | None = None
    sheet: str | None = None
    first_years: dict[str, int] = field(default_factory=dict)  # of the century around each column of dates


@dataclass(frozen=True)
class ReadOptions:
    """What settles an ambiguous file; docs/tables.md describes each."""

    encoding: str = "utf-8-sig"
    delimiter: str | None = None
    decimal: str | None = None
    dayfirst: bool | None = None
    first_year: int | None = None
    header_row: int | None = None
    footer_rows: int | None = None
    sheet: str | None = None
    missing: tuple[str, ...] | None = None
    may_be_empty: bool = False  # for a file that rows are appended to: it keeps its empty columns, too
    as_in_training: Conventions = field(default_factory=Conventions)


@checked
def read_options(
    *,
    encoding: str | None = None,
    delimiter: Literal["comma", "semicolon", "tab", "\\t", "space"]
    | Annotated[str, StringConstraints(pattern=r"^[\t -~]$")]
    | None = None,
    decimal: Literal["point", "comma", ".", ","] | None = None,
    dayfirst: bool | None = None,
    first_year: Annotated[int, Field(ge=1, le=9900)] | None = None,
    header_row: NonNegativeInt | None = None,
    footer_rows: NonNegativeInt | None = None,
    sheet: str | None = None,
    missing: Names | None = None,
) -> ReadOptions:
    delimiter, mark = (_MARKS.get(name or "", name) for name in (delimiter, decimal))
    encoding, spellings = encoding or "utf-8-sig", None if missing is None else tuple(missing)
    return ReadOptions(encoding, delimiter, mark, dayfirst, first_year, header_row, footer_rows, sheet, spellings)


def unusable_reading(path: Path, options: ReadOptions) -> list[str]:
    suffix = path.suffix.lower()
    has: Collection[str] = ("sheet", "header_row") if suffix == ".xlsx" else ()
    has = ("encoding", "delimiter", "header_row") if suffix in TEXT_SUFFIXES else has
    return [
        f"data.{name} does not apply to a file such as {path.name}; leave it out."
        for name in ("encoding", "delimiter", "header_row", "sheet")
        if name not in has and getattr(options, name) != getattr(ReadOptions, name)
    ]
