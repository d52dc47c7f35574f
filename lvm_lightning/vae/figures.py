"""The VAE's own figures."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure

from lvm_lightning.core import tasks
from lvm_lightning.core.reports import common
from lvm_lightning.core.reports.common import PLOTTED_ROWS
from lvm_lightning.core.reports.images import picture_grid
from lvm_lightning.core.reports.section import COLOURS, SECTIONS, Section, short
from lvm_lightning.core.tasks import latent_names
from lvm_lightning.core.training.global_state import seeded
from lvm_lightning.data.splits.parts import Splits
from lvm_lightning.parts.priors import takes_condition
from lvm_lightning.vae.module import VAEModule

_LINES = 20  # of pictures


@SECTIONS.named("vae")
def vae_sections(module: VAEModule, splits: Splits) -> Iterator[Section]:
    if splits.schema.conditions:
        yield from _conditions(module, splits)
    if hasattr(module, "n_clusters"):
        yield from _clusters(module, splits)
    if module.needs.counts:
        yield _counts(module, splits)
    yield from _dimensions(module, splits)


def _most_used_plane(z: np.ndarray) -> tuple[np.ndarray, dict[str, str]]:
    """Return the points on their two principal axes, or against their number if z has only one dimension."""
    if z.shape[1] == 1:
        return np.column_stack([np.arange(len(z)), z]), {"xlabel": "row", "ylabel": "z1"}
    axes = np.linalg.eigh(np.atleast_2d(np.cov(z.T, bias=True)))[1][:, :-3:-1]
    return (z - z.mean(0)) @ axes, {"xlabel": "first principal axis of z", "ylabel": "second principal axis of z"}


def _conditions(module: VAEModule, splits: Splits) -> Iterator[Section]:
    part, column = splits.train.thinned(PLOTTED_ROWS), splits.schema.conditions[0]
    assert part.conditions is not None
    values, figure = part.conditions[:, 0], Figure((7.5, 4.2))
    points, titles = _most_used_plane(common.embedded(module, [part]))
    labels = np.array(column.categories, object)[values.long().numpy()] if column.categories else values.numpy()
    common.scatter(axes := figure.subplots(), points, labels)
    axes.set(**titles)
    caption = f"Rows coloured by {column.name}."
    if not takes_condition(module.prior):
        caption += " The colours mix where z is free of it, as the model means it to be."
    yield Section("conditions", "Latent space by condition", caption, figure)
    if splits.schema.can_be_drawn:
        levels = (
            torch.arange(len(column.categories))[:_LINES]
            if column.categories
            else values.quantile(torch.linspace(0, 1, 7).to(values))
        )
        conditions = part.conditions[:1].repeat(12 * len(levels), 1)
        conditions[:, 0] = levels.repeat_interleave(12)
        lines = []
        for line in conditions.split(12):
            with seeded(0, module.device):
                lines.append(module.decode(tasks.given(module, line).sample_latent(12), line))
        images = torch.cat(lines)
        names = ", ".join(short(column.categories[int(v)]) if column.categories else f"{v:.3g}" for v in levels)
        caption = f"Each column is one draw of z. The lines have these values of {column.name}: {names}."
        yield Section(
            "samples_by_condition", "Samples by condition", caption, picture_grid(splits.schema.as_shown(images), 12)
        )


def _clusters(module: VAEModule, splits: Splits) -> Iterator[Section]:
    part, count = splits.train.thinned(PLOTTED_ROWS), module.n_clusters
    found = tasks.clusters(tasks.given(module, part.conditions), part.rows)["cluster"].to_numpy()
    rows = module.prior.get_buffer("count").sort(descending=True).values[:count].cpu().numpy()
    figure, (points, titles) = Figure((7.5, 3.8)), _most_used_plane(common.embedded(module, [part]))
    space, sizes = figure.subplots(1, 2, width_ratios=(3, 2))
    colours = np.array([COLOURS[k % len(COLOURS)] for k in range(count)])
    space.scatter(*points.T, c=colours[found], s=6, linewidths=0, alpha=0.6)
    for k in np.unique(found):
        space.text(*np.median(points[found == k], 0), str(k), ha="center", va="center", weight="bold")
    space.set(**titles)
    sizes.bar(range(count), rows, color=colours)
    sizes.set(xlabel="cluster", ylabel="training rows", xticks=range(0, count, 1 + count // 12))
    table, caption = (
        pd.DataFrame({"cluster": range(count), "rows": rows}),
        "Each row has its likeliest cluster's colour.",
    )
    yield Section("clusters", "Clusters", caption, figure, table, table_on_page=False)
    if splits.schema.can_be_drawn:
        with seeded(0, module.device):
            z = torch.cat([module.sample_latent(12, k) for k in range(min(count, _LINES))])
        images = splits.schema.as_shown(common.under_conditions_of(module, part, len(z)).decode(z))
        yield Section(
            "samples_by_cluster",
            "Samples by cluster",
            "Each line is drawn from one cluster, from 0 down.",
            picture_grid(images, 12),
        )
    if common.can_list(splits):
        by_part = [tasks.clusters(tasks.given(module, each.conditions), each.rows) for each in splits.parts.values()]
        table = common.listing(splits, pd.concat(by_part, ignore_index=True))
        caption = "Every row's likeliest cluster, and its probability of each."
        yield Section("assignments", "Assignments", caption, table=table, table_on_page=False)


def _counts(module: VAEModule, splits: Splits) -> Section:
    """Draw each row again at its own depth, and compare what the columns' means do not already decide."""
    part, figure = splits.shown.thinned(min(PLOTTED_ROWS, max(50, 2**22 // splits.schema.width))), Figure((7.5, 2.7))
    with seeded(0, module.device):
        again = module.likelihood.draw(module.reconstruct(part.rows, **part.given)).cpu()  # type: ignore[operator]
    both = [pd.DataFrame(rows.where(~part.rows.isnan(), torch.nan).numpy()) for rows in (part.rows, again)]
    spread, zeros, depth = figure.subplots(1, 3)
    for axes, title, (data, model) in (
        (spread, "log(1 + standard deviation)", [np.log1p(frame.std()) for frame in both]),
        (zeros, "share of zeros", [(frame == 0).sum() / frame.count() for frame in both]),
    ):
        axes.axline((0, 0), slope=1, color="#cccccc", zorder=0)
        axes.scatter(data, model, s=5, linewidths=0, alpha=0.6, rasterized=True)
        axes.set(title=title, xlabel="data", ylabel="model")
    z = common.embedded(module, [part])
    depth.scatter(
        part.rows.nansum(1).clamp(min=1).log10(), z[:, (j := int(z.var(0).argmax()))], s=5, linewidths=0, alpha=0.6
    )
    depth.set(title="z against depth", xlabel="log10 of a row's total", ylabel=f"z{j + 1}")
    caption = "On the left each point is a column, which should lie near the line. On the right each is a row."
    return Section("counts", "The counts beside the model's", caption, figure)


def _dimensions(module: VAEModule, splits: Splits) -> Iterator[Section]:
    part = splits.train.thinned(module.scored_training_rows)
    kl = module.kl_by_dimension(part.rows, **part.given).cpu().numpy()
    if len(kl) != module.latent_dim:  # the user's prior or posterior does not split into dimensions
        return
    table = pd.DataFrame({"dimension": latent_names(len(kl)), "kl": kl})
    figure = Figure((7.5, 2.4))
    axes = figure.subplots()
    axes.bar(table["dimension"], kl)
    axes.set_ylabel("KL divergence, nats")
    axes.set_xticks(range(0, len(kl), 1 + len(kl) // 21))
    caption = "How much each dimension tells about a row. The model does not use those near zero."
    yield Section("kl_by_dimension", "Use of the latent dimensions", caption, figure, table, table_on_page=False)
