"""Figures and tables of the linear family."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from torch import Tensor

from lvm_lightning.core.reports.common import scatter
from lvm_lightning.core.reports.images import picture_grid
from lvm_lightning.core.reports.section import COLOURS, SECTIONS, Section, short
from lvm_lightning.core.tasks import beside, latent_names, latent_names_of
from lvm_lightning.data.splits.parts import Splits
from lvm_lightning.data.statistics.sampling import thin
from lvm_lightning.linear.bayesian_pca import BayesianPCAModule
from lvm_lightning.linear.pca import PCAModule

_NAMED_ROWS = 60  # more columns than this are drawn without their names
_ACTIVE = 0.01
_SHOWN = 30  # components


@SECTIONS.named("principal_components")
def principal_components(module: PCAModule, splits: Splits) -> Iterator[Section]:
    yield _explained_variance(module.variances, module.total_variance)
    if module.latent_dim > 1 and not module.schema.is_image:
        yield _biplot(module, splits)
    yield weights_section(module, module.directions, "components", "Components", "The direction of each component.")


@SECTIONS.named("weights")
def weights(module: Any, splits: Splits) -> Iterator[Section]:
    gaussian, variances = module.gaussian, module.gaussian.weight.square().sum(0)
    if len(variances):
        yield _explained_variance(variances, variances.sum() + gaussian.noise.sum())
        section = weights_section(
            module, gaussian.weight, "weights", "Weights", "W: how each component moves each column."
        )
        section.table = by_column(module, gaussian.unit[:, None] * gaussian.weight)
        section.table["noise_sd"] = (gaussian.unit * gaussian.noise.sqrt()).cpu().numpy()
        yield section


def by_column(module: Any, matrix: Tensor) -> pd.DataFrame:
    table = pd.DataFrame(matrix.cpu().numpy(), columns=latent_names_of(module))
    return beside(pd.DataFrame({"column": module.schema.modelled_names}), table)


def weights_section(
    module: Any, matrix: Tensor, name: str, title: str, caption: str, order: Any = slice(None)
) -> Section:
    """Draw weights as pictures for images, as curves for a spectrum's many columns, or else as a Hinton diagram."""
    table, names, values = by_column(module, matrix), module.schema.modelled_names, matrix[:, :_SHOWN].cpu()
    if module.schema.is_image:
        pictures = (0.5 + 0.5 * values / values.abs().amax(0).clamp(min=1e-300)).T.reshape(-1, *module.schema.shape)
        return Section(name, title, f"{caption} Grey is 0.", picture_grid(pictures, 10), table, table_on_page=False)
    if len(names) > _NAMED_ROWS:
        figure = Figure((7.5, 3.2))
        axes = figure.subplots()
        axes.plot(values[:, :5], linewidth=1, label=latent_names(min(5, values.shape[1])))
        ticks = np.linspace(0, len(names) - 1, 6).astype(int)
        axes.set_xticks(ticks, [short(names[j], 14) for j in ticks])
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
        return Section(name, title, caption, figure, table, table_on_page=False)
    caption += " In this Hinton diagram a square's area is the size; blue is positive, orange negative."
    figure = hinton(values.numpy()[order], np.array(names)[order].tolist(), latent_names_of(module)[:_SHOWN])
    return Section(name, title, caption, figure, table, table_on_page=matrix.shape[1] <= 10)


def hinton(values: np.ndarray, names: list[str], latent: list[str]) -> Figure:
    """Draw the table's columns across the page where they are many, since squares that fit its height are tiny."""
    down, across = list(map(short, names)), [short(name, 14) for name in latent]
    if len(across) < len(down) and 12 < len(down) <= 32:
        values, down, across = values.T, across, down
    rows, columns = values.shape
    cell = min(0.5, 6.6 / columns, max(0.24, 6 / rows))
    figure = Figure((cell * columns, cell * rows))
    figure.set_layout_engine("none")  # the names widen it as it is rendered
    axes, side = figure.add_axes((0, 0, 1, 1)), 0.92 * np.sqrt(np.abs(values) / (np.abs(values).max() or 1)).ravel()
    y, x = (place.ravel() for place in np.indices(values.shape))
    axes.bar(x, side, side, y - side / 2, color=np.where(values.ravel() > 0, *COLOURS[:2]))
    axes.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5), aspect="equal")
    axes.set_yticks(range(rows), down)
    axes.set_xticks(range(columns), across, rotation=90 * (0.085 * max(map(len, across)) > cell))
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.spines[:].set_visible(False)
    return figure


