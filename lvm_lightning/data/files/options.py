"""These options settle how a file is read where it could be read in more than one way."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, StringConstraints

from lvm_lightning._options import checked

MISSING = ("NA", "N/A", "n/a", "NaN", "nan", "NAN", "NULL", "null", "#N/A", "<NA>", "NaT", "?", ".")
TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".tab")
SPSS_STATA_SUFFIXES = (".sav", ".zsav", ".dta")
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
    layer: str | None = None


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
    skip_rows: int | None = None
    layer: str | None = None
    infers: bool = True  # False only to resume a fit that took no notice of an index or of a matrix's gene names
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
    skip_rows: NonNegativeInt | None = None,
    footer_rows: NonNegativeInt | None = None,
    sheet: str | None = None,
    layer: str | None = None,
    missing: Names | None = None,
) -> ReadOptions:
    delimiter, mark = (_MARKS.get(name or "", name) for name in (delimiter, decimal))
    encoding, spellings = encoding or "utf-8-sig", None if missing is None else tuple(missing)
    return ReadOptions(
        encoding, delimiter, mark, dayfirst, first_year, header_row, footer_rows, sheet, spellings, skip_rows, layer
    )


def suffix_of(path: Path) -> str:
    """Return the ending that tells a file's kind. That of gzipped text is the one before .gz."""
    suffix, inner = path.suffix.lower(), Path(path.stem).suffix.lower()
    return inner if suffix == ".gz" and inner in TEXT_SUFFIXES else suffix


_SUFFIXES_OF = {  # the options that only some kinds of file have
    "encoding": (*TEXT_SUFFIXES, *SPSS_STATA_SUFFIXES),
    "delimiter": TEXT_SUFFIXES,
    "header_row": (*TEXT_SUFFIXES, ".xlsx"),
    "skip_rows": (*TEXT_SUFFIXES, ".xlsx"),
    "sheet": (".xlsx",),
    "layer": (".h5ad",),
}


def unusable_reading(path: Path, options: ReadOptions, row_table: str | None = None) -> list[str]:
    """The options are for the file, or for the table that describes its rows."""
    files = [path] if row_table is None else [path, Path(row_table)]
    return [
        f"data.{name} does not apply to a file such as {files[-1].name}; leave it out."
        for name, suffixes in _SUFFIXES_OF.items()
        if getattr(options, name) != getattr(ReadOptions, name)
        and not any(suffix_of(file) in suffixes for file in files)
    ]
