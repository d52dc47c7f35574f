"""One training run, from its settings to its folder."""

import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import Logger, TensorBoardLogger

from lvm_lightning._docstrings import is_ours
from lvm_lightning._launch import is_writer
from lvm_lightning._options import Seed, checked
from lvm_lightning._signals import Interrupted, interruptible
from lvm_lightning.cli import assembly, console
from lvm_lightning.cli.folders import prepare_folder
from lvm_lightning.cli.hydra_app import build
from lvm_lightning.core.evaluation import evaluate
from lvm_lightning.core.reports.contents import sections
from lvm_lightning.core.training.base import LatentModule
from lvm_lightning.core.training.fit import fit
from lvm_lightning.core.training.global_state import all_seeded
from lvm_lightning.core.training.progress import Progress, showing_progress
from lvm_lightning.core.training.save_last import SaveLast
from lvm_lightning.data.files.disk import remove_drafts
from lvm_lightning.data.splits.parts import Splits
from lvm_lightning.errors import DivergedError, InputError, LVMError
from lvm_lightning.evaluations.base import carry_out, require_possible
from lvm_lightning.runs import tensorboard
from lvm_lightning.runs.logger_tap import LoggerTap
from lvm_lightning.runs.measure import declared_measure, measure_is_known
from lvm_lightning.runs.record import Record, read_scores, shown_settings, write_scores
from lvm_lightning.runs.report import write_report
from lvm_lightning.runs.upgrades import upgraded_config
from lvm_lightning.runs.watch import Watch

_KEYS = {"model", "data", "trainer", "seed", "ckpt_path", "report", "logger", "callbacks", "evaluate"}
_TERMS = {"objective", "elbo", "reconstruction", "kl", "total_correlation"}
_SET_BY_THE_RUN = {"logger", "callbacks", "plugins", "seed", "ckpt_path", "batch_size", "transform", "_target_"}


