"""Which folder Hydra writes a run into. configs/train.yaml names these."""

import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf, read_write

from lvm_lightning._launch import command_rank, is_writer
from lvm_lightning.cli.hydra_app import plain, short_errors
from lvm_lightning.errors import InputError
from lvm_lightning.runs.folder import OF_HYDRA, new_folder, set_earlier_run_aside


def unused_folder(wanted: str) -> str:
    try:
        return str(new_folder(Path(wanted)))
    except OSError:  # `PrepareFolder` will say so
        return wanted


def job_folder(number: int, *, _root_: DictConfig) -> str:
    from lvm_lightning.runs import record, upgrades

    try:
        settings = plain(OmegaConf.masked_copy(_root_, [str(key) for key in _root_ if key not in ("hydra", "logger")]))
    except InputError:  # the job will say so
        settings = {}
    with short_errors():
        return record.job_folder(Path(_root_.hydra.sweep.dir), number, upgrades.with_moved_targets(settings))


class PrepareFolder(Callback):
    def on_run_start(self, config: DictConfig, **others: Any) -> None:
        if is_writer(config.trainer):
            _require_writable("hydra.run.dir", folder := Path(str(config.hydra.run.dir)))
            self._lock = _locked(folder)  # until the command ends
            keys = "ckpt_path", "data.path", "data.test_path"
            inputs = [OmegaConf.select(config, key, throw_on_resolution_failure=False) for key in keys]
            try:
                prepare_folder(folder, inputs, also=OF_HYDRA)  # now, before Hydra writes over its files
            except InputError as error:
                sys.exit(f"Error: {error}")
            return
        with read_write(config.hydra):  # a process on another node, whose clock would name another folder
            config.hydra.run.dir, config.hydra.output_subdir = ".", None
            config.hydra.job_logging = {"root": None}

    def on_multirun_start(self, config: DictConfig, **others: Any) -> None:
        if command_rank(config.trainer) is not None:
            sys.exit(
                "Error: Each of the commands that share a fit would keep a sweep of its own. Start the sweep once, "
                "with plain python; on a cluster, add hydra/launcher=submitit_slurm."
            )
        _require_writable("hydra.sweep.dir", Path(str(config.hydra.sweep.dir)))


def prepare_folder(folder: Path, inputs: list[Any], also: tuple[str, ...] = ()) -> None:
    try:
        if (earlier := set_earlier_run_aside(folder, inputs, also)) is not None:
            print(f"The earlier run in {folder} is now in {earlier}.", flush=True)
    except OSError as error:
        raise InputError(
            f"Cannot move the earlier run out of {folder}: {error}. Choose another hydra.run.dir."
        ) from error


def _locked(folder: Path) -> Any:
    from filelock import FileLock, Timeout

    lock = FileLock(folder / ".lock")
    try:
        with suppress(NotImplementedError):  # some network file systems have no locks
            lock.acquire(blocking=False)
    except Timeout:
        sys.exit(f"Error: Another run is writing into {folder}. Wait for it, or choose another hydra.run.dir.")
    return lock


def _require_writable(option: str, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(bytes(2**14))
    except OSError as error:  # Hydra would turn an exception here into a warning
        sys.exit(f"Error: Cannot write into {folder}: {error.strerror}. Choose another with {option}=<folder>.")
