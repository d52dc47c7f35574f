"""Files: writing one so that it is whole or absent, listing a folder's, and putting their names in order."""

import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from lvm_lightning.errors import InputError


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A file that replaces `path` once it is complete. It lies beside `path`: only then is the move atomic."""
    target = path.resolve()  # a link stays a link
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("xb") as file:
            if target.exists():
                target.open("r+b").close()  # a move would replace a read-only file
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. An earlier file there is unchanged.") from error
    finally:
        with suppress(OSError):
            draft.unlink()


def files_below(folder: Path, _above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Also those behind symbolic links, which `rglob` passes over, but not hidden ones, nor any round a loop."""
    if (real := folder.resolve()) in _above:
        return
    try:
        entries = [entry for entry in sorted(folder.iterdir()) if not entry.name.startswith(".")]
    except OSError as error:
        raise InputError(f"Cannot read the folder {folder}: {error.strerror}.") from error
    for entry in entries:
        if not entry.exists():
            raise InputError(f"{entry} is a link that leads nowhere; mend it or remove it.")
        yield from files_below(entry, (*_above, real)) if entry.is_dir() else [entry]


def remove_drafts(folder: Path) -> None:
    """Those that a killed process left."""
    for draft in folder.glob(f"**/.{'[0-9a-f]' * 32}.tmp"):
        draft.unlink(missing_ok=True)


def natural_order(name: object) -> str:
    """A key by which part-2 comes before part-10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(name))
