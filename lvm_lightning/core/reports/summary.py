"""The data and the outcome of a run in words, for the terminal and the report alike."""

from typing import Any

import numpy as np
import pandas as pd

from lvm_lightning.core.abilities import HoldsData
from lvm_lightning.core.training.base import LatentModule
from lvm_lightning.data.columns.decisions import decisions
from lvm_lightning.data.splits.parts import Splits
from lvm_lightning.data.text import listed

PARTS = {"train": "training", "val": "validation", "test": "test"}
_SIZES = {"n_clusters": "clusters", "k": "neighbours", "active_units": "latent dimensions in use"}
_SIZES |= {"inducing": "inducing inputs", "log_marginal_likelihood_lower_bound": "log marginal likelihood, at least"}
_IN_WORDS = {
    "accuracy": "is right for {:.1%}",
    "rmse": "has a root mean squared error of {:,.4g}",
    "explained_variance": "explains {:.1%} of the variance",
    "log_likelihood": "has a log-likelihood of {:,.2f} nats per row",
}
_KINDS = {"real": "numbers", "date": "dates", "count": "counts", "binary": "binary", "categorical": "categories"}
_KINDS |= {"ordinal": "ordered answers", "positive": "positive numbers"}


def size_of(splits: Splits) -> str:
    total = sum(part.size for part in splits.parts.values())
    shape = " x ".join(map(str, splits.schema.shape))
    modelled = "1 column" if shape == "1" else f"{shape} columns"
    arrays = "images" if splits.schema.can_be_drawn else "arrays"
    whole = f"{total:,} {arrays} of {shape}" if splits.schema.is_image else f"{total:,} rows, {modelled} modelled"
    if splits.schema.picture:
        whole = f"{total:,} images of {' x '.join(map(str, splits.schema.picture))}"
    parts = ", ".join(f"{part.size:,} {PARTS[name]}" for name, part in splits.parts.items())
    return f"{whole} ({parts})" if len(splits.parts) > 1 else whole


def data_facts(splits: Splits) -> list[str]:
    """Describe how the table was understood: the columns used, those skipped and why, and the gaps."""
    schema, facts = splits.schema, []
    for kind, title in _KINDS.items():
        if names := [column.name for column in schema.inputs.columns if column.kind == kind]:
            facts.append(f"{title}: {listed(names)}")
    if logged := [column.name for column in schema.columns if column.logged]:
        facts.append(f"positive, so the model's parameters and figures are of their logarithms: {listed(logged)}")
    facts += decisions(schema)
    if schema.target is not None:
        known = f", with known noise in {schema.noise_std}" if schema.noise_std else ""
        facts.append(f"target: {listed([target.name for target in schema.targets])}{known}")
    if schema.timing is not None and schema.timing.inputs:
        facts.append(f"inputs: {listed([column.name for column in schema.timing.inputs])}")
    for column in schema.conditions:
        facts.append(
            f"condition: {column.name} ({f'{len(column.categories)} categories' if column.categories else 'a number'})"
        )
    if schema.constants:
        facts.append(f"constant, so kept out of the model and put back into results: {listed(list(schema.constants))}")
    for reason in dict.fromkeys(schema.skipped.values()):
        facts.append(f"skipped: {listed([name for name, why in schema.skipped.items() if why == reason])} ({reason})")
    if not schema.is_image:
        gaps = _missing(splits)
        worst = listed([f"{name} {count:,}" for name, count in gaps[gaps > 0].sort_values(ascending=False).items()])
        facts.append(f"missing cells: {gaps.sum():,} ({worst})" if gaps.any() else "missing cells: none")
    return facts + splits.notes


