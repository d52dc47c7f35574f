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
    """Open a file that replaces `path` once it is complete. It lies beside `path`, so that the move is atomic."""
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
    """List the files, also behind symbolic links, which `rglob` skips. Hidden files and loops are left out."""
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
    """Remove the unfinished files that a killed process left."""
    for draft in folder.glob(f"**/.{'[0-9a-f]' * 32}.tmp"):
        draft.unlink(missing_ok=True)


def natural_order(name: object) -> str:
    """Return a key by which part-2 comes before part-10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(name))