def _explained_variance(variances: Tensor, total: Tensor) -> Section:
    shares = (variances / total).cpu().numpy()
    table = pd.DataFrame({"component": latent_names(len(shares)), "share": shares, "cumulative": shares.cumsum()})
    figure, shown = Figure((7.5, 2.6)), table.head(50)
    axes = figure.subplots()
    axes.bar(shown.index + 1, shown["share"], label="each")
    axes.plot(shown.index + 1, shown["cumulative"], ".-", color=COLOURS[1], label="together")
    axes.set(xlabel="component", ylim=(0, 1.03))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    caption = "The share of the total variance that the components account for."
    return Section("explained_variance", "Explained variance", caption, figure, table, table_on_page=len(table) <= 10)


def _biplot(module: PCAModule, splits: Splits) -> Section:
    rows, labels = thin(splits.train.rows, 2000), splits.train.labels
    scores = module(rows)[:, :2].cpu().numpy()
    arrows = (module.directions[:, :2] * module.variances[:2].sqrt()).cpu().numpy()
    lengths = np.linalg.norm(arrows, axis=1)
    arrows = arrows * 0.9 * np.abs(scores).max() / lengths.max()
    figure = Figure((7.5, 5))
    axes = figure.subplots()
    scatter(axes, scores, None if labels is None else thin(labels, 2000))
    for j in np.argsort(-lengths)[:12]:
        if lengths[j] > 0.05 * lengths.max():
            x, y = arrows[j]
            axes.annotate("", (x, y), (0, 0), arrowprops={"arrowstyle": "->", "color": "#1f2933", "shrinkA": 0})
            place: dict[str, Any] = {"ha": "left" if x > 0 else "right", "va": "bottom" if y > 0 else "top"}
            axes.text(x, y, short(module.schema.value_names[j], 20), fontsize=8, **place)
            axes.update_datalim([(1.5 * x, 1.1 * y)])
    axes.autoscale_view()
    shares = (module.variances / module.total_variance).tolist()
    axes.set(xlabel=f"z1 ({shares[0]:.1%})", ylabel=f"z2 ({shares[1]:.1%})")
    caption = "The rows on the first two components. An arrow shows the way in which a column grows, for the longest."
    return Section("biplot", "Biplot", caption, figure)


@SECTIONS.named("views")
def views(module: BayesianPCAModule, splits: Splits) -> Iterator[Section]:
    if not (module.view_names and module.latent_dim):
        return
    shares, names = module.view_variance_ratio.cpu().numpy(), latent_names_of(module)
    shown = shares[:, :_SHOWN]
    figure = Figure((min(7.5, 2.6 + 0.45 * shown.shape[1]), 1.1 + 0.35 * len(shares)))
    axes = figure.subplots()
    figure.colorbar(axes.imshow(shown, cmap="Blues", vmin=0, aspect="auto"), format=PercentFormatter(1, 0), aspect=8)
    axes.set_xticks(range(shown.shape[1]), names[:_SHOWN], rotation=90 * (shown.shape[1] > 12))
    axes.set_yticks(
        range(len(shares)),
        [f"{short(view, 20)} ({total:.0%})" for view, total in zip(module.view_names, shares.sum(1), strict=True)],
    )
    counts = (shares > _ACTIVE).sum(0)
    finding = (
        f"Components that explain over {_ACTIVE:.0%} of several views: {(counts > 1).sum()}. "
        f"Of one view alone: {(counts == 1).sum()}."
    )
    caption = "The share of each view's variance that each component explains. Beside its name is that of all together."
    table = beside(pd.DataFrame({"view": module.view_names}), pd.DataFrame(shares, columns=names))
    yield Section("views", "Views", caption, figure, table, table_on_page=False, finding=finding)


@SECTIONS.named("relevance")
def relevance(module: BayesianPCAModule, splits: Splits) -> Iterator[Section]:
    figure = Figure((7.5, 3.2))
    axes, curves = figure.subplots(), [curve for key, curve in module.history.items() if key.startswith("relevance/")]
    for j, curve in enumerate(curves):
        kept = j < module.latent_dim
        look = {"color": COLOURS[0]} if kept else {"color": "#9aa5b1", "marker": "x", "markevery": [-1]}
        label = {0: "kept", module.latent_dim: "switched off"}.get(j)
        axes.plot(range(1, len(curve) + 1), curve, linewidth=1, label=label, **look)  # type: ignore[arg-type]
    axes.set(xlabel="iteration", ylabel="1 / alpha", yscale="log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if curves:
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    caption = f"The prior variance of each component's weights. Components that remain: {module.latent_dim}."
    yield Section("relevance", "Relevance", caption, figure)
