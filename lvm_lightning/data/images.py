"""The named image sets, as uint8 tensors (n, channels, height, width)."""

import gzip
import tarfile
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch

from lvm_lightning._options import Fraction, Seed, checked
from lvm_lightning.data.columns.conditions import choose_conditions
from lvm_lightning.data.columns.targets import of_pictures, with_targets
from lvm_lightning.data.columns.unusable import UNUSABLE_CONDITION, refuse
from lvm_lightning.data.files.table import Table
from lvm_lightning.data.schema import Needs, Schema
from lvm_lightning.data.splits.division import Division, Holdout
from lvm_lightning.data.splits.parts import Part, Splits
from lvm_lightning.data.splits.prepare import split_rows
from lvm_lightning.data.splits.units import copied_pictures
from lvm_lightning.errors import InputError

_TORCHVISION_NAMES = {"mnist": "MNIST", "fashion_mnist": "FashionMNIST", "cifar10": "CIFAR10"}


ByLabel = Literal["label"] | None  # the one condition that an image set has


def conditioned_on_labels(splits: Splits, condition: ByLabel, needs: Needs) -> Splits:
    if condition is None or not needs.conditions:
        refuse([UNUSABLE_CONDITION] if condition else [], needs)
        return splits
    if splits.train.labels is None:
        raise InputError(
            f"data.condition=label needs labels, and {splits.source} has none; put each kind in a subfolder."
        )
    labels = np.concatenate([part.labels for part in splits.parts.values()])  # type: ignore[type-var]
    columns, values = choose_conditions(Table(pd.DataFrame({"label": labels}), splits.source), ["label"], {})
    by_part = zip(splits.parts.items(), values.split([len(part) for part in splits.parts.values()]), strict=True)
    parts = {name: replace(part, conditions=own) for (name, part), own in by_part}
    return replace(splits, schema=replace(splits.schema, conditions=columns), parts=parts)


def split_with_targets(
    source: str, images: Part, targets: Table, needs: Needs, holdout: Holdout, noise_std: str | None = None
) -> Splits:
    """Divide images that are the inputs of a model that predicts. `targets` has a row for each."""
    if not needs.pictures:
        raise InputError(f"{source} holds images, which only gp with a network takes as inputs; else flatten them.")
    shape = tuple(images.rows.shape[1:])
    pixels = Schema(shape).flatten(images.rows, torch.float64)
    schema, rows = with_targets(of_pictures(shape), pixels, targets, needs, noise_std)
    return split_rows(source, schema, replace(_with_units(images, needs, holdout), rows=rows), needs, holdout)


def _with_units(images: Part, needs: Needs, holdout: Holdout) -> Part:
    return replace(images, units=copied_pictures(images.rows)) if needs.infers and holdout.takes_rows(needs) else images


def split_images(source: str, images: Part, needs: Needs, holdout: Holdout) -> Splits:
    if needs.target or needs.time:
        other = ", or data=image_folder with data.row_table and data.target" if needs.pictures else ""
        raise InputError(f"{source} holds images, and this model takes a table; use data=table{other}.")
    images = _with_units(images, needs, holdout)
    division = Division(len(images), needs, holdout, images.units, images.conditions)
    return Splits(
        source, replace(Schema.of_images(images.rows), inferred=needs.infers), division.parts_of(images), division.notes
    )


@checked
def digits(
    needs: Needs,
    *,
    val_fraction: Fraction | None = 0.1,
    test_fraction: Fraction | None = 0.1,
    split_seed: Seed = 0,
    condition: ByLabel = None,
) -> Splits:
    """Load the 1,797 digits of 8 x 8 pixels that ship inside scikit-learn."""
    from sklearn.datasets import load_digits

    bundled = load_digits()
    pixels = torch.from_numpy(np.rint(bundled.images * (255 / 16)).astype(np.uint8))[:, None]
    splits = split_images(
        "digits", Part(pixels, bundled.target), needs, Holdout(val_fraction, test_fraction, split_seed)
    )
    return conditioned_on_labels(splits, condition, needs)


@checked
def torchvision_images(
    needs: Needs,
    *,
    name: Literal["mnist", "fashion_mnist", "cifar10"],
    root: str,
    val_fraction: Fraction | None = 0.05,
    split_seed: Seed = 0,
    condition: ByLabel = None,
) -> Splits:
    """Load a data set with its official test part from `root`, downloading it there if need be."""
    from torchvision import datasets

    dataset = getattr(datasets, _TORCHVISION_NAMES[name])
    folder = Path(root).expanduser()
    with tempfile.TemporaryDirectory() as scratch:
        # The originals may be read-only, so they are unpacked elsewhere.
        unpacked = _unpack_originals(dataset, folder, Path(scratch))
        try:
            train, test = (
                _as_part(dataset(scratch if unpacked else folder, train=train, download=not unpacked))
                for train in (True, False)
            )
        except (RuntimeError, OSError, EOFError) as error:
            raise InputError(
                f"{name} is not under {folder} and could not be downloaded into it "
                f"({str(error).strip().splitlines()[-1]}). "
                f"Set data.root to a folder that holds {', '.join(_originals(dataset))}."
            ) from error
    splits = split_images(name, train, needs, Holdout(val_fraction, None, split_seed))
    splits.parts["test"] = test
    return conditioned_on_labels(splits, condition, needs)


def _originals(dataset: Any) -> list[str]:
    return [file for file, _ in dataset.resources] if hasattr(dataset, "resources") else [dataset.filename]


def _unpack_originals(dataset: Any, folder: Path, scratch: Path) -> bool:
    """Lay the original files in `folder` out as torchvision expects them; False where any is absent."""
    raw = Path(dataset.__name__, "raw")
    for place in (folder, folder / raw):
        files = [place / name for name in _originals(dataset)]
        if all(file.is_file() for file in files):
            break
    else:
        return False
    (scratch / raw).mkdir(parents=True)
    for file in files:
        try:
            if file.name.endswith(".tar.gz"):
                with tarfile.open(file) as archive:
                    archive.extractall(scratch, filter="data")
            else:
                (scratch / raw / file.stem).write_bytes(gzip.decompress(file.read_bytes()))
        except Exception as error:  # gzip, zlib and tarfile share no narrower base
            raise InputError(f"{file} cannot be unpacked ({error}); fetch it again.") from error
    return True


def _as_part(dataset: Any) -> Part:
    pixels = torch.as_tensor(dataset.data)
    pixels = pixels[:, None] if pixels.ndim == 3 else pixels.permute(0, 3, 1, 2).contiguous()
    return Part(pixels, np.array(dataset.classes)[np.array(torch.as_tensor(dataset.targets).tolist())])