def train(
    settings: dict[str, Any], folder: Path, overridden: Sequence[str] = (), in_sweep: bool = False
) -> dict[str, Any]:
    """Fit, score and report; returns what metrics.json holds. A sweep's job goes on from where it was."""
    settings, earlier = upgraded_config(settings), Record.read(folder) if in_sweep else None
    if not in_sweep and is_writer(settings["trainer"]):
        prepare_folder(folder, [settings.get("ckpt_path"), *map(settings["data"].get, ("path", "test_path"))])
    recorded = {key: value for key, value in settings.items() if key != "logger"}  # which may hold a secret key
    run = _Run(Record(recorded, list(overridden), threads=torch.get_num_threads()), settings, folder)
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
    def __init__(self, record: Record, settings: dict[str, Any], folder: Path) -> None:
        self.record, self.settings, self.folder = record, settings, folder
        self.writes = is_writer(self.settings["trainer"])
        self.saver: SaveLast | None = None
        self.evaluations: dict[str, Any] = {}

    def carry_out(self, earlier: Record | None) -> dict[str, Any]:
        settings, last = self.settings, self.folder / "last.ckpt"
        if unknown := sorted(settings.keys() - _KEYS):
            raise InputError(f"{unknown[0]} is not an option; did you mean model.{unknown[0]} or trainer.{unknown[0]}?")
        if taken := sorted(settings["trainer"].keys() & _SET_BY_THE_RUN):
            raise InputError(
                f"trainer.{taken[0]} cannot be set. A run brings its own plugins, and takes logger, callbacks, seed, "
                "ckpt_path, data.batch_size and data.transform under these names."
            )
        if not isinstance(settings["report"], bool):
            raise InputError(f"report cannot be {settings['report']!r}: it should be true or false.")
        self.settings = settings = assembly.without_leftovers(settings, self.record.overridden)
        resumes = earlier is not None and earlier.data is not None and last.exists()
        start = last if resumes else settings["ckpt_path"] and Path(str(settings["ckpt_path"])).expanduser()
        with all_seeded(_valid(seed=settings["seed"])):  # a user's own networks draw their first weights here
            module = assembly.model_from(settings["model"], start)
        self.record.model = module.name
        splits, for_fit = assembly.data_from(settings["data"], module, start)
        data, declared = splits.fingerprint(), declared_measure(module, splits.schema)
        if earlier is not None and (resumes or earlier.status == "finished") and earlier.data != data:
            raise InputError(f"{splits.source} has changed since {self.folder} was fitted; set a new hydra.sweep.dir.")
        if earlier is not None and earlier.status == "finished":
            if declared is not None and self.writes:  # the class may have declared it since
                replace(earlier, measure=declared, measure_is_known=True).write(self.folder)
            print(f"Finished before, so skipped: {console.relative(self.folder)}", flush=True)
            return read_scores(self.folder)[0]
        self.record.data, self.evaluations = data, assembly.evaluations_from(settings)
        require_possible(self.evaluations, module, splits)
        if self.writes:
            print(console.describe_data(splits), flush=True)
            remove_drafts(self.folder)
            self.record.write(self.folder)
        loggers = assembly.loggers_from(settings, self.folder)
        with ExitStack() as stack:
            for logger in loggers:
                stack.callback(_close, logger)
                if not isinstance(logger, TensorBoardLogger):
                    logger.log_hyperparams(self._shown(module))
            stack.enter_context(all_seeded(settings["seed"]))
            seconds = self._fit(module, splits, loggers, start, for_fit)
            return self._conclude(module, splits, loggers, seconds) if self.writes else {}

    def _shown(self, module: LatentModule) -> dict[str, Any]:
        return {"model.name": module.name} | shown_settings(self._public_settings())

    def _public_settings(self) -> dict[str, Any]:
        return {key: self.settings[key] for key in self.record.settings}

    def _fit(
        self, module: LatentModule, splits: Splits, loggers: list[Logger], start: Path | None, for_fit: dict[str, Any]
    ) -> float:
        options = {"enable_autolog_hparams": False} | build("trainer", self.settings["trainer"])
        self.saver = saver = SaveLast(self.folder / "last.ckpt")
        if start is not None:
            saver.resume_from(start)
        callbacks = [*assembly.callbacks_from(self.settings, self.folder), saver]
        if len(callbacks) > 1 or not is_ours(type(module)):
            callbacks.insert(0, LoggerTap())
        if options["enable_progress_bar"] and not any(isinstance(each, ProgressBar) for each in callbacks):
            callbacks.append(Progress())
        if loggers and module.uses_minibatches and self.settings["report"]:
            callbacks.append(Watch(splits))
        options |= {"logger": loggers or False, "callbacks": callbacks}
        try:
            fit(module, splits, seed=self.settings["seed"], ckpt_path=start, **for_fit, **options)
        except DivergedError as error:
            good = saver.latest()
            kept = f"The last good epoch is in {good}." if good else "No epoch ended well, so nothing was saved."
            raise DivergedError(f"{error} {kept}") from None
        return time.time() - saver.started

    def _conclude(self, module: LatentModule, splits: Splits, loggers: list[Logger], seconds: float) -> dict[str, Any]:
        module.save(self.folder / "model.ckpt")
        print("Scoring...", flush=True)
        with showing_progress(bool(self.settings["trainer"]["enable_progress_bar"])):
            scores = evaluate(module, splits)
        metrics = scores.metrics | {"fit_seconds": round(seconds, 3)}
        evaluated, of_evaluations = carry_out(self.evaluations, module, splits)
        for key in evaluated.keys() & metrics.keys():
            raise InputError(f"An evaluation gives {key}, which the run has already; give that metric another name.")
        logged = {key: value for key, value in module._logged.kept.items() if key not in metrics}
        added = [key for key in evaluated if key.startswith("test/") or "test" not in splits.parts]
        added += [key for key in logged if _is_users(key, module)]
        write_scores(self.folder, logged | metrics | evaluated, scores.by_row)
        shown = [*of_evaluations, *sections(module, splits)] if self.settings["report"] else []
        if self.settings["report"]:
            write_report(self.folder, module, splits, self._public_settings(), metrics, shown)
        metrics = logged | metrics | evaluated
        final = {f"final/{key}": float(value) for key, value in metrics.items() if not isinstance(value, str)}
        for logger in loggers:
            step = getattr(logger, "step", None)
            if isinstance(logger, TensorBoardLogger):
                tensorboard.log_hparams(logger.experiment, self._shown(module), final, step)
                if self.settings["report"]:
                    tensorboard.log_sections(logger.experiment, shown, step)
                    tensorboard.log_embedding(logger.experiment, module, splits)
                logger.experiment.flush()
            else:
                logger.log_metrics(final, step)
        measure = declared_measure(module, module.schema) or module._measure()
        scored = {"measure": measure, "measure_is_known": measure_is_known(module), "fingerprints": scores.fingerprints}
        scored["added"] = added
        replace(self.record, status="finished", **scored).write(self.folder)  # type: ignore[arg-type]
        print(console.describe_result(module, metrics, added, self.folder, self.settings["report"]), flush=True)
        return metrics


def _is_users(key: str, module: LatentModule) -> bool:
    """Say whether a logged metric is more than a term of a built-in objective."""
    return key.rpartition("/")[2] not in _TERMS and not (is_ours(type(module)) and key in module.history)


@checked
def _valid(*, seed: Seed | None) -> int | None:
    return seed


def _close(logger: Logger) -> None:
    with suppress(OSError):  # it has been raised once already
        logger.finalize("success" if sys.exception() is None else "failed")
