"""Which folder Hydra writes a run into. configs/train.yaml names these."""

import sys
import tempfile
from pathlib import Path
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf, read_write

from lvm_lightning._launch import command_rank, is_writer
from lvm_lightning.cli.hydra_app import plain, short_errors
from lvm_lightning.errors import InputError


def job_folder(number: int, *, _root_: DictConfig) -> str:
    from lvm_lightning.runs import record

    try:
        settings = plain(OmegaConf.masked_copy(_root_, [str(key) for key in _root_ if key != "hydra"]))
    except InputError:  # the job will say so
        settings = {}
    with short_errors():
        return record.job_folder(Path(_root_.hydra.sweep.dir), number, settings)


class PrepareFolder(Callback):
    def on_run_start(self, config: DictConfig, **others: Any) -> None:
        if is_writer(config.trainer):
            _require_writable("hydra.run.dir", Path(str(config.hydra.run.dir)))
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


def _require_writable(option: str, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(bytes(2**14))
    except OSError as error:  # Hydra would turn an exception here into a warning
        sys.exit(f"Error: Cannot write into {folder}: {error.strerror}. Choose another with {option}=<folder>.")
