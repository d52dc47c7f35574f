"""`hydra/sweeper=gp`: ask the optimizer, launch the jobs, and tell it their scores."""

import json
import shlex
from pathlib import Path
from typing import Any

from hydra.core.plugins import Plugins
from hydra.core.utils import JobStatus
from omegaconf import OmegaConf
from pydantic import PositiveInt

from lvm_lightning._options import OptionError, Seed, checked
from lvm_lightning.bayesopt.acquisition import Acquisition
from lvm_lightning.bayesopt.optimizer import ExhaustedError, Optimizer
from lvm_lightning.bayesopt.space import Params
from lvm_lightning.cli.hydra_app import short_errors
from lvm_lightning.cli.sweep_space import fixed_and_searched
from lvm_lightning.errors import InputError
from lvm_lightning.runs.ranking import undeclared_advice
from lvm_lightning.runs.record import RECORD, Record, newer_format, read_scores, write_json
from lvm_lightning.runs.upgrades import FORMAT_VERSION

_VALIDATION = "data.val_fraction=0.2"
_HOPELESS = 5  # first trials that fail alike: the mistake is not in what is tuned

Outcome = dict[str, Any] | BaseException  # a job's metrics, or why it has none


def tune(sweeper: Any, arguments: list[str]) -> None:
    with short_errors():
        try:
            tuning = _Tuning(sweeper, arguments, **sweeper.options)
        except OptionError as error:
            raise InputError(f"hydra.sweeper.{error.option} {error.problem}") from None
        tuning.search()
        print(tuning.result())


class _Tuning:
    @checked
    def __init__(
        self,
        sweeper: Any,
        arguments: list[str],
        *,
        n_trials: PositiveInt,
        batch_size: PositiveInt,
        metric: str,
        maximize: bool,
        acquisition: Acquisition,
        seed: Seed,
    ) -> None:
        self.sweeper, self.n_trials, self.batch_size, self.metric = sweeper, n_trials, batch_size, metric
        config, context = sweeper.config, sweeper.hydra_context
        self.fixed, space = fixed_and_searched(arguments, context.config_loader)
        fraction = OmegaConf.select(config, "data.val_fraction", default=0)
        lacks_rows = fraction is None and "data.val_fraction" not in space
        self.added = [_VALIDATION] if metric.startswith("val/") and lacks_rows else []
        self.folder = Path(config.hydra.sweep.dir)
        self.log = self.folder / "trials.csv"
        self._claim_folder({"overrides": sorted(self.fixed), "tuned": sorted(space), "metric": metric})
        self.optimizer = Optimizer(space, maximize=maximize, acquisition=acquisition, seed=seed, log=self.log)
        self.launcher = Plugins.instance().instantiate_launcher(context, sweeper.task_function, config)

    def _claim_folder(self, purpose: dict[str, Any]) -> None:
        """Refuse a folder with another sweep's trials, which would mislead this one. A range may change."""
        path = self.folder / "sweep.json"
        if self.log.exists():
            try:
                stored = json.loads(path.read_bytes())
                version = int(stored["format_version"])
            except (OSError, ValueError, TypeError, KeyError) as error:
                raise InputError(f"{path} is missing or damaged; choose another hydra.sweep.dir.") from error
            if version > FORMAT_VERSION:
                raise InputError(newer_format(path, version))
            for key in (key for key, value in purpose.items() if stored.get(key) != value):
                raise InputError(
                    f"{self.folder} holds a sweep with other {key}: {stored.get(key)}. Repeat them to go on with it, "
                    "or choose another hydra.sweep.dir."
                )
        write_json({"format_version": FORMAT_VERSION, **purpose}, path)

    def search(self) -> None:
        if self.added:
            print(f"The trials are scored with {_VALIDATION}.")
        trials, errors = self.optimizer.trials, []
        while (done := sum(trial.value is not None for trial in trials)) < self.n_trials:
            try:
                batch = self.optimizer.ask(min(self.batch_size, self.n_trials - done))
            except ExhaustedError:
                break
            jobs = [[*self.fixed, *self.added, *_overrides(params)] for params in batch]
            self.sweeper.validate_batch_is_legal(jobs)
            outcomes = self._launch(jobs, done)
            self._require_comparable()
            values = [self._value(outcome) for outcome in outcomes]
            self.optimizer._tell_all(zip(batch, values, strict=True))
            for number, (outcome, value) in enumerate(zip(outcomes, values, strict=True), done):
                if value is None:
                    errors.append(str(outcome).removeprefix("Error: "))
                print(f"Trial {number} " + (f"failed: {errors[-1]}" if value is None else f"scored {value:.6g}"))
            if len(errors) == len(trials) >= _HOPELESS and len(set(errors)) == 1:
                break
        if not any(trial.succeeded for trial in trials):
            if len(errors) == len(trials):  # so that the same folder serves once the mistake is mended
                self.log.unlink()
            raise InputError(f"All {len(trials)} trials failed. {errors[-1] if errors else f'See {self.log}.'}")

    def _launch(self, jobs: list[list[str]], first: int) -> list[Outcome]:
        try:
            results = self.launcher.launch(jobs, initial_job_idx=first)
        except Exception as error:  # a process died, and took the batch's answers along; finished jobs are skipped
            if len(jobs) == 1:
                return [error]
            return [self._launch([job], number)[0] for number, job in enumerate(jobs, first)]
        return [job.return_value if job.status == JobStatus.COMPLETED else job._return_value for job in results]

    def _value(self, outcome: Outcome) -> float | None:
        if isinstance(outcome, BaseException):
            return None
        numbers = [key for key, value in outcome.items() if isinstance(value, int | float)]
        if self.metric not in numbers:
            raise InputError(f"The job has no score {self.metric}; set hydra.sweeper.metric to one of {numbers}.")
        return outcome[self.metric]

    def _finished(self) -> dict[Path, Record]:
        records = {path.parent: Record.read(path.parent) for path in sorted(self.folder.glob(f"*/{RECORD}"))}
        return {folder: record for folder, record in records.items() if record and record.status == "finished"}

    def _require_comparable(self) -> None:
        part = self.metric.partition("/")[0]
        if not self.metric.endswith("/log_likelihood"):
            return
        runs = self._finished()
        unknown = [run.model for run in runs.values() if run.measure_is_known is False]
        if unknown and len({run.model for run in runs.values()}) > 1:
            raise InputError(f"{undeclared_advice(unknown[0])} Then tune it in a new hydra.sweep.dir.")
        kinds = {(run.measure, run.fingerprints.get(part)): folder for folder, run in runs.items()}
        if len(kinds) > 1:
            raise InputError(
                f"{' and '.join(map(str, list(kinds.values())[:2]))} were scored on different rows or in different "
                "measures, so neither is better. Name the data with data=..., and tune nothing that changes its rows."
            )

    def result(self) -> str:
        best, trials = self.optimizer.best, self.optimizer.trials
        failed = sum(not trial.succeeded for trial in trials)
        runs = [folder for folder in self._finished() if read_scores(folder)[0].get(self.metric) == best.value]
        of_failed = f" ({failed} failed)" if failed else ""
        lines = [
            f"Best {self.metric} of {len(trials)} trials{of_failed}: {best.value:.6g}",
            f"overrides: {shlex.join([*self.fixed, *_overrides(best.params)])}",
            *(f"model:     {folder / 'model.ckpt'}" for folder in runs[:1]),
            f"trials:    {self.log}",
        ]
        return "\n  ".join(lines)


def _overrides(params: Params) -> list[str]:
    return [f"{key}={value}" for key, value in params.items()]
