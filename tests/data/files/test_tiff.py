import sys

import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import Image

from lvm_lightning.data.image_folder import image_folder
from lvm_lightning.data.schema import Needs
from lvm_lightning.errors import InputError

STACK = np.random.default_rng(0).integers(0, 4096, (12, 8, 8)).astype(np.uint16)


def read(root, needs=Needs(), **options):  # noqa: B008
    return image_folder(needs, root=str(root), **{"size": 8} | options)


@pytest.mark.parametrize(
    ("pixels", "layout"),
    [
        (STACK, {}),
        (STACK, {"bitspersample": 12}),
        (STACK, {"compression": "lzw", "byteorder": ">"}),
        (STACK.astype(np.uint32) * 2**20, {}),
        (STACK.astype(np.int32) - 1000, {}),
        (STACK / 8 - 100, {}),
        ((STACK // 16).astype(np.uint8), {}),
    ],
    ids=["12 bits in 16", "12 bits", "lzw", "uint32", "int32", "float", "8 bits"],
)
def test_each_page_is_a_picture_with_its_own_values(tmp_path, pixels, layout):
    tifffile.imwrite(tmp_path / "s.tif", pixels, **layout)
    part = read(tmp_path).train
    np.testing.assert_array_equal(part.rows[:, 0], pixels)
    assert part.keys["page"].tolist() == list(range(1, 13))


def test_deep_colour_is_turned_upright_and_a_thumbnail_is_no_picture(tmp_path):
    with tifffile.TiffWriter(tmp_path / "c.tif") as file:
        file.write(STACK[:3].transpose(1, 2, 0), photometric="rgb", extratags=[(274, "H", 1, 3)])
        file.write(np.zeros((2, 2), np.uint8), subfiletype=1)
    np.testing.assert_array_equal(read(tmp_path).train.rows, STACK[None, :3, ::-1, ::-1])


def test_resizing_stays_within_a_pictures_values(tmp_path):
    tifffile.imwrite(tmp_path / "edge.tif", np.repeat([[1000, 1000, 3000, 3000]], 2, 0).astype(np.uint16))
    rows = read(tmp_path).train.rows
    assert (rows.min(), rows.max()) == (1000, 3000)


@pytest.mark.parametrize("pixels", [STACK[0], STACK[0].astype(np.float32)])
def test_pictures_without_a_common_scale_are_refused(tmp_path, pixels):
    tifffile.imwrite(tmp_path / "deep.tif", pixels)
    Image.new("L", (8, 8)).save(tmp_path / "plain.png")
    with pytest.raises(InputError, match="deep.tif.*one depth"):
        read(tmp_path)


def test_a_resumed_fit_gets_the_first_page_in_8_bits(tmp_path):
    tifffile.imwrite(tmp_path / "s.tif", STACK)
    np.testing.assert_array_equal(read(tmp_path, Needs(infers=False)).train.rows[:, 0], np.rint(STACK[:1] / 257))


def test_each_page_has_its_own_target(tmp_path):
    tifffile.imwrite(tmp_path / "s.tif", STACK)
    pd.DataFrame({"file": "s.tif", "page": range(12, 0, -1), "y": np.arange(12) / 2}).to_csv(tmp_path / "y.csv")
    splits = read(
        tmp_path / "s.tif", Needs(target="real", pictures=True), row_table=str(tmp_path / "y.csv"), target="y"
    )
    assert splits.train.rows[:, -1].tolist() == (np.arange(12)[::-1] / 2).tolist()


def test_new_pictures_are_read_in_the_unit_of_the_training_ones(tmp_path, run, predicted):
    tifffile.imwrite(path := tmp_path / "s.tif", STACK)
    tifffile.imwrite(tmp_path / "one.tif", STACK[5].astype(np.float32))
    folder, _ = run(
        "model=ppca", "model.latent_dim=2", "data=image_folder", f"data.root={path}", "data.size=8", "report=false"
    )
    embedding = predicted(folder, "embed", path).set_index("page")
    assert predicted(folder, "embed", tmp_path / "one.tif")["z1"].item() == pytest.approx(embedding["z1"][6], abs=1e-5)
    tifffile.imwrite(tmp_path / "one.tif", STACK[5].astype(np.uint8))
    with pytest.raises(InputError, match="one.tif has 8 bits"):
        predicted(folder, "embed", tmp_path / "one.tif")


def test_a_missing_codec_is_named(tmp_path, monkeypatch):
    tifffile.imwrite(tmp_path / "s.tif", STACK, compression="lzw")
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    with pytest.raises(InputError, match="pip install imagecodecs"):
        read(tmp_path)
