import errno
import os
import sys

import pytest
import torch

from lvm_lightning.core.training import checkpoints
from lvm_lightning.core.training.fit import fit
from lvm_lightning.data.images import digits
from lvm_lightning.errors import InputError
from lvm_lightning.models import VAEModule


@pytest.fixture(scope="module")
def module():
    module = VAEModule(hidden=[4], latent_dim=2)
    fit(module, digits(module.needs), max_epochs=1)
    return module


@pytest.fixture
def path(module, tmp_path):
    module.save(tmp_path / "model.ckpt")
    return tmp_path / "model.ckpt"


def test_a_checkpoint_is_plain_data_with_a_version(path):
    assert torch.load(path, weights_only=True)["lvm_lightning"]["format_version"] == 6


def test_loading_leaves_the_generator_alone(path):
    before = torch.get_rng_state()
    VAEModule.load_from_checkpoint(path)
    assert torch.equal(before, torch.get_rng_state())


def test_a_full_disk_keeps_the_earlier_file(module, path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InputError, match="No space left"):
        checkpoints.write({"other": 1}, path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.write_bytes(path.read_bytes()[:500]),
        lambda path: path.write_text("a,b\n1,2\n"),
        lambda path: torch.save({"state_dict": {}}, path),
        lambda path: torch.save(torch.nn.Linear(1, 1), path),
    ],
)
def test_a_damaged_or_foreign_file_is_refused(path, spoil):
    spoil(path)
    with pytest.raises(InputError, match="damaged or is not a checkpoint"):
        VAEModule.load_from_checkpoint(path)


def test_a_newer_format_is_refused(path):
    checkpoint = checkpoints.read(path)
    checkpoint[checkpoints.KEY]["format_version"] += 1
    checkpoints.write(checkpoint, path)
    with pytest.raises(InputError, match="upgrade"):
        VAEModule.load_from_checkpoint(path)


def test_a_name_in_the_file_is_never_imported(path):
    checkpoints.write(checkpoints.read(path) | {"hyper_parameters": {"_instantiator": "this.s"}}, path)
    VAEModule.load_from_checkpoint(path)
    assert "this" not in sys.modules
