"""run.json: what a run was asked to do, how far it came, and which rows it was scored on."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import TypeAdapter

from lvm_lightning.data.files.disk import atomic_write
from lvm_lightning.errors import InputError
from lvm_lightning.runs.upgrades import FORMAT_VERSION, upgraded_record

RECORD, METRICS, _SCORES = "run.json", "metrics.json", "scores.npz"
WITHOUT_EFFECT = ("trainer.enable_progress_bar",)


@dataclass
class Record:
    settings: dict[str, Any]
    overridden: list[str] = field(default_factory=list)  # the keys that the user typed
    status: Literal["unfinished", "failed", "finished"] = "unfinished"
    error: str | None = None
    model: str | None = None
    threads: int | None = None
    data: str | None = None  # a fingerprint of all rows
    measure: str | None = None  # what the likelihood is of
    measure_is_known: bool | None = None  # False where it is a guess about a user's model; None where nobody asked
    fingerprints: dict[str, str] = field(default_factory=dict)  # of each held-out part
    added: list[str] = field(default_factory=list)  # the metrics that evaluations and the user's code gave
    format_version: int = FORMAT_VERSION

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        path = folder / RECORD
        if not path.is_file():
            return None
        try:
            stored = json.loads(path.read_bytes())
            version = int(stored["format_version"])
            if version <= FORMAT_VERSION:
                return TypeAdapter(cls).validate_python(upgraded_record(stored))
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise InputError(f"{path} is unreadable or is not a run's record; move its folder away.") from error
        raise InputError(newer_format(path, version))

    def write(self, folder: Path) -> None:
        write_json(asdict(self), folder / RECORD)

    def is_of(self, settings: dict[str, Any]) -> bool:
        return digest(self.settings) == digest(settings)


def newer_format(path: Path, version: int) -> str:
    return f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}; upgrade lvm_lightning."


def write_json(contents: dict[str, Any], path: Path) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(contents, indent=2).encode() + b"\n")


def write_scores(folder: Path, metrics: dict[str, Any], by_row: dict[str, Any]) -> None:
    write_json(metrics, folder / METRICS)
    with atomic_write(folder / _SCORES) as file:
        np.savez(file, **by_row)


def read_scores(folder: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return a finished run's metrics, and each held-out part's log-likelihoods by row."""
    try:
        with np.load(folder / _SCORES) as by_row:
            return json.loads((folder / METRICS).read_bytes()), dict(by_row)
    except Exception as error:  # a damaged archive fails in many ways
        raise InputError(f"{folder} has lost its {METRICS} or {_SCORES}; delete it and run it again.") from error


def flat_settings(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten settings to the keys that overrides use. A list becomes its text."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            flat |= flat_settings(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value
    return flat


def named_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return one value for each option. A part goes by its `_target_`, and any other dictionary becomes its text."""

    def whole(node: Any, depth: int) -> Any:
        if not isinstance(node, dict):
            return node
        if depth > 1 and not any(key.endswith("_target_") for key in flat_settings(node)):
            return json.dumps(node, ensure_ascii=False)
        return {key: whole(value, depth + 1) for key, value in node.items()}

    return {key.removesuffix("._target_"): value for key, value in flat_settings(whole(settings, 0)).items()}


def shown_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that say something. A part that is given by `_target_` goes by that name."""
    flat = {key.removesuffix("._target_"): value for key, value in flat_settings(settings).items()}
    return {key: v for key, v in flat.items() if v is not None and key not in ("model", "data") and key[-1] != "_"}


def digest(settings: dict[str, Any], ignored: tuple[str, ...] = WITHOUT_EFFECT) -> str:
    kept = {key: value for key, value in flat_settings(settings).items() if key not in ignored}
    kept = {key: value for key, value in kept.items() if key.split(".")[0] != "logger" and not key.endswith(".dirpath")}
    return hashlib.sha256(json.dumps(kept, sort_keys=True).encode()).hexdigest()[:12]


def job_folder(sweep: Path, number: int, settings: dict[str, Any]) -> str:
    """Return a sweep job's folder: the one where it ran before, even if the sweep has grown, and never another's."""
    own = sweep / str(number)
    for folder in (own, *sorted(path.parent for path in sweep.glob(f"*/{RECORD}"))):
        if (record := Record.read(folder)) is not None and record.is_of(settings):
            return folder.name
    return f"{number}-{digest(settings)}" if (own / RECORD).exists() else own.name
