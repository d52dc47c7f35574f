"""The figure of a GP-LVM's relevances."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure

from lvm_lightning.core import tasks
from lvm_lightning.core.reports.section import EXHIBITS, Exhibit
from lvm_lightning.data.splits.parts import Splits
from lvm_lightning.models import GPLVMModule


@EXHIBITS.named("latent_relevance")
def latent_relevance(module: GPLVMModule, splits: Splits) -> Iterator[Exhibit]:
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
    yield Exhibit("relevance", "Relevance of the latent dimensions", caption, figure, table, table_on_page=False)
