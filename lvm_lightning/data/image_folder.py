"""A user's own pictures, of mixed sizes and modes, brought to one size."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import PositiveInt

from lvm_lightning._options import Fraction, Seed, checked
from lvm_lightning.data.files.pictures import read_pictures
from lvm_lightning.data.images import ByLabel, conditioned_on_labels, split_images
from lvm_lightning.data.schema import Needs
from lvm_lightning.data.splits.division import Holdout
from lvm_lightning.data.splits.parts import Part, Splits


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
) -> Splits:
    height, width = (size, size) if isinstance(size, int) else size
    files, pixels = read_pictures(Path(root).expanduser(), height, width, mode, resize)
    labels = np.array([Path(name).parent.as_posix() for name in files.frame["file"]])
    images = Part(pixels, labels if len(set(labels)) > 1 else None, files.frame)
    splits = split_images(root, images, needs, Holdout(val_fraction, test_fraction, split_seed))
    schema = replace(splits.schema, keys=("file",), reading={"resize": resize})
    return conditioned_on_labels(replace(splits, schema=schema, notes=files.notes + splits.notes), condition, needs)
