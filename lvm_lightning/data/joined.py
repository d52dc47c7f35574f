"""Several files that describe the same rows, joined on their id into one table."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from lvm_lightning.data.files.header import UNNAMED
from lvm_lightning.data.files.options import ReadOptions, unusable_reading
from lvm_lightning.data.files.read import read_cells
from lvm_lightning.data.files.table import Table, require_size
from lvm_lightning.data.parsing.cells import typed
from lvm_lightning.errors import InputError

Files = Sequence[str] | Mapping[str, str]


def by_view(files: Files) -> dict[str, Path]:
    """Name each file's view. In a list, it is the file's name without its suffixes."""
    if isinstance(files, Mapping):
        return {view: Path(file).expanduser() for view, file in files.items()}
    named = {Path(file).name.split(".")[0]: Path(file).expanduser() for file in files}
    if len(named) < len(files):
        raise InputError("Two of the files have the same name; name their views, as in {gene:a/x.csv,lipid:b/x.csv}.")
    return named


def read_joined(
    files: Files,
    key: str | None,
    options: ReadOptions,
    as_text: Collection[str],
    known: Mapping[str, Any] | None = None,
) -> tuple[Table, dict[str, list[str]]]:
    """Return the rows of all files with NaN where a file lacks one, and each view's columns.

    A name that several files have gets its view in front, unless it is `as_text`, as a label is. `known` are the views
    of a fitted model, whose names are kept.
    """
    if key is None:
        raise InputError("Several files are joined on their id; name that column with data.id.")
    paths = by_view(files)
    problems = [unusable_reading(path, options) for path in paths.values()]
    if all(problems):
        raise InputError(problems[0][0])
    tables = {view: _keyed(path, key, options, as_text) for view, path in paths.items()}
    source, uses = " + ".join(map(str, paths.values())), Counter(name for own in tables.values() for name in own.frame)
    ids = pd.Index(pd.concat([own.frame.index.to_series() for own in tables.values()]).unique())
    require_size(source, len(ids), uses.total())
    columns: dict[str, pd.Series] = {key: ids.to_series()}
    views: dict[str, list[str]] = {}
    for view, table in tables.items():
        for name, cells in table.frame.reindex(ids).items():
            is_shared = f"{view}:{name}" in known.get(view, ()) if known else uses[name] > 1 and name not in as_text
            own = f"{view}:{name}" if is_shared else str(name)
            columns[own] = _agreeing(columns[own], cells, source) if own in columns else cells
            views.setdefault(view, []).append(own)
    notes = [f"{paths[view]}: {note}" for view, table in tables.items() for note in table.notes]
    notes += [
        f"{paths[v]} lacks {len(ids) - len(own.frame):,} of the {len(ids):,} ids."
        for v, own in tables.items()
        if len(own.frame) < len(ids)
    ]
    frame = pd.DataFrame(columns).set_axis(range(1, len(ids) + 1))
    return Table(frame, source, from_file=True, notes=notes), views


def _keyed(path: Path, key: str, options: ReadOptions, as_text: Collection[str]) -> Table:
    """Each file is typed alone, as it may have its own decimal mark."""
    cells = read_cells(path, options, keep_as_text=[key, *as_text])
    own_key, text = cells.find(key, "data.id"), set(map(cells.named_like, [key, *as_text]))
    types: dict[str, Any] = {name: "categorical" if name in text else None for name in cells.frame}
    table = typed(cells, types, options)
    ids = table.frame[own_key].map(lambda cell: f"{cell:.17g}" if isinstance(cell, float) else str(cell), "ignore")
    for row in ids.index[ids.isna() | ids.duplicated()][:1]:
        problem = "is missing" if pd.isna(ids[row]) else "repeats an earlier id"
        raise InputError(f"{cells.where(row, own_key)} {problem}, and a join needs one row for each; correct it.")
    aside = {own_key, *cells.unmeasured(), *(UNNAMED.format(j + 1) for j in range(len(types)))}
    if not (kept := [name for name in table.frame if name not in aside]):
        raise InputError(f"{path} has no column beside its id; leave that file out.")
    return replace(table, frame=table.frame[kept].set_axis(pd.Index(ids.astype("str"))))


def _agreeing(first: pd.Series, second: pd.Series, source: str) -> pd.Series:
    for key in first.index[first.notna() & second.notna() & (first != second)][:1]:
        raise InputError(f"The files {source} differ in {second.name!r} for the id {key!r}; correct one of them.")
    return first.where(first.notna(), second)
