"""One folder for one run: finding a new folder, and moving an earlier run out of a used one."""

import shutil
from collections.abc import Iterable, Mapping
from itertools import count
from pathlib import Path
from typing import Any

# What a run writes, as patterns. A user's other files in the folder stay where they are.
OF_A_RUN = (
    *("run.json", "metrics.json", "scores.npz", "model.ckpt", "last.ckpt", "report.html", "results"),
    *("events.out.tfevents.*", "projector_config.pbtxt", "[0-9][0-9][0-9][0-9][0-9]*/latent"),
    "checkpoints/epoch=*.ckpt",
)
OF_HYDRA = (".hydra", "train.log")


def new_folder(wanted: Path) -> Path:
    """Make that folder or, if it exists, the first of wanted-2, wanted-3, ... that does not. Only one process can."""
    wanted.parent.mkdir(parents=True, exist_ok=True)
    for number in count(1):
        folder = wanted if number == 1 else wanted.with_name(f"{wanted.name}-{number}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        break
    return folder


def paths_in(option: Any) -> list[Any]:
    """List the files of an option that names none, one or several."""
    if isinstance(option, str) or not isinstance(option, Iterable):
        return [option]
    return list(option.values() if isinstance(option, Mapping) else option)


def set_earlier_run_aside(folder: Path, inputs: Iterable[object], also: tuple[str, ...] = ()) -> Path | None:
    """Move the run that `folder` holds, with the files `also`, to a new folder beside it, and return that.

    `inputs` are the paths that the new run reads, and those that were moved are copied back. A run that stopped
    unfinished stays if it is one of them, as it is then being resumed.
    """
    folder = folder.resolve()
    if not (folder / "run.json").is_file():
        return None
    needed = [Path(str(path)).expanduser().resolve() for own in inputs for path in paths_in(own) if path is not None]
    if folder / "last.ckpt" in needed and not (folder / "model.ckpt").exists():
        return None
    try:
        # The folder above the working one is not ours to fill.
        earlier = new_folder(folder / "earlier" if folder == Path.cwd() else folder.with_name(f"{folder.name}-earlier"))
    except OSError:
        earlier = new_folder(folder / "earlier")
    # The record goes last, so that a move which is cut short is taken up again.
    for path in [path for pattern in (*also, *OF_A_RUN[::-1]) for path in folder.glob(pattern)]:
        (target := earlier / path.relative_to(folder)).parent.mkdir(exist_ok=True)
        shutil.move(path, target)
        if path.parent != folder and not any(path.parent.iterdir()):
            path.parent.rmdir()
    for path in needed:
        if (
            path.is_relative_to(folder)
            and not path.exists()
            and (moved := earlier / path.relative_to(folder)).is_file()
        ):
            path.parent.mkdir(exist_ok=True)
            shutil.copy2(moved, path)
    return earlier
