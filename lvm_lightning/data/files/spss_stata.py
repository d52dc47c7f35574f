"""An SPSS or a Stata file to cells, with its value labels beside them. Pyreadstat does the parsing."""

from pathlib import Path
from typing import Any

import pandas as pd

from lvm_lightning.data.files import qualtrics
from lvm_lightning.data.files.libraries import library
from lvm_lightning.data.files.options import ReadOptions
from lvm_lightning.data.files.table import Table, ValueLabels, require_size
from lvm_lightning.data.text import listed, tidy
from lvm_lightning.errors import InputError


def read_spss_or_stata(path: Path, options: ReadOptions) -> Table:
    pyreadstat = library("pyreadstat", path)
    read = pyreadstat.read_dta if path.suffix.lower() == ".dta" else pyreadstat.read_sav
    encoding = None if options.encoding == ReadOptions.encoding else options.encoding
    try:
        _, about = read(str(path), metadataonly=True, user_missing=True, encoding=encoding)
        require_size(str(path), about.number_rows or 0, about.number_columns)
        frame, _ = read(str(path), dates_as_pandas_datetime=True, encoding=encoding)
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
        raise InputError(
            f"{path} cannot be read as a {path.suffix} file ({error}). Save it again, or if its text is in an old "
            "encoding, name that, as in data.encoding=cp1252."
        ) from error
    frame = frame.infer_objects().set_axis(pd.RangeIndex(1, len(frame) + 1))
    table = Table(frame, str(path), from_file=True)
    for name in frame:
        labels = about.variable_value_labels.get(name, {})
        if frame[name].dtype.kind in "iuf":
            frame[name] = _whole_if_possible(frame[name])
            if by_code := _of_answers(labels, about.missing_ranges.get(name, [])):
                table.value_labels[name] = ValueLabels(by_code, about.variable_measure.get(name, "unknown"))
        elif labels and frame[name].dtype == "str":
            frame[name] = frame[name].replace(_distinct(labels))
    if declared := list(about.missing_ranges):
        table.notes.append(f"The values that the file declares missing are read as missing: {listed(declared)}.")
    if {"ResponseId", "RecordedDate"} <= set(frame):
        table.aside = qualtrics.metadata_columns(list(frame))
    return table


def _whole_if_possible(cells: pd.Series) -> pd.Series:
    """SPSS stores every number as a float, and an id or a code must not be written back as 17.0."""
    numbers = cells.dropna()
    return cells.astype("Int64") if ((numbers % 1 == 0) & (numbers.abs() < 2**53)).all() else cells


def _of_answers(labels: dict[Any, str], missing: list[dict[str, float]]) -> dict[float, str]:
    """Leave out the labels of missing values. Stata's, .a to .z, have letters as their codes."""
    numbered = {float(code): label for code, label in sorted(labels.items(), key=str) if not isinstance(code, str)}
    answers = [code for code in sorted(numbered) if not any(span["lo"] <= code <= span["hi"] for span in missing)]
    return _distinct({code: numbered[code] for code in answers})


def _distinct(labels: dict[Any, str]) -> dict[Any, str]:
    """Codes that share a label stay apart, and a blank label is none."""
    texts = pd.Series({code: tidy(label) for code, label in labels.items() if tidy(label)}, dtype=object)
    return {
        code: f"{text} ({str(code).removesuffix('.0')})" if is_shared else text
        for (code, text), is_shared in zip(texts.items(), texts.duplicated(keep=False), strict=True)
    }
