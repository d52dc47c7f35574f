"""Runs to ranked tables. Only scores of the same rows, in the same measure, share a table."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lvm_lightning.data.files.disk import natural_order
from lvm_lightning.data.text import listed
from lvm_lightning.errors import InputError
from lvm_lightning.runs.folder import paths_in
from lvm_lightning.runs.mean_limits import limits, standard_error
from lvm_lightning.runs.record import (
    RECORD,
    WITHOUT_EFFECT,
    Record,
    digest,
    flat_settings,
    named_settings,
    read_scores,
)

_REPEATS = (*WITHOUT_EFFECT, "seed", "ckpt_path", "report")  # runs that differ only in these make one line
_CHOOSE_ROWS = ("_target_", "name", "path", "root", "test_path", "test_fraction", "split_seed")
_IN_NATS = ("log_likelihood", "elbo", "objective", "reconstruction", "bits_per_dim")
_PARTS = {"val": "validation", "test": "test"}


@dataclass
class Run:
    folder: Path
    record: Record
    metrics: dict[str, Any]
    by_row: dict[str, np.ndarray]

    def score(self, part: str) -> float:
        return self.metrics[f"{part}/log_likelihood"]

    @property
    def numbers(self) -> dict[str, float]:
        return {key: value for key, value in self.metrics.items() if isinstance(value, int | float)}


@dataclass
class Ranking:
    title: str
    table: pd.DataFrame
    settings: list[str]  # the columns that tell its lines apart
    best: Path
    notes: list[str]
    metrics: list[str]  # the columns that have a mean over seeds, and its standard error in "<name>_se"
    by: str | None = None  # the one that it is ranked by, or None for the log-likelihood

    @property
    def verdict(self) -> str:
        """A line alone in its table has beaten nothing."""
        if len(self.table) == 1:
            return f"Only one run, or one setting, was scored on these rows, so there is no comparison: {self.best}"
        return f"Best checkpoint: {self.best}"


@dataclass
class Comparison:
    rankings: list[Ranking] = field(default_factory=list)
    left_out: dict[str, dict[Path, str]] = field(default_factory=dict)  # under each heading, a reason for each folder


def run_folders(paths: Iterable[Path]) -> list[Path]:
    found: dict[Path, Path] = {}
    for path in paths:
        if not path.is_dir():
            raise InputError(f"There is no folder at {path}; give a sweep's folder, or the folders of runs.")
        if not (inside := list(_runs_under(path))):
            raise InputError(f"{path} holds no run; train.py leaves them under outputs/ and multirun/.")
        found |= {folder.resolve(): folder for folder in inside}
    return list(found.values())


def _runs_under(path: Path) -> Iterator[Path]:
    seen = set()
    for folder, folders, files in os.walk(path, followlinks=True):
        if (real := Path(folder).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders.sort(key=natural_order)
        if RECORD in files or ".hydra" in folders:
            yield Path(folder)


def compare(paths: Iterable[Path], metric: str | None = None, minimize: bool = False) -> Comparison:
    """Rank runs by a key of their metrics.json, or else by their held-out log-likelihood."""
    if minimize and metric is None:
        raise InputError("--minimize applies only beside --metric; leave it out.")
    runs, left_out = _finished(paths)
    if metric is not None and runs and not any(metric in run.numbers for run in runs):
        known = sorted({key for run in runs for key in run.numbers if not key.startswith("kl/")})
        raise InputError(f"No run has the metric {metric!r}; give --metric one of {listed(known, 40)}.")
    for run in runs:
        if why := _lack(run, metric):
            left_out["Not ranked"][run.folder] = f"{_typed(run.record)}: {why}"
    runs = [run for run in runs if not _lack(run, metric)]
    undeclared = {run.record.model for run in runs if run.record.measure_is_known is False}
    for record in (run.record for run in runs):
        if record.model in undeclared and not record.measure_is_known:
            record.measure, record.measure_is_known = f"in the undeclared measure of {record.model}", False
    is_in_nats = metric is None or metric.endswith(_IN_NATS)
    groups = sorted(_grouped(runs, _measured_on if is_in_nats else _held_out_from), key=len, reverse=True)
    rankings = [_ranking(group) if metric is None else _ranking_by(metric, minimize, group) for group in groups]
    return Comparison(rankings, dict(left_out))


def _lack(run: Run, metric: str | None) -> str | None:
    if metric is not None:
        return None if metric in run.numbers else f"it has no {metric}"
    if run.by_row:
        return None
    has_likelihood = "log_likelihood_kind" in run.metrics
    return "no held-out rows; set data.test_fraction" if has_likelihood else "this model has no likelihood"


def _measured_on(run: Run) -> Hashable:
    return run.record.measure, max(run.record.fingerprints.items(), key=_is_test, default=run.record.data)


def _held_out_from(run: Run) -> Hashable:
    """Models encode the same rows in different ways, so only the settings can say that they are the same."""
    return tuple(str(run.record.settings["data"].get(key)) for key in _CHOOSE_ROWS)


def _finished(paths: Iterable[Path]) -> tuple[list[Run], defaultdict[str, dict[Path, str]]]:
    runs, left_out = [], defaultdict[str, dict[Path, str]](dict)
    for folder in run_folders(paths):
        try:
            record = Record.read(folder)
            if record is None:
                left_out["Unfinished"][folder] = "it stopped before its fit began"
            elif record.status == "failed":
                left_out["Failed"][folder] = f"{_typed(record)}: {record.error}"
            elif record.status == "unfinished":
                left_out["Unfinished"][folder] = f"{_typed(record)}: still running, or stopped"
            else:
                runs.append(Run(folder, record, *read_scores(folder)))
        except InputError as error:
            left_out["Not ranked"][folder] = str(error)
    return runs, left_out


def undeclared_advice(model: str | None) -> str:
    return (
        f"{model} does not say what its log-likelihood is of, so it is not ranked with other models. Give its class "
        'log_likelihood_measure = "density" or "probability".'
    )


def _measure_notes(runs: list[Run]) -> list[str]:
    if runs[0].record.measure_is_known is False:
        return [f"{undeclared_advice(runs[0].record.model)} Then repeat its runs; a sweep keeps its finished fits."]
    older = [run.record for run in runs if run.record.measure_is_known is None]
    own = {str(r.model) for r in older if not str(r.settings["model"].get("_target_")).startswith("lvm_lightning.")}
    if not own or len({run.record.model for run in runs}) == 1:
        return []
    return [
        f"The runs of {', '.join(sorted(own))} are from a release that assumed their measure. If it is not that of the "
        "title, they do not belong here: give the class its log_likelihood_measure, and repeat them."
    ]


def _is_test(fingerprint: tuple[str, str]) -> bool:
    return fingerprint[0] == "test"


def _typed(record: Record) -> str:
    """Return enough of a run's overrides to tell it from the others."""
    flat = flat_settings(record.settings) | named_settings(record.settings)
    own = [f"{key}={flat[key]}" for key in record.overridden if key in flat and not key.startswith("data.")]
    return " ".join(([f"model={record.model}"] if record.model else []) + own) or "the run"


