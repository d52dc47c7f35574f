"""A folder of pictures, of mixed sizes and modes, is read and brought to one size."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from lvm_lightning.data.files import tiff
from lvm_lightning.data.files.disk import files_below
from lvm_lightning.data.files.table import Table
from lvm_lightning.data.files.tiff import DeepPicture
from lvm_lightning.errors import InputError

_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm")
_RESIZE = {"pad": ImageOps.pad, "crop": ImageOps.fit, "stretch": Image.Image.resize}
_ANIMATED = ("GIF", "PNG", "WEBP", "AVIF")
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # as Pillow weighs red, green and blue
_DARK = 1 / 16  # of white: 12 bits in a file of 16 get no brighter
MAX_BYTES = 8 * 2**30

Depth = Literal["auto", "8 bits", "as stored"]


def read_pictures(
    root: Path, height: int, width: int, mode: str, resize: str, depth: Depth = "auto", all_pages: bool = True
) -> tuple[Table, Tensor]:
    """Read all pictures below `root`, in the order of their names. The table has those, and notes for the user.

    Each page of a TIFF is a picture. If all have more than 8 bits, "auto" keeps their values as stored, in float32.
    """
    files, others = _list_files(root)
    pages = {file: _page_numbers(file)[: None if all_pages else 1] for file in files}
    folder = root if root.is_dir() else root.parent
    lines = [(file.relative_to(folder).as_posix(), number + 1) for file in files for number in pages[file]]
    names = pd.DataFrame(lines, range(1, len(lines) + 1), ["file", "page"])
    notes = [f"Files without a picture's ending are skipped: {len(others):,}, such as {p.name}." for p in others[:1]]
    if stacks := [file for file in files if len(pages[file]) > 1]:
        notes.append(f"Each page of a TIFF is a picture: {stacks[0].name} has {len(pages[stacks[0]]):,}.")
    _require_room(len(lines), height, width, 1)
    reader = _Reader(pages, (width, height), mode, resize)
    pixels = reader.as_stored() if depth != "8 bits" and reader.are_deep(required=depth == "as stored") else None
    if pixels is None:
        pixels = reader.in_8_bits(may_be_dark=depth == "8 bits")
    else:
        notes.append(
            f"The pixels have over 8 bits, and keep their values: {np.nanmin(pixels):g} to {np.nanmax(pixels):g}."
        )
    if mode != "colour" and all(np.array_equal(p[:1].repeat(len(p), 0), p, equal_nan=True) for p in pixels):
        pixels = np.ascontiguousarray(pixels[:, :1])
    return Table(names if stacks else names[["file"]], notes=notes + reader.notes()), torch.from_numpy(pixels)


def _require_room(count: int, height: int, width: int, bytes_each: int) -> None:
    if (needed := count * 3 * height * width * bytes_each) > MAX_BYTES:
        raise InputError(
            f"{count:,} pictures of {height} x {width} need {needed / 2**30:,.1f} GiB, "
            f"and the limit is {MAX_BYTES / 2**30:.0f} GiB; lower data.size."
        )


class _Reader:
    """Reads the pages of many files into one array."""

    def __init__(self, pages: dict[Path, list[int]], size: tuple[int, int], mode: str, resize: str) -> None:
        self.pages, self.size, self.mode, self.resize = pages, size, mode, resize
        self.animated: list[Path] = []
        self.brightest: dict[Path, float] = {}  # of the deep pictures that were brought to 8 bits, from 0 to 1

    def are_deep(self, required: bool) -> bool:
        for file, numbers in self.pages.items():
            with _reading(file):
                is_deep = tiff.are_deep(file, numbers) if _is_tiff(file) else _has_deep_mode(file)
            if required and not is_deep:
                raise InputError(
                    f"{file} has 8 bits, and the model was fitted on deeper pixels; give it in their unit."
                )
            if not is_deep:
                return False
        return True

    def as_stored(self) -> np.ndarray:
        def convert(file: Path, picture: Any) -> np.ndarray:
            values = picture.values.astype(np.float32)
            if np.isinf(values).any() or np.isnan(values).all():
                raise ValueError("it has infinite values, or none")
            if self.mode == "grey" and len(values) == 3:
                values = np.tensordot(_LUMA, values, 1)[None]
            return np.stack([self._resized(channel, picture.orientation) for channel in values])

        return self._read(convert, np.dtype(np.float32))

    def _resized(self, channel: np.ndarray, orientation: int) -> np.ndarray:
        low, high = np.fmin.reduce(channel, None), np.fmax.reduce(channel, None)
        padding = {"color": float(low)} if self.resize == "pad" else {}
        picture = _RESIZE[self.resize](_upright(Image.fromarray(channel), orientation), self.size, **padding)  # type: ignore[operator]
        return np.asarray(picture).clip(low, high)  # the interpolation overshoots at edges

    def in_8_bits(self, may_be_dark: bool) -> np.ndarray:
        def convert(file: Path, picture: Image.Image | DeepPicture) -> np.ndarray:
            if isinstance(picture, DeepPicture):
                self.brightest[file] = max(self.brightest.get(file, 0), picture.values.max() / picture.white)
            elif picture.format in _ANIMATED and getattr(picture, "is_animated", False):
                self.animated.append(file)
            picture = _as_rgb(file, picture, self.size, self.resize, "white")
            return np.asarray(picture.convert("L").convert("RGB") if self.mode == "grey" else picture).transpose(
                2, 0, 1
            )

        pixels = self._read(convert, np.dtype(np.uint8))
        if self._are_dark() and not may_be_dark:
            raise InputError(
                f"{min(self.brightest)} uses at most 12 of its 16 bits, and would be nearly black beside the 8-bit "
                "pictures. Give pictures of one depth: move either kind away, or convert it."
            )
        return pixels

    def _are_dark(self) -> bool:
        return 0 < max(self.brightest.values(), default=0) < _DARK

    def notes(self) -> list[str]:
        notes = []
        if self.animated:
            notes.append(f"Of an animation such as {min(self.animated).name}, only the first frame is read.")
        if self.brightest:
            dark = ", which leaves them nearly black" if self._are_dark() else ""
            notes.append(f"Deeper pictures, such as {min(self.brightest).name}, are brought to 8 bits{dark}.")
        return notes

    def _read(self, convert: Callable[[Path, Any], np.ndarray], kind: np.dtype) -> np.ndarray:
        (width, height), ends = self.size, np.cumsum([len(numbers) for numbers in self.pages.values()])
        _require_room(int(ends[-1]), height, width, kind.itemsize)
        pixels = np.empty((ends[-1], 3, height, width), kind)

        def read(file: Path, end: int) -> None:
            numbers = self.pages[file]
            with _reading(file):
                for row, picture in enumerate(_pages(file, numbers, self.size), end - len(numbers)):
                    pixels[row] = convert(file, picture)

        with ThreadPoolExecutor() as pool:
            list(pool.map(read, self.pages, ends))
        return pixels


def read_mask(path: Path, shape: tuple[int, ...], resize: str) -> Tensor:
    """Read where the holes are in images of this shape: a picture that is white there, or a .npy that is not 0."""
    count, _, height, width = shape
    if path.suffix.lower() != ".npy":
        with _reading(path):
            pages = _pages(path, _page_numbers(path), size := (width, height))
            holes = np.array([_as_rgb(path, page, size, resize, "black").convert("L") for page in pages]) > 127
        holes = holes[0] if len(holes) == 1 else holes
    else:
        try:
            holes = np.load(path) != 0
        except (OSError, ValueError, TypeError, EOFError) as error:
            raise InputError(f"Cannot read mask={path} as an array: {error}") from None
    if holes.shape not in ((height, width), (count, height, width), (count, 1, height, width), tuple(shape)):
        raise InputError(
            f"mask={path} has shape {holes.shape}; it must be {(height, width)}, or {(count, height, width)}."
        )
    if not holes.any():
        raise InputError(f"mask={path} marks no pixel; make the holes white, or in a .npy 1.")
    return torch.from_numpy(holes[:, None] if holes.ndim == 3 else holes)


def _list_files(folder: Path) -> tuple[list[Path], list[Path]]:
    """List pictures and other files, without the hidden ones that operating systems leave behind."""
    if folder.is_file() and _is_tiff(folder):
        return [folder], []
    if not folder.is_dir():
        raise InputError(
            f"data.root={folder} is not a folder or a TIFF; point it at the folder that holds the pictures."
        )
    files = [file for file in files_below(folder) if file.is_file()]
    pictures = [file for file in files if file.suffix.lower() in _SUFFIXES]
    if not pictures:
        raise InputError(f"{folder} holds no pictures ({' '.join(_SUFFIXES)}); check data.root.")
    return pictures, [file for file in files if file.suffix.lower() not in _SUFFIXES]


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Pillow, tifffile and their codecs share no narrower base
        raise InputError(f"{file} cannot be read as a picture ({error}); repair it or move it away.") from error


def _is_tiff(file: Path) -> bool:
    return file.suffix.lower() in tiff.SUFFIXES


def _has_deep_mode(file: Path) -> bool:
    with Image.open(file) as stored:
        return stored.mode[0] in "IF"


def _page_numbers(file: Path) -> list[int]:
    with _reading(file):
        return tiff.page_numbers(file) if _is_tiff(file) else [0]


def _pages(file: Path, numbers: list[int], size: tuple[int, int]) -> Iterator[Image.Image | DeepPicture]:
    if _is_tiff(file):
        yield from tiff.read_pages(file, numbers)
        return
    with Image.open(file) as stored:
        stored.draft(None, (2 * max(size),) * 2)  # a JPEG then decodes at a fraction of its size
        if stored.mode[0] in "IF":
            yield DeepPicture(np.asarray(ImageOps.exif_transpose(stored))[None], 1 if stored.mode == "F" else 65535)
        else:
            yield stored


def _upright(picture: Image.Image, orientation: int) -> Image.Image:
    picture.getexif()[ExifTags.Base.Orientation] = orientation
    return ImageOps.exif_transpose(picture)


def _as_rgb(
    file: Path, picture: Image.Image | DeepPicture, size: tuple[int, int], resize: str, background: str
) -> Image.Image:
    """Return a picture as upright 8-bit RGB of that size, with anything transparent laid over the background."""
    upright = _to_8_bits(file, picture) if isinstance(picture, DeepPicture) else ImageOps.exif_transpose(picture)
    opaque = Image.alpha_composite(Image.new("RGBA", upright.size, background), upright.convert("RGBA")).convert("RGB")
    return _RESIZE[resize](opaque, size)  # type: ignore[operator]


def _to_8_bits(file: Path, picture: DeepPicture) -> Image.Image:
    """Pillow's own conversion clips deeper pictures at 255."""
    values = picture.values / picture.white
    if not (values.min() >= 0 and values.max() <= 1):
        raise InputError(
            f"{file} has values that are not between 0 and {picture.white}, so it has no place among 8-bit pictures. "
            "Give pictures of one depth: move it away, or convert it."
        )
    levels = np.rint(values * 255).astype(np.uint8)
    return _upright(Image.fromarray(levels[0] if len(levels) == 1 else levels.transpose(1, 2, 0)), picture.orientation)
