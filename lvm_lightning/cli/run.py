"""One training run, from its settings to its folder."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from lvm_lightning._launch import is_writer
from lvm_lightning._signals import Interrupted, interruptible
from lvm_lightning.cli import console
from lvm_lightning.cli.folders import prepare_folder
from lvm_lightning.cli.hydra_app import build
from lvm_lightning.data.files.disk import remove_drafts
from lvm_lightning.data.splits.parts import Splits
from lvm_lightning.errors import DivergedError, InputError, LVMError
from lvm_lightning.reports.contents import exhibits
from lvm_lightning.reports.html import write_report
from lvm_lightning.reports.tensorboard import RunLogger
from lvm_lightning.runs.record import Record, read_scores, write_scores
from lvm_lightning.training.base import LatentModule
from lvm_lightning.training.evaluation import evaluate
from lvm_lightning.training.fit import fit
from lvm_lightning.training.progress import Progress
from lvm_lightning.training.save_last import SaveLast

_KEYS = {"model", "data", "trainer", "seed", "ckpt_path", "report"}
_SET_BY_THE_RUN = {"logger", "callbacks", "plugins", "seed", "ckpt_path", "batch_size"}


def train(
    settings: dict[str, Any], folder: Path, overridden: Sequence[str] = (), in_sweep: bool = False
) -> dict[str, Any]:
    """Fit, score and report; returns what metrics.json holds. A sweep's job goes on from where it was."""
    earlier = Record.read(folder) if in_sweep else None
    if not in_sweep and is_writer(settings["trainer"]):
        prepare_folder(folder, [settings.get("ckpt_path"), *map(settings["data"].get, ("path", "test_path"))])
    run = _Run(Record(settings, list(overridden), threads=torch.get_num_threads()), folder)
    try:
        with interruptible():
            return run.carry_out(earlier if earlier is not None and earlier.is_of(settings) else None)
    except Interrupted:
        console.say_stopped(run.saver.latest() if run.saver else None, folder.parent if in_sweep else None)
        raise
    except Exception as error:
        # A finished run stays finished, and one with a checkpoint keeps the fingerprint of its data.
        if run.writes and (earlier is None or earlier.status != "finished"):
            message = str(error) if isinstance(error, LVMError) else repr(error)
            data = run.record.data or (None if earlier is None else earlier.data)
            with suppress(InputError):
                replace(run.record, status="failed", error=message, data=data).write(folder)
        if isinstance(error, OSError):
            raise InputError(f"The run in {folder} could not go on: {error}. Its checkpoints are whole.") from error
        raise


class _Run:
    def __init__(self, record: Record, folder: Path) -> None:
        self.record, self.settings, self.folder = record, record.settings, folder
        self.writes = is_writer(self.settings["trainer"])
        self.saver: SaveLast | None = None

    def carry_out(self, earlier: Record | None) -> dict[str, Any]:
        settings, last = self.settings, self.folder / "last.ckpt"
        if unknown := sorted(settings.keys() - _KEYS):
            raise InputError(f"{unknown[0]} is not an option; did you mean model.{unknown[0]} or trainer.{unknown[0]}?")
        if taken := sorted(settings["trainer"].keys() & _SET_BY_THE_RUN):
            raise InputError(
                f"trainer.{taken[0]} cannot be set. A run brings its own logger, callbacks and plugins, and takes "
                "seed, ckpt_path and data.batch_size under these names."
            )
        if not isinstance(settings["report"], bool):
            raise InputError(f"report cannot be {settings['report']!r}: it should be true or false.")
        module: LatentModule = build("model", settings["model"])
        self.record.model = module.name
        splits = build("data", {key: v for key, v in settings["data"].items() if key != "batch_size"}, module.needs)
        data, resumes = splits.fingerprint(), earlier is not None and earlier.data is not None and last.exists()
        if earlier is not None and (resumes or earlier.status == "finished") and earlier.data != data:
            raise InputError(f"{splits.source} has changed since {self.folder} was fitted; set a new hydra.sweep.dir.")
        if earlier is not None and earlier.status == "finished":
            print(f"Finished before, so skipped: {console.relative(self.folder)}", flush=True)
            return read_scores(self.folder)[0]
        self.record.data = data
        if self.writes:
            print(console.describe_data(splits), flush=True)
            remove_drafts(self.folder)
            self.record.write(self.folder)
        start = last if resumes else settings["ckpt_path"] and Path(str(settings["ckpt_path"])).expanduser()
        with RunLogger(self.folder) as logger:
            seconds = self._fit(module, splits, logger, last, start)
            return self._conclude(module, splits, logger, seconds) if self.writes else {}

    def _fit(self, module: LatentModule, splits: Splits, logger: RunLogger, last: Path, start: Path | None) -> float:
        options = self.settings["trainer"]
        self.saver = saver = SaveLast(last)
        if start is not None:
            saver.resume_from(start)
        seed, size = self.settings["seed"], self.settings["data"]["batch_size"]
        callbacks = [saver, *([Progress()] if options["enable_progress_bar"] else [])]
        try:
            fit(
                module,
                splits,
                seed=seed,
                batch_size=size,
                ckpt_path=start,
                logger=logger,
                callbacks=callbacks,
                **options,
            )
        except DivergedError as error:
            good = saver.latest()
            kept = f"The last good epoch is in {good}." if good else "No epoch ended well, so nothing was saved."
            raise DivergedError(f"{error} {kept}") from None
        return time.time() - saver.started

    def _conclude(self, module: LatentModule, splits: Splits, logger: RunLogger, seconds: float) -> dict[str, Any]:
        module.save(self.folder / "model.ckpt")
        print("Scoring...", flush=True)
        scores = evaluate(module, splits)
        metrics = scores.metrics | {"fit_seconds": round(seconds, 3)}
        write_scores(self.folder, metrics, scores.by_row)
        logger.log_hparams({**self.settings, "model": {"name": module.name, **self.settings["model"]}}, metrics)
        if self.settings["report"]:
            shown = exhibits(module, splits)
            write_report(self.folder, module, splits, self.settings, metrics, shown)
            logger.log_exhibits(module, splits, shown)
        logger.experiment.flush()
        scored = {"measure": module._measure(), "fingerprints": scores.fingerprints}
        replace(self.record, status="finished", **scored).write(self.folder)  # type: ignore[arg-type]
        print(console.describe_result(module, metrics, self.folder, self.settings["report"]), flush=True)
        return metrics