def column_table(splits: Splits) -> pd.DataFrame:
    """Return a line for each modelled column. The statistics are the training rows'."""
    lines = []
    columns = [*zip(splits.schema.columns, splits.train.rows.T, _missing(splits), strict=True)]
    for column, cells, gaps in columns[-splits.schema.target_count if splits.schema.picture else 0 :]:
        line: dict[str, Any] = {
            "column": column.name,
            "type": "positive" if column.logged else column.kind,
            "missing": gaps,
        }
        cells = cells[~cells.isnan()].double()
        cells = cells.exp() if column.logged else cells
        if column.categories:
            counts = cells.long().bincount(minlength=len(column.categories)).tolist()
            by_count = sorted(zip(column.categories, counts, strict=True), key=lambda pair: -pair[1])
            line["values"] = listed([f"{name} ({count:,})" for name, count in by_count], 5)
        elif len(cells) and column.kind == "date":
            line["values"] = " to ".join(str(pd.Timestamp(day.item(), unit="D").year) for day in cells.aminmax())
        elif len(cells):
            line |= {"mean": cells.mean().item(), "sd": pd.Series(cells.numpy()).std(), "values": _about(cells.numpy())}
        lines.append(line)
    return pd.DataFrame(lines, columns=["column", "type", "missing", "mean", "sd", "values"])


def _about(cells: np.ndarray) -> str:
    """Give a column's range roughly, since its ends are the cells of two rows."""
    if not (width := np.ptp(cells)):
        return "one value"
    step = 10.0 ** np.floor(np.log10(width / 2))
    return f"within {np.floor(cells.min() / step) * step:z,.12g} to {np.ceil(cells.max() / step) * step:z,.12g}"


def held_by(module: LatentModule) -> list[str]:
    """Return a sentence on what the checkpoints hold of the data, if anything."""
    held = module._held_data() if isinstance(module, HoldsData) else None
    return [] if held is None else [f"The checkpoints hold {held}, so share them only as you would the data."]


def ending_of(module: LatentModule, metrics: dict[str, Any]) -> str:
    if module.converged:
        return f"The fit converged in {metrics['fit_seconds']:.1f} s."
    return f"The fit did not converge: it reached its limit of steps or time after {metrics['fit_seconds']:.1f} s."


def found_by(module: LatentModule, metrics: dict[str, Any]) -> list[str]:
    """Return the sizes that the fit has, whether it found them or was given them."""
    sizes = {title: metrics[key] for key, title in _SIZES.items() if key in metrics}
    if hasattr(module, "latent_dim"):
        sizes = {getattr(module, "latent_title", "latent dimensions"): module.latent_dim} | sizes
    return [f"{title}: {size:g}" for title, size in sizes.items()]


def scores_in_words(module: LatentModule, metrics: dict[str, Any]) -> list[str]:
    """Return a sentence on how well the model does, on the rows that say most about that."""
    parts = {"test": "the test rows", "val": "the validation rows", "leave_one_out": "each row when it is left out"}
    for part, rows in (parts | {"train": "the rows that it was fitted to"}).items():
        values = {key: metrics[f"{part}/{key}"] for key in _IN_WORDS if f"{part}/{key}" in metrics}
        if said := [_IN_WORDS[key].format(value) for key, value in values.items()]:
            return [f"On {rows}, the model {' and '.join(said)}."]
    return []


def with_error(metrics: dict[str, Any], name: str) -> str:
    """Give a score, with its standard error where it has one."""
    error = metrics.get(f"{name}_se")
    return f"{metrics[name]:.3f}" if error is None else f"{metrics[name]:.3f} +- {error:.2g}"


def headline_scores(module: LatentModule) -> dict[str, str]:
    return {
        "log_likelihood": f"log-likelihood, nats per row ({module.log_likelihood_kind})",
        "amortization_gap": "amortization gap, nats per row",
        "explained_variance": "share of the variance explained",
        "rmse": "root mean squared error",
        **{f"rmse_{target.name}": f"RMSE of {target.name}" for target in module.schema.targets},
        "rolling_rmse": "RMSE of rolling-origin forecasts",
        "naive_rmse": "RMSE of the seasonal naive rule",
        "accuracy": "accuracy",
        "bits_per_dim": "bits per dimension",
    }


def _missing(splits: Splits) -> pd.Series:
    counts = sum(
        sum(block.isnan().sum(0).numpy() for block in part.rows.split(65536))
        if part.stream is None
        else part.stream.missing
        for part in splits.parts.values()
    )
    return pd.Series(counts, [column.name for column in splits.schema.columns])
