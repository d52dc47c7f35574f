"""What the divided rows tell the schema: wild cells, levels, supports, logarithms and scales."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lvm_lightning.data.columns import support
from lvm_lightning.data.columns.encoding import binned
from lvm_lightning.data.columns.levels import found_levels
from lvm_lightning.data.columns.targets import of_pictures
from lvm_lightning.data.schema import Column, Needs, Schema, with_bulk
from lvm_lightning.data.splits import screening
from lvm_lightning.data.splits.parts import Part, Splits, Stream, empty_rows
from lvm_lightning.data.statistics.sampling import thin
from lvm_lightning.data.statistics.scaling import center_and_scale, column_sample, pooled_center_and_scale
from lvm_lightning.data.statistics.shared_unit import are_pixels
from lvm_lightning.data.statistics.wild_cells import extremes
from lvm_lightning.errors import InputError

_JUDGED_CELLS = 500_000


def measured(source: str, schema: Schema, parts: dict[str, Part], needs: Needs, notes: list[str]) -> Splits:
    """Complete the schema, and return the parts as the model gets them."""
    parts = _with_rows(source, parts)
    ends = extremes(screening.cells_of(parts.values()))
    schema = replace(schema, inferred=needs.infers, masks_wild_cells=needs.wild_cells == "missing")
    is_screened = needs.wild_cells == "warn" or (schema.masks_wild_cells and not needs.time)  # series have been
    fences = screening.fences_in(schema, parts.values(), ends) if is_screened else {}
    schema = replace(schema, columns=with_bulk(schema.columns, fences, parts["train"].rows))
    warnings = screening.wild_cell_warnings(source, schema, parts.values())
    if fences and schema.masks_wild_cells:
        parts = _with_rows(source, {name: without_wild_cells(part, schema) for name, part in parts.items()})
        ends[:, list(fences)] = extremes([b[:, list(fences)].numpy() for part in parts.values() for b in part.blocks()])
    if needs.infers and needs.classes and needs.categories:
        schema, parts = _with_levels(schema, parts)
    if needs.infers and not schema.picture:
        schema = _with_supports(schema, [part for name, part in parts.items() if name != "test"], ends, needs)
    columns = _scaled_columns(schema, parts["train"])
    if schema.picture:
        pixels = len(schema.input_columns)
        columns = of_pictures(schema.picture, columns[:pixels]).columns + columns[pixels:]
    return Splits(source, replace(schema, columns=columns), parts, notes, warnings)


def _with_rows(source: str, parts: dict[str, Part]) -> dict[str, Part]:
    if not len(parts["train"]):
        raise InputError(f"{source}: no training row has a value; lower val_fraction or test_fraction.")
    return {name: part for name, part in parts.items() if len(part)}


@dataclass
class _Recoded:
    """A stream whose blocks pass through a function, less the rows that this leaves without a value."""

    stream: Stream
    schema: Schema
    function: Callable[[Schema, Tensor], Tensor]

    def __post_init__(self) -> None:
        self.size, self.missing, self.extremes = 0, np.zeros(self.schema.width, int), self.stream.extremes
        for block in self.blocks():
            self.size, self.missing = self.size + len(block), self.missing + block.isnan().sum(0).numpy()

    def blocks(self, generator: torch.Generator | None = None) -> Iterator[Tensor]:
        for block in self.stream.blocks(generator):
            rows = self.function(self.schema, block)
            if len(rows := rows[np.delete(np.arange(len(rows)), empty_rows(rows, self.schema))]):
                yield rows


def _recoded(part: Part, schema: Schema, function: Callable[[Schema, Tensor], Tensor]) -> Part:
    rows, stream = function(schema, part.rows), part.stream and _Recoded(part.stream, schema, function)
    kept = replace(part, rows=rows).take(np.delete(np.arange(len(rows)), empty_rows(rows, schema)))
    return replace(kept, stream=stream)


def without_wild_cells(part: Part, schema: Schema) -> Part:
    return _recoded(part, schema, Schema.without_wild_cells)


def _is_undecided(column: Column) -> bool:
    return column.kind == "real" and column.support is None


def _with_levels(schema: Schema, parts: dict[str, Part]) -> tuple[Schema, dict[str, Part]]:
    """Make categories of the numbers with few values. A Gaussian cluster on one value would outweigh all else."""
    rows, columns = torch.cat([part.rows for part in parts.values()]), list(schema.columns)
    found = {j: found_levels(rows[:, j].numpy()) for j, column in enumerate(columns) if _is_undecided(column)}
    if not any(found.values()) or (
        not all(found.values()) and are_pixels(rows)
    ):  # seldom lit, yet pixels like the rest
        return schema, parts
    for j, levels in found.items():
        if levels:
            kind = "binary" if len(levels) == 2 else "ordinal"
            columns[j] = replace(columns[j], kind=kind, categories=levels, is_binned=True)  # type: ignore[arg-type]
    changed = replace(schema, columns=tuple(columns))
    only_new = tuple(column if found.get(j) else replace(column, is_binned=False) for j, column in enumerate(columns))
    return changed, {name: _recoded(part, replace(changed, columns=only_new), _binned) for name, part in parts.items()}


def _binned(schema: Schema, rows: Tensor) -> Tensor:
    rows = rows.double().clone()
    for j, column in enumerate(schema.columns):
        if column.is_binned:
            rows[:, j] = torch.from_numpy(binned(rows[:, j].numpy(), column))
    return rows


def _with_supports(schema: Schema, parts: Collection[Part], ends: np.ndarray, needs: Needs) -> Schema:
    """Judge the columns that the model answers for: any targets, and else all."""
    first = schema.width - len(schema.targets) if schema.targets else 0
    at = [j for j, column in enumerate(schema.columns) if j >= first and _is_undecided(column)]
    if not at:
        return schema
    size, most = sum(part.size for part in parts), max(200, min(5000, _JUDGED_CELLS // schema.width))
    rows = torch.cat([thin(part.rows, 1 + most * part.size // size) for part in parts]).double()
    sample, ends, columns = support.Sorted.of(rows.numpy()[:, at]), ends[:, at], list(schema.columns)
    found = support.supports(sample, ends, size, *_expected(rows, at, first, next(iter(parts))))
    for j, own, least in zip(at, found, ends[0].tolist(), strict=True):
        if schema.masks_wild_cells and columns[j].robust.low == 0:  # negative numbers are its codes
            own = support.of_size(own, least)
        columns[j] = columns[j] if own is None else replace(columns[j], support=own)
    sizes = support.spanning(sample, ends[0]) if needs.logarithms and (ends[0] < ends[1]).all() else ()
    for i in sizes if len(sizes) and not are_pixels(rows) else ():
        if log_range := support.log_range(sample.column(i), ends[1, i]):
            columns[at[i]] = replace(columns[at[i]], log_range=log_range, support=support.of_size(found[i], ends[0, i]))
    return replace(schema, columns=tuple(columns))


def _expected(rows: Tensor, at: list[int], inputs: int, train: Part) -> tuple[np.ndarray, np.ndarray]:
    """Return where cells would lie, and how widely: at their series' last step, their inputs' fit or their mean."""
    center, scale = center_and_scale(cells := rows[:, at])
    if train.sequences is not None:
        steps = train.sequences.steps[:, at]
        changes = steps.diff(dim=0)[~train.sequences.starts[1:]]
        center, scale = (
            thin(steps, len(rows)).where(~thin(steps, len(rows)).isnan(), center),
            center_and_scale(changes)[1],
        )
    elif 0 < inputs <= min(100, len(rows) / 2):
        origin, unit = center_and_scale(rows[:, :inputs])
        x, y = ((rows[:, :inputs] - origin) / unit).nan_to_num(0, 0, 0), (cells - center).nan_to_num()
        explained = x @ torch.linalg.solve(x.T @ x + 1e-6 * torch.eye(inputs), x.T @ y)
        center, scale = center + explained, center_and_scale(cells - explained)[1]
    return np.atleast_2d(center.numpy()), scale.numpy()


def _scaled_columns(schema: Schema, train: Part) -> tuple[Column, ...]:
    """Measure the columns on a sample, as their scales only condition the arithmetic. A flat one uses all rows."""
    center, scale = center_and_scale(schema.modelled(column_sample(train.rows)))
    if (flat := scale == 0).any():
        has_logarithms = schema.log_ranges().numel()
        blocks = map(schema.modelled, train.blocks()) if has_logarithms else train.blocks()
        center[flat], scale[flat] = pooled_center_and_scale(block[:, flat] for block in blocks)
    for j in range(-len(schema.targets), 0):  # a constant target has no spread to take its unit from
        scale[j] = scale[j] or center[j].abs()
    columns = []
    for column, c, s in zip(schema.columns, center.tolist(), scale.tolist(), strict=True):
        bulk = (
            replace(column.bulk, center=c, scale=s or 1.0) if column.bulk and schema.masks_wild_cells else column.bulk
        )
        columns.append(replace(column, center=c, scale=s or 1.0, bulk=bulk))
    return tuple(columns)
