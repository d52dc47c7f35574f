"""A folder of pictures, of mixed sizes and modes, is read and brought to one size."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageOps
from torch import Tensor

from lvm_lightning.data.files.disk import files_below
from lvm_lightning.data.files.table import Table
from lvm_lightning.errors import InputError

_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm")
_RESIZE = {"pad": ImageOps.pad, "crop": ImageOps.fit, "stretch": Image.Image.resize}
MAX_BYTES = 8 * 2**30


def read_pictures(folder: Path, height: int, width: int, mode: str, resize: str) -> tuple[Table, Tensor]:
    """Read all pictures below `folder`, in the order of their names. Also return notes for the user."""
    pictures, others = _list_files(folder)
    if (needed := len(pictures) * 3 * height * width) > MAX_BYTES:
        raise InputError(
            f"{len(pictures):,} pictures of {height} x {width} need {needed / 2**30:,.1f} GiB, "
            f"and the limit is {MAX_BYTES / 2**30:.0f} GiB; lower data.size."
        )
    pixels = np.empty((len(pictures), 3, height, width), dtype=np.uint8)

    def read(number: int) -> None:
        picture = _open(pictures[number], (width, height), resize)
        if mode == "grey":
            picture = picture.convert("L").convert("RGB")
        pixels[number] = np.asarray(picture).transpose(2, 0, 1)

    with ThreadPoolExecutor() as pool:
        list(pool.map(read, range(len(pictures))))
    if mode != "colour" and all((picture == picture[0]).all() for picture in pixels):
        pixels = pixels[:, :1].copy()

    names = pd.DataFrame({"file": [p.relative_to(folder).as_posix() for p in pictures]}, range(1, len(pixels) + 1))
    notes = [f"Files without a picture's ending are skipped: {len(others):,}, such as {p.name}." for p in others[:1]]
    return Table(names, notes=notes), torch.from_numpy(pixels)


def read_mask(path: Path, shape: tuple[int, ...], resize: str) -> Tensor:
    """Read where the holes are in images of this shape: a picture that is white there, or a .npy that is not 0."""
    count, _, height, width = shape
    if path.suffix.lower() != ".npy":
        holes = np.asarray(_open(path, (width, height), resize, "black").convert("L")) > 127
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
    if not folder.is_dir():
        raise InputError(f"data.root={folder} is not a folder; point it at the folder that holds the pictures.")
    files = [file for file in files_below(folder) if file.is_file()]
    pictures = [file for file in files if file.suffix.lower() in _SUFFIXES]
    if not pictures:
        raise InputError(f"{folder} holds no pictures ({' '.join(_SUFFIXES)}); check data.root.")
    return pictures, [file for file in files if file.suffix.lower() not in _SUFFIXES]


def _open(file: Path, size: tuple[int, int], resize: str, background: str = "white") -> Image.Image:
    """Open a picture as upright 8-bit RGB, with anything transparent laid over the background."""
    try:
        with Image.open(file) as stored:
            stored.draft(None, (2 * max(size),) * 2)  # a JPEG then decodes at a fraction of its size
            picture = _to_8_bits(ImageOps.exif_transpose(stored)).convert("RGBA")
        opaque = Image.alpha_composite(Image.new("RGBA", picture.size, background), picture).convert("RGB")
        return _RESIZE[resize](opaque, size)  # type: ignore[operator]
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{file} cannot be read as a picture ({error}); repair it or move it away.") from error


def _to_8_bits(picture: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deeper pictures at 255."""
    if picture.mode[0] not in "IF":
        return picture
    white = 1 if picture.mode == "F" else 65535
    values = np.asarray(picture) / white
    if not (values.min() >= 0 and values.max() <= 1):
        raise ValueError(f"its values are not all between 0 and {white}")
    return Image.fromarray(np.rint(values * 255).astype(np.uint8))
