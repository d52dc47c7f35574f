"""Text to numbers, with a point or a comma as the decimal mark."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa

_GROUP_MARK = {".": ",", ",": "."}
CURRENCIES = "$€£¥₹"
_SPACERS = " '\u2019"  # they group thousands under either mark


def _grammar(decimal: str) -> str:
    whole = rf"[1-9]\d{{0,2}}([{_GROUP_MARK[decimal]}{_SPACERS}]\d{{3}})+|\d+"
    return rf"(?i)[-+]?((({whole})([{decimal}]\d*)?|[{decimal}]\d+)(e[-+]?\d+)?|inf|infinity)"


def _parse(text: pd.Series, decimal: str) -> np.ndarray:
    """Parse cells as numbers, with NaN where a cell is no number under this decimal mark."""
    digits = text.where(text.str.fullmatch(_grammar(decimal)))
    digits = digits.str.replace(f"[{_GROUP_MARK[decimal]}{_SPACERS}]", "", regex=True).str.replace(decimal, ".")
    return pa.array(digits).cast(pa.float64()).to_numpy(zero_copy_only=False)


def _without_money_marks(text: pd.Series) -> pd.Series:
    """Remove a currency sign, if the column has only one, and turn an accountant's (2.27) or 2.27- into -2.27."""
    signs = [sign for sign in CURRENCIES if text.str.contains(sign, regex=False).any()]
    if len(signs) == 1:
        text = text.str.replace(f" ?[{signs[0]}] ?", "", n=1, regex=True)
    if signs or text.str.fullmatch(r"\d+|\(?\d[\d.,]*[.,]\d+[-)]?").any():  # (1), (2), ... alone are codes
        text = text.str.replace(r"^\( ?(\d[^()]*?) ?\)$", r"-\1", regex=True)
        text = text.str.replace(r"^(\d[\d.,]*)-$", r"-\1", regex=True)
    return text


@dataclass(frozen=True)
class Readings:
    """A column's cells read with each decimal mark."""

    by_mark: dict[str, np.ndarray]

    @classmethod
    def of(cls, text: pd.Series) -> Self:
        if not text.str.isascii()[text.notna()].all():  # full-width digits, no-break spaces, a typographic minus
            text = text.str.normalize("NFKC").str.replace("\u2212", "-")
        if text.str.contains(rf"[({CURRENCIES}]|\d-$").any():
            text = _without_money_marks(text)
        return cls({mark: _parse(text, mark) for mark in _GROUP_MARK})

    def is_number(self) -> np.ndarray:
        return ~(np.isnan(self.by_mark["."]) & np.isnan(self.by_mark[","]))

    def votes(self, mark: str) -> int:
        """Count the cells that are numbers under this decimal mark alone."""
        return int((~np.isnan(self.by_mark[mark]) & np.isnan(self.by_mark[_GROUP_MARK[mark]])).sum())

    def is_ambiguous(self) -> np.ndarray:
        """Say whether the cells are numbers under both decimal marks, as 1,234 is."""
        point, comma = self.by_mark["."], self.by_mark[","]
        return ~np.isnan(point) & ~np.isnan(comma) & (point != comma)