def _grouped(runs: Iterable[Run], key: Callable[[Run], Hashable]) -> list[list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return list(groups.values())


def _ranking(runs: list[Run]) -> Ranking:
    validation = {run.record.fingerprints.get("val") for run in runs}
    part = "val" if len(validation) == 1 and None not in validation else "test"
    lines = _lines(runs)
    lines.sort(key=lambda seeds: -np.mean([run.score(part) for run in seeds]))
    settings, metrics, count = _differing(runs), _added(runs), runs[0].metrics[f"{part}/rows_scored"]
    table = _table(lines, settings, metrics, lambda seeds: _likelihoods(seeds, lines[0], part, count))
    notes = _measure_notes(runs)
    if tied := table["rank"][1:][~(table["behind_lower_95"][1:] > 0)].tolist():
        ranks = f"rank {tied[0]}" if len(tied) == 1 else f"ranks {', '.join(map(str, tied))}"
        notes.append(f"These rows cannot tell the best line from {ranks}: the gap's 95% interval reaches 0.")
    if part == "test" and len(lines) > 1:
        notes.append(
            "These runs share no validation rows, so the test rows choose the winner, and flatter it a little. "
            "data.val_fraction gives all of them the same ones."
        )
    if (table["kind"] != "exact").any() and len(lines) > 1:
        notes.append("A lower bound or an importance estimate errs low: its model is at least about that good.")
    title = f"{_source(runs[0])}: {count:,} {_PARTS[part]} rows, {runs[0].record.measure}"
    best = max(lines[0], key=lambda run: run.score(part))
    return Ranking(title, table, settings, best.folder / "model.ckpt", notes, metrics)


def _ranking_by(metric: str, minimize: bool, runs: list[Run]) -> Ranking:
    def merit(run: Run) -> float:
        return -run.numbers[metric] if minimize else run.numbers[metric]

    lines = sorted(_lines(runs), key=lambda seeds: -np.mean(list(map(merit, seeds))))
    shown, settings, notes = [metric, *_added(runs)], _differing(runs), []
    if len({_measured_on(run) for run in runs if run.by_row}) == 1:
        shown.insert(1, "test/log_likelihood" if any("test" in run.by_row for run in runs) else "val/log_likelihood")
    shown = list(dict.fromkeys(shown))
    table = _table(lines, settings, shown, lambda seeds: {"best_run": str(max(seeds, key=merit).folder)})
    if metric.startswith("test/") and len(lines) > 1:
        notes.append("The test rows choose the winner here, and so flatter it a little.")
    if metric.startswith("val/") and len({run.metrics.get("val/rows_scored") for run in runs}) > 1:
        notes.append("These runs have different validation rows; data.val_fraction gives all of them the same ones.")
    title = f"{_source(runs[0])}: by {metric}, the {'lowest' if minimize else 'highest'} first"
    return Ranking(title, table, settings, max(lines[0], key=merit).folder / "model.ckpt", notes, shown, metric)


def _source(run: Run) -> str:
    data = run.record.settings["data"]
    source = data.get("path") or data.get("root") or data.get("name") or data["_target_"].split(".")[-1]
    return " + ".join(paths_in(source))


def _added(runs: list[Run]) -> list[str]:
    """Return the metrics of evaluations and of the user's code. The test rows' come first."""
    added = dict.fromkeys(key for run in runs for key in run.record.added)
    return sorted(added, key=lambda key: not key.startswith("test/"))


def _lines(runs: list[Run]) -> list[list[Run]]:
    return [_one_for_each_seed(same) for same in _grouped(runs, lambda run: digest(run.record.settings, _REPEATS))]


def _table(
    lines: list[list[Run]], settings: list[str], metrics: list[str], scores_of: Callable[[list[Run]], dict[str, Any]]
) -> pd.DataFrame:
    def line(seeds: list[Run]) -> dict[str, Any]:
        flat, scores = named_settings(seeds[0].record.settings), scores_of(seeds)
        best_run = scores.pop("best_run")
        for key in metrics:
            values = np.array([run.numbers[key] for run in seeds if key in run.numbers], float)
            scores |= {
                key: float(values.mean()) if len(values) else math.nan,
                f"{key}_se": standard_error(values - values[:1]),
            }
        return {
            "model": seeds[0].record.model,
            **{key: None if key not in flat else "null" if flat[key] is None else flat[key] for key in settings},
            **scores,
            "seeds": len(seeds),
            "converged": sum(run.metrics["converged"] for run in seeds),
            "seconds": float(np.mean([run.metrics["fit_seconds"] for run in seeds])),
            "best_run": best_run,
        }

    table = pd.DataFrame(list(map(line, lines)), dtype=object)
    table = table.astype({name: float for name in table if name not in settings and type(table[name][0]) is float})
    table.insert(0, "rank", range(1, len(table) + 1))
    return table


def _one_for_each_seed(runs: list[Run]) -> list[Run]:
    """Keep one run for each seed, as a repeat with the same seed is no new evidence."""
    seeds = _grouped(runs, lambda run: run.folder if (seed := run.record.settings["seed"]) is None else seed)
    return [same[-1] for same in seeds]


def _differing(runs: list[Run]) -> list[str]:
    """Return the settings that differ between runs, except those where each model just has its own default."""
    values: dict[str, dict[str | None, set[Any]]] = defaultdict(lambda: defaultdict(set))
    flats = _with_absent_options([named_settings(run.record.settings) for run in runs])
    parts = {key for run in runs for key in _own_parts(run)}
    for run, flat in zip(runs, flats, strict=True):
        for key, value in (dict.fromkeys(parts) | flat).items():
            values[key][run.record.model].add(value)
    typed = {key for run in runs for key in run.record.overridden} | parts
    return [
        key
        for key, by_model in values.items()
        if key not in (*_REPEATS, "model", "data")
        and not key.endswith(("_", ".dirpath"))
        and len(set().union(*by_model.values())) > 1
        if key in typed or not key.startswith("model.") or any(len(own) > 1 for own in by_model.values())
    ]


def _with_absent_options(flats: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Give a run None for each option that it lacks, and that another run has set on the same model or part."""
    is_set: dict[str, set[Any]] = defaultdict(set)
    for flat in flats:
        for key in (key for key, value in flat.items() if value is not None):
            is_set[key].add(flat.get(key.rpartition(".")[0]))
    return [
        {key: None for key, owners in is_set.items() if flat.get(key.rpartition(".")[0]) in owners} | flat
        for flat in flats
    ]


def _own_parts(run: Run) -> list[str]:
    keys = flat_settings(run.record.settings)
    return [key.removesuffix("._target_") for key in keys if key.endswith("._target_") and key.count(".") == 2]


def _likelihoods(seeds: list[Run], leaders: list[Run], part: str, count: int) -> dict[str, Any]:
    scores = np.array([run.score(part) for run in seeds])
    best = np.array([run.score(part) for run in leaders])
    rows, best_rows = (np.mean([run.by_row[part] for run in runs], 0, float) for runs in (seeds, leaders))
    # On the same rows, the differences vary far less than the scores do.
    gap_errors = (
        standard_error(best_rows - rows, count),
        *(standard_error(some) if len(some) > 1 else 0 for some in (scores, best)),
    )
    behind = float(best.mean() - scores.mean())
    own_limits, gap_limits = limits(scores.mean(), rows, count, [scores]), (math.nan, math.nan)
    if seeds is not leaders:
        gap_limits = limits(behind, best_rows - rows, count, [scores, best])
    line: dict[str, Any] = {
        "log_likelihood": float(scores.mean()),
        "se_rows": standard_error(rows, count),
        "se_seeds": standard_error(scores),
        "lower_95": float(own_limits[0]),
        "upper_95": float(own_limits[1]),
        "behind": behind,
        "se_behind": math.nan if seeds is leaders else math.hypot(*gap_errors),
        "behind_lower_95": gap_limits[0],
        "behind_upper_95": gap_limits[1],
    }
    if part == "val" and "test" in seeds[0].by_row:
        line["test_log_likelihood"] = float(np.mean([run.score("test") for run in seeds]))
    return line | {"kind": seeds[0].metrics["log_likelihood_kind"], "best_run": str(seeds[int(scores.argmax())].folder)}
