"""Checkpoint files: written atomically, marked with a format version, and read without running code."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import CheckpointIO

from lvm_lightning.core.training.upgrades import FORMAT_VERSION, STEPS, upgrade
from lvm_lightning.data.files.disk import atomic_write
from lvm_lightning.errors import InputError

KEY = "lvm_lightning"
UNSTARTED = "unstarted"  # marks a state from before the first epoch, which is good only to resume from


def write(checkpoint: dict[str, Any], path: Path) -> None:
    with atomic_write(path) as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:  # torch reports a full disk as an obscure failure to close its archive
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def read(path: Path) -> dict[str, Any]:
    """Return the file's contents, in the current format."""
    if not path.is_file():
        raise InputError(f"There is no checkpoint file at {path}; a run's folder holds model.ckpt and last.ckpt.")
    with _reading(path):
        _verify_checksums(path)
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    _bring_up_to_date(checkpoint, path)
    return checkpoint


def adopt(checkpoint: dict[str, Any], path: str) -> None:
    """Check and upgrade in place, as `read` does, what another reader has loaded, perhaps from a URL."""
    if Path(path).is_file():
        with _reading(path):
            _verify_checksums(path)
    _bring_up_to_date(checkpoint, path)


@contextmanager
def _reading(path: str | Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except PermissionError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:  # a damaged file can fail anywhere in the unpickler
        raise InputError(f"{path} is damaged or is not a checkpoint of lvm_lightning.") from error


def _verify_checksums(path: str | Path) -> None:
    """Verify the archive's checksums, which torch does not look at."""
    with zipfile.ZipFile(path) as archive:
        if archive.testzip() is not None:
            raise zipfile.BadZipFile


def _bring_up_to_date(checkpoint: dict[str, Any], path: str | Path) -> None:
    with _reading(path):
        version = int(checkpoint[KEY]["format_version"])
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade lvm_lightning."
        )
    if version not in (*STEPS, FORMAT_VERSION):
        raise InputError(f"{path} has format version {version}, which no release has written; fit the model again.")
    if not {"model", "options", "own_parts", "schema"} <= checkpoint[KEY].keys():
        raise InputError(f"{path} is damaged: the description of its model is incomplete.")
    if version < FORMAT_VERSION:
        with _reading(path):
            upgrade(checkpoint[KEY], checkpoint["state_dict"])


class AtomicCheckpointIO(CheckpointIO):
    """Lightning's own writer goes through the temp folder, and swallows a PermissionError."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        write(checkpoint, Path(path))

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return read(Path(path))

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)
