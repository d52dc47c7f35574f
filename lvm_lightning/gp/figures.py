"""The sections of a Gaussian process's report."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure

from lvm_lightning.core import tasks
from lvm_lightning.core.reports.section import SECTIONS, Section
from lvm_lightning.data.splits.parts import Splits
from lvm_lightning.gp.lvm import GPLVMModule
from lvm_lightning.gp.module import GPClassifierModule, GPModule


@SECTIONS.named("latent_relevance")
def latent_relevance(module: GPLVMModule, splits: Splits) -> Iterator[Section]:
    spread = module.process.posteriors[:, : module.latent_dim].var(0).cpu().numpy()
    names, relevance = tasks.latent_names(module.latent_dim), module.relevance.cpu().numpy()
    table = pd.DataFrame({"dimension": names, "relevance": relevance, "variance_of_means": spread})
    figure = Figure((7.5, 2.6))
    titles = "relevance", "variance of the rows' means"
    for axes, values, title in zip(figure.subplots(1, 2), (relevance, spread), titles, strict=True):
        axes.bar(names, values)
        axes.set(ylabel=title)
        axes.tick_params(axis="x", labelrotation=90 * (len(names) > 10))
    caption = (
        "Relevance is how fast the columns change along a dimension, as a share of the fastest. Along one that is "
        "switched off, all rows have the same mean."
    )
    yield Section("relevance", "Relevance of the latent dimensions", caption, figure, table, table_on_page=False)


@SECTIONS.named("target_correlations")
def target_correlations(module: GPModule, splits: Splits) -> Iterator[Section]:
    if len(names := [target.name for target in module.schema.targets]) > 1:
        matrix = pd.DataFrame(module._target_correlation().cpu().numpy(), columns=names)
        caption = "How the targets' functions move together, noise aside. Near 1 or -1, one stands in for another."
        table = tasks.beside(pd.DataFrame({"target": names}), matrix)
        yield Section("target_correlations", "Correlations of the targets", caption, table=table)


@SECTIONS.named("hyperparameters")
def hyperparameters(module: GPModule | GPClassifierModule, splits: Splits) -> Iterator[Section]:
    vector = module.process.hyperparameters
    lines = [
        (slot.term, slot.name, column, value, "learned" if slot.learned else "held")
        for slot in vector.slots
        for column, value in zip(slot.columns or [""], vector()[slot.at].tolist(), strict=True)
    ]
    table = pd.DataFrame(lines, columns=["term", "name", "input", "value", "how"])
    caption = "In the data's own units; a date's is the day. The function hardly changes within a lengthscale."
    if len(drawn := module.process.drawn_theta):
        values = torch.stack([vector(theta)[: len(table)] for theta in drawn]).cpu().numpy()
        table["lower_80"], table["upper_80"] = np.quantile(values, [0.1, 0.9], axis=0)
        caption += f" Each value is the mode. Answers average over {len(drawn)} draws, 80% of them within the limits."
    caption += " Variances are on the scale of the target's logarithm." if module.schema.log_scales else ""
    yield Section("hyperparameters", "Hyperparameters", caption, table=table)
