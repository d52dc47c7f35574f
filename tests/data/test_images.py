import gzip
import io
import pickle
import struct
import tarfile
import urllib.error
import urllib.request

import numpy as np
import pytest
from PIL import Image
from torchvision import datasets

from lvm_lightning.data.image_folder import image_folder
from lvm_lightning.data.images import torchvision_images
from lvm_lightning.data.schema import Needs
from lvm_lightning.errors import InputError

PIXELS = np.random.default_rng(0).integers(256, size=(6, 3, 32, 32), dtype=np.uint8)


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    def refuse(*args, **kwargs):
        raise urllib.error.URLError("offline")

    monkeypatch.setattr(urllib.request, "urlopen", refuse)


def write_idx_files(folder):
    for prefix in ("train", "t10k"):
        images = struct.pack(">4i", 2051, 6, 32, 32) + PIXELS[:, 0].tobytes()
        (folder / f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        labels = struct.pack(">2i", 2049, 6) + bytes(range(6))
        (folder / f"{prefix}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))


@pytest.mark.parametrize(("name", "label"), [("mnist", "1 - one"), ("fashion_mnist", "Trouser")])
def test_original_files_are_read_and_nothing_is_written_beside_them(tmp_path, name, label):
    write_idx_files(tmp_path)
    splits = torchvision_images(Needs(), name=name, root=str(tmp_path), val_fraction=0)
    assert np.array_equal(splits.parts["test"].rows, PIXELS[:, :1]) and splits.train.labels[1] == label
    assert len(list(tmp_path.iterdir())) == 4


def test_cifar_is_read_from_its_archive(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda path, md5: str(path).count("batches") > 0)
    batch = {"data": PIXELS.reshape(6, -1), "labels": [0, 1] * 3, "label_names": ["cat", "dog"]}
    with tarfile.open(tmp_path / "cifar-10-python.tar.gz", "w:gz") as archive:
        for name in [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch", "batches.meta"]:
            member = tarfile.TarInfo(f"cifar-10-batches-py/{name}")
            member.size = len(contents := pickle.dumps(batch))
            archive.addfile(member, io.BytesIO(contents))
    splits = torchvision_images(Needs(), name="cifar10", root=str(tmp_path), val_fraction=0)
    assert len(splits.train) == 30 and np.array_equal(splits.parts["test"].rows, PIXELS)


@pytest.mark.parametrize("name", ["mnist", "cifar10"])
def test_neither_files_nor_network_gives_one_message(tmp_path, name, capsys):
    with pytest.raises(InputError, match=r"could not be downloaded.*Set data.root to a folder that holds .*\.gz"):
        torchvision_images(Needs(), name=name, root=str(tmp_path))
    assert capsys.readouterr() == ("", "")


def test_a_damaged_original_is_named(tmp_path):
    write_idx_files(tmp_path)
    (tmp_path / "t10k-images-idx3-ubyte.gz").write_bytes(b"<html>")
    with pytest.raises(InputError, match="t10k-images-idx3-ubyte.gz cannot be unpacked"):
        torchvision_images(Needs(), name="mnist", root=str(tmp_path))


def test_a_folder_of_mixed_sizes_and_modes(tmp_path):
    pictures = {
        "a/1.PNG": (Image.new("RGB", (40, 90), (200, 10, 30)), [200, 10, 30]),
        "a/2.png": (Image.new("RGBA", (5, 5), (0, 0, 0, 0)), [255] * 3),
        "a/3.gif": (Image.new("RGB", (9, 7), (0, 255, 0)).convert("P"), [0, 255, 0]),
        "b é/4.tif": (Image.new("CMYK", (9, 9), (255, 0, 0, 0)), [0, 255, 255]),
        "b é/5.png": (Image.fromarray(np.full((20, 20), 257 * 100, dtype=np.uint16)), [100] * 3),
        "b é/6.bmp": (Image.new("1", (3, 3), 1), [255] * 3),
    }
    for name, (picture, _) in pictures.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        picture.save(tmp_path / name)
    (tmp_path / "notes.txt").touch()
    (tmp_path / "a/._1.png").touch()
    splits = image_folder(Needs(), root=str(tmp_path), size=(12, 16))
    assert splits.schema.shape == (3, 12, 16)
    assert splits.train.rows[:, :, 6, 8].tolist() == [colour for _, colour in pictures.values()]
    assert splits.train.labels.tolist() == ["a"] * 3 + ["b é"] * 3
    assert "1, such as notes.txt" in splits.notes[0]


def test_grey_pictures_stay_grey_and_photographs_are_turned_upright(tmp_path):
    sideways, exif = np.zeros((16, 16), dtype=np.uint8), Image.Exif()
    sideways[:, :8], exif[274] = 255, 6
    Image.fromarray(sideways).save(tmp_path / "photo.jpg", exif=exif)
    rows = image_folder(Needs(), root=str(tmp_path), size=16).train.rows
    assert rows.shape == (1, 1, 16, 16) and rows[0, 0, :6].min() > 240 and rows[0, 0, 10:].max() < 15


def test_folder_mistakes_are_named(tmp_path):
    with pytest.raises(InputError, match="is not a folder"):
        image_folder(Needs(), root=str(tmp_path / "absent"))
    with pytest.raises(InputError, match="holds no pictures"):
        image_folder(Needs(), root=str(tmp_path))
    (tmp_path / "broken.png").write_text("not a picture")
    with pytest.raises(InputError, match="broken.png cannot be read"):
        image_folder(Needs(), root=str(tmp_path))
    with pytest.raises(InputError, match="lower data.size"):
        image_folder(Needs(), root=str(tmp_path), size=100_000)
