"""The labelled codes of an SPSS or a Stata file are either amounts, as a rating's are, or the names of categories."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import pandas as pd

from lvm_lightning.data.files.options import ReadOptions
from lvm_lightning.data.files.table import ColumnType, Table
from lvm_lightning.data.text import fold, listed

_BATTERY = 3  # items that share their labels; two may be a mother's and a father's country
_OF_A_RATING = re.compile(
    r"^[-+<>$€£]? ?\d|\b((dis)?agree|(dis)?satisfied|(un)?likely|(un)?important|(in)?accurate|strongly|very|somewhat"
    r"|slightly|moderate(ly)?|extremely|fairly|quite|neither|neutral|not at all|a little|a lot|never|rarely|seldom"
    r"|sometimes|often|always|poor|fair|good|excellent|low|medium|high|mild|severe)\b"
)
_NO_ANSWER = re.compile(
    r"(do ?n[o'\u2019]?t know|dk|refus(ed|al)|no (answer|response)|not (applicable|asked|answered|ascertained)"
    r"|inapplicable|prefer not to (say|answer)|can(not|'t) choose|skipped|missing|n/?a)\b"
)


def with_value_labels(cells: Table, types: Mapping[str, ColumnType | None], options: ReadOptions) -> Table:
    """Return the table with labels in place of the codes of those columns of `types` that are categories."""
    names = [name for name in types if name in cells.value_labels]
    if not names:
        return cells
    frame, no_answers = cells.frame.copy(deep=False), {}
    for name in cells.value_labels:
        no_answers[name] = _no_answers(cells.value_labels[name].by_code, options)
    answers = {name: frame[name].mask(frame[name].isin(list(codes))) for name, codes in no_answers.items()}
    nominal = _nominal(cells, answers, no_answers)
    as_numbers, as_categories, as_missing = [], [], []
    for name in names:
        if types[name] == "categorical" or (types[name] is None and name in nominal):
            # Where no option says otherwise, "Don't know" is a category like any other.
            codes = frame[name] if options.missing is None else answers[name]
            frame[name] = labels_of(codes, cells.value_labels[name].by_code)
            as_categories.append(name)
        else:
            as_missing += [label for code, label in no_answers[name].items() if label and (frame[name] == code).any()]
            frame[name] = answers[name]
            as_numbers.append(name)
    notes = list(cells.notes)
    if chosen := [name for name in as_numbers if types[name] is None]:
        notes.append(f"Labelled codes are read as numbers, unless data.categorical names them: {listed(chosen)}.")
    if chosen := [name for name in as_categories if types[name] is None]:
        notes.append(f"Labelled codes are read as categories, unless data.real names them: {listed(chosen)}.")
    if as_missing and options.missing is None:
        labels = listed([repr(label) for label in dict.fromkeys(as_missing)])
        notes.append(f"Among numbers, the codes labelled {labels} are read as missing; 'data.missing=[]' keeps them.")
    left = {name: labels for name, labels in cells.value_labels.items() if name not in as_categories}
    return replace(cells, frame=frame, notes=notes, value_labels=left)


def labels_of(codes: pd.Series, by_code: Mapping[float, str]) -> pd.Series:
    """Return each code's label, or its digits if it has none."""
    spelled = {code: by_code.get(code, f"{code:.15g}") for code in codes.dropna().astype(float).unique()}
    return codes.astype(float).map(spelled).astype("str")


def is_fully_labelled(codes: pd.Series, by_code: Mapping[float, str]) -> bool:
    """A rating may have labels only at its ends and its middle, and a list of categories may lack a few."""
    found = codes.dropna().astype(float).unique()
    return sum(code in by_code for code in found) > 2 / 3 * len(found)


def _words(code: float, label: str) -> str:
    """Some archives begin each label with its code, as in "3. South"."""
    return re.sub(rf"^[(\[]?{re.escape(f'{code:g}')}\s*[.:=)\]-]?\s+(?=[^\W\d])", "", fold(label))


def _no_answers(by_code: Mapping[float, str], options: ReadOptions) -> dict[float, str]:
    """Return the codes that data.missing lists, or else those off the scale whose labels say that nobody answered."""
    if options.missing is not None:
        spellings = set(map(fold, options.missing))
        numbers = pd.to_numeric(pd.Series(options.missing, dtype=object), errors="coerce").dropna().astype(float)
        return dict.fromkeys(numbers, "") | {code: text for code, text in by_code.items() if fold(text) in spellings}
    found = {code: label for code, label in by_code.items() if _NO_ANSWER.match(_words(code, label))}
    scale = by_code.keys() - found.keys()
    return {code: label for code, label in found.items() if not {code - 1, code + 1} <= scale}


def _nominal(cells: Table, answers: Mapping[str, pd.Series], no_answers: Mapping[str, Mapping[float, str]]) -> set[str]:
    """Return the columns whose codes show no sign of an order. Two codes are an indicator, whatever they mean."""
    scales = {}
    for name, labels in cells.value_labels.items():
        scale = {code: _words(code, label) for code, label in labels.by_code.items() if code not in no_answers[name]}
        if len(scale) > 2 and is_fully_labelled(answers[name], scale):
            scales[name] = tuple(scale.values())
    items = Counter(scales.values())
    measures = {name: cells.value_labels[name].measure for name in scales}
    # SPSS gives all such columns one measure by default, "nominal" or "scale", which then says nothing.
    are_measures_set = len(set(measures.values())) > 1

    def is_ordered(name: str) -> bool:
        if (
            measures[name] == "ordinal"
            or sum(map(bool, map(_OF_A_RATING.search, scales[name]))) > len(scales[name]) / 2
        ):
            return True
        if are_measures_set and measures[name] != "unknown":
            return measures[name] == "scale"
        return items[scales[name]] >= _BATTERY

    return {name for name in scales if not is_ordered(name)}
