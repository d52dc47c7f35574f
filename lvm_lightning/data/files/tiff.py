"""The pages of a TIFF file. Tifffile reads those of more than 8 bits, many of which Pillow would cut or refuse."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile
from PIL import Image

from lvm_lightning.data.files.libraries import library

SUFFIXES = (".tif", ".tiff")
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = range(3)
_THUMBNAIL_OR_MASK = 0b101  # of NewSubfileType


class DeepPicture(NamedTuple):
    """A picture of more than 8 bits."""

    values: np.ndarray  # (channels, height, width)
    white: float  # on the whole range of its type
    orientation: int = 1  # as in EXIF


def page_numbers(file: Path) -> list[int]:
    """Return the positions of the pages that are pictures, and not another page's thumbnail or mask."""
    with tifffile.TiffFile(file) as stored:
        numbers = [
            number
            for number, page in enumerate(stored.pages)
            if not (number and page.aspage().subfiletype & _THUMBNAIL_OR_MASK)
        ]
        if not numbers:
            raise ValueError("it has no page")
        if (stored.imagej_metadata or {}).get("images", 1) > len(stored.pages):
            raise ValueError("it is an ImageJ stack without a page for each picture, as those over 4 GB are")
        return numbers


def are_deep(file: Path, numbers: list[int]) -> bool:
    with tifffile.TiffFile(file) as stored:
        return all(_is_deep(stored.pages[number].aspage()) for number in numbers)


def read_pages(file: Path, numbers: list[int]) -> Iterator[DeepPicture | Image.Image]:
    with ExitStack() as stack:
        stored, picture = stack.enter_context(tifffile.TiffFile(file)), None
        for number in numbers:
            if _is_deep(page := stored.pages[number].aspage()):
                yield _deep_picture(file, page)
            else:
                picture = picture or stack.enter_context(Image.open(file))
                picture.seek(number)
                yield picture


def _is_deep(page: Any) -> bool:
    return page.dtype not in (np.uint8, bool) and page.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB)


def _deep_picture(file: Path, page: Any) -> DeepPicture:
    if Image.MAX_IMAGE_PIXELS and page.imagelength * page.imagewidth > 2 * Image.MAX_IMAGE_PIXELS:  # as Pillow does
        raise ValueError(f"{page.imagelength:,} x {page.imagewidth:,} pixels are too many")
    is_compressed = page.compression not in (tifffile.COMPRESSION.NONE, tifffile.COMPRESSION.ADOBE_DEFLATE)
    if is_compressed or page.bitspersample % 8 or page.predictor == tifffile.PREDICTOR.FLOATINGPOINT:
        library("imagecodecs", file)
    values = page.asarray()
    values = np.moveaxis(values, page.axes.index("S"), 0) if "S" in page.axes else values[None]
    if len(values) in (2, 4) and values[-1].min() == values[-1].max():  # an alpha channel that hides nothing
        values = values[:-1]
    if values.ndim != 3 or len(values) not in (1, 3) or values.dtype.kind not in "iuf":
        raise ValueError(f"it has {len(values)} channels of {values.dtype}, and not grey or RGB numbers")
    white = 1 if values.dtype.kind == "f" else 2 ** min(16, page.bitspersample) - 1
    if page.photometric == _WHITE_IS_ZERO:
        values = (2**page.bitspersample - 1 if values.dtype.kind == "u" else white) - values
    return DeepPicture(values, white, int(page.tags.valueof("Orientation", 1)))
