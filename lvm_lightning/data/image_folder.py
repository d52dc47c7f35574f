"""A user's own pictures, of mixed sizes and modes, brought to one size."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
from pydantic import PositiveInt

from lvm_lightning._options import Fraction, Seed, checked
from lvm_lightning.data.files.options import Names, ReadOptions
from lvm_lightning.data.files.pictures import Depth, read_pictures
from lvm_lightning.data.files.read import read_cells
from lvm_lightning.data.files.table import Table
from lvm_lightning.data.images import ByLabel, conditioned_on_labels, split_images, split_with_targets
from lvm_lightning.data.parsing.cells import typed
from lvm_lightning.data.schema import Needs
from lvm_lightning.data.splits.division import Holdout
from lvm_lightning.data.splits.parts import Part, Splits
from lvm_lightning.errors import InputError


@checked
def image_folder(
    needs: Needs,
    *,
    root: str,
    size: PositiveInt | tuple[PositiveInt, PositiveInt] = 32,
    mode: Literal["auto", "grey", "colour"] = "auto",
    resize: Literal["pad", "crop", "stretch"] = "pad",
    val_fraction: Fraction | None = None,
    test_fraction: Fraction | None = None,
    split_seed: Seed = 0,
    condition: ByLabel = None,
    row_table: str | None = None,
    target: Names | None = None,
) -> Splits:
    height, width = (size, size) if isinstance(size, int) else size
    depth: Depth = "auto" if needs.infers else "8 bits"  # a resumed fit gets its pictures as it had them
    files, pixels = read_pictures(Path(root).expanduser(), height, width, mode, resize, depth, all_pages=needs.infers)
    labels = np.array([Path(name).parent.as_posix() for name in files.frame["file"]])
    images = Part(pixels, labels if len(set(labels)) > 1 else None, files.frame)
    holdout = Holdout(val_fraction, test_fraction, split_seed)
    if row_table is None and target is None:
        splits = split_images(root, images, needs, holdout)
    elif row_table and target and needs.pictures:
        splits = split_with_targets(root, images, _targets(row_table, target, files), needs, holdout)
    else:
        raise InputError("data.row_table and data.target go together, and with model=gp and a model.network.")
    reading = {"resize": resize} | ({"depth": "as stored"} if pixels.is_floating_point() else {})
    schema = replace(splits.schema, keys=tuple(files.frame), reading=reading)
    return conditioned_on_labels(replace(splits, schema=schema, notes=files.notes + splits.notes), condition, needs)


def _targets(row_table: str, names: list[str], files: Table) -> Table:
    """Read each picture's targets from the line that names it in the column `file`, and `page` for a stack."""
    cells = read_cells(Path(row_table).expanduser(), options := ReadOptions(), keep_as_text=["file"])
    file, names = cells.find("file", "data.row_table"), [cells.find(name, "data.target") for name in names]
    named = cells.frame[file].astype("str").str.strip().str.replace("\\", "/")
    pictures = files.frame["file"]
    if "page" in files.frame:
        pages = typed(cells, {(page := cells.find("page", "a TIFF of several pages")): "real"}, options).frame[page]
        named += ", page " + pages.fillna(1).map("{:g}".format)
        pictures = pictures + ", page " + files.frame["page"].astype("str")
    for row in named.index[~named.isin(pictures)][:1]:
        raise InputError(
            f"{cells.where(row, file)}: {named[row]!r} is no picture below data.root; correct or remove it."
        )
    for row in named.index[named.duplicated()][:1]:
        raise InputError(f"{cells.where(row, file)}: {named[row]!r} is there twice; remove one of its lines.")
    for absent in pictures[~pictures.isin(named)][:1]:
        raise InputError(f"{row_table} has no line for {absent!r}; add one, with an empty target if it has none.")
    values = typed(cells, dict.fromkeys(names, "real"), options)
    rows = pd.Series(named.index, named)[pictures]
    return replace(values, frame=values.frame.loc[rows, names])
