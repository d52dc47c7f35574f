"""A figure or a table of the report, and how figures are styled and rendered."""

import base64
import io
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import matplotlib
import numpy as np
import pandas as pd
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.lines import AxLine
from matplotlib.rcsetup import cycler
from matplotlib.transforms import Bbox
from PIL import Image

from lvm_lightning._registry import Registry

COLOURS = ["#2a6fb0", "#e08214", "#1b9e77", "#c23b4b", "#8a62b8", "#8c613c", "#d873b8", "#6b7280", "#a6a61c", "#22b0c4"]
_OTHER_SCRIPTS: tuple[str, ...] = ("Noto Sans CJK", "Noto Sans Devanagari", "Noto Sans Thai")  # on Linux
_OTHER_SCRIPTS += ("Microsoft YaHei", "PingFang", "Arial Unicode")  # on Windows and macOS
_EXTENTS: WeakKeyDictionary[Figure, Bbox] = WeakKeyDictionary()


@dataclass
class Section:
    name: str  # its tag in TensorBoard, and its file under results/
    title: str
    caption: str = ""
    picture: Figure | Image.Image | None = None
    table: pd.DataFrame | None = None
    table_on_page: bool = True
    shown: pd.DataFrame | None = None  # the table as the page has it, where that is sorted, rounded or shortened
    finding: str = ""  # sentences for the top of the page


class Rounded(float):
    """A number that a page shows with fixed decimals, and perhaps in grey."""

    digits, is_muted = 2, False

    @classmethod
    def of(cls, value: float, digits: int = 2, muted_under: float = 0) -> "Rounded":
        number = cls(value)
        number.digits, number.is_muted = digits, abs(value) < muted_under
        return number


def rounded(table: pd.DataFrame, digits: int = 2, muted_under: float = 0) -> pd.DataFrame:
    """Return the table with its fractions `Rounded`."""
    lines = table.astype(object).to_numpy().tolist()
    cells = [[Rounded.of(v, digits, muted_under) if isinstance(v, float) else v for v in line] for line in lines]
    return pd.DataFrame(cells, table.index, table.columns, dtype=object)


# A function of a fitted module and its data. A model names those that suit it in its `sections`.
SECTIONS: Registry[Callable[..., Iterable[Section | None]]] = Registry("section")


@cache
def _fonts() -> list[str]:
    installed = sorted({font.name for font in font_manager.fontManager.ttflist})
    return ["DejaVu Sans", *(name for name in installed if name.startswith(_OTHER_SCRIPTS)), "sans-serif"]


@contextmanager
def style() -> Iterator[None]:
    """Users' names stay text: no TeX, and in SVG the browser draws them, in whatever script."""
    settings: dict[Any, Any] = {
        "text.parse_math": False,
        "text.usetex": False,
        "svg.fonttype": "none",
        "svg.hashsalt": "lvm",
        "font.family": _fonts(),
        "font.size": 9,
        "axes.titlesize": 9,
        "axes.formatter.useoffset": False,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.prop_cycle": cycler(color=COLOURS),
        "legend.frameon": False,
        "figure.constrained_layout.use": True,
    }
    with matplotlib.rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def short(name: object, most: int = 28) -> str:
    """Return a name fit for an axis: one line, without the control characters that SVG forbids."""
    text = " ".join("".join(c if c.isprintable() else " " for c in str(name)).split())
    return text if len(text) <= most else text[: most - 1] + "…"


def as_pixels(picture: Figure | Image.Image) -> np.ndarray:
    return np.array(Image.open(io.BytesIO(rendered(picture, "tiff"))).convert("RGB"))  # which is not compressed


def as_data_url(picture: Figure | Image.Image) -> str:
    form, media = ("svg", "svg+xml") if isinstance(picture, Figure) else ("png", "png")
    return f"data:image/{media};base64,{base64.b64encode(rendered(picture, form)).decode()}"


def _laid_out(figure: Figure) -> Bbox:
    """Fix a figure's layout and return its extent. That costs more than drawing it, so it is done once."""
    if (layout := figure.get_layout_engine()) is not None:
        layout.execute(figure)
        figure.set_layout_engine(None)
    for axes in figure.axes:  # as paths, they would give every row's values back
        for artist in (*axes.collections, *(line for line in axes.lines if not isinstance(line, AxLine))):
            artist.set_rasterized(True)
    return Bbox(figure.get_tightbbox().padded(0.1).get_points())  # a long name is never cut off


def rendered(picture: Figure | Image.Image, form: str) -> bytes:
    contents = io.BytesIO()
    if isinstance(picture, Figure):
        # Otherwise a figure without a layout would get the default one.
        with style(), matplotlib.rc_context({"figure.constrained_layout.use": False}):
            if picture not in _EXTENTS:
                _EXTENTS[picture] = _laid_out(picture)
            picture.savefig(contents, format=form, dpi=130, bbox_inches=_EXTENTS[picture])
    else:
        picture.save(contents, form)
    return contents.getvalue()
