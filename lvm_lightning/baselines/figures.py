"""The sections of the baselines' reports."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure

import lvm_lightning.mixture.figures  # noqa: F401  (a kernel density is drawn as a mixture is)
from lvm_lightning.baselines.bayesian_linear import BayesianLinearModule
from lvm_lightning.baselines.knn import KNNModule
from lvm_lightning.core.reports.section import COLOURS, SECTIONS, Section
from lvm_lightning.data.splits.parts import Splits


@SECTIONS.named("neighbours")
def neighbours(module: KNNModule, splits: Splits) -> Iterator[Section]:
    if len(accuracy := module.history["leave_one_out/accuracy"]) > 1:
        figure = Figure((7.5, 2.6))
        axes = figure.subplots()
        axes.plot(range(1, len(accuracy) + 1), accuracy, marker=".")
        axes.axvline(module.k, color=COLOURS[1])
        axes.set(xlabel="k", ylabel="leave-one-out accuracy")
        yield Section("neighbours", "The number of neighbours", f"k = {module.k} was chosen.", figure)


@SECTIONS.named("feature_weights")
def feature_weights(module: BayesianLinearModule, splits: Splits) -> Iterator[Section]:
    intercept, weights, covariance = (part.cpu().numpy() for part in module.coefficients())
    table = pd.DataFrame({"feature": module.features.names(), "mean": weights, "sd": covariance.diagonal() ** 0.5})
    unit = "in the inputs' own units" if module.features.kind == "linear" else "of features of standardized inputs"
    caption, contrasts = f"Their posterior, {unit}. The intercept is {intercept:.6g}.", module._contrasts()
    caption += " They are for the target's logarithm." if module._takes_logs else ""
    if len(contrasts):
        caption += " The data decide only the differences between an input's categories: see Contrasts."
    yield Section("weights", "Weights", caption, table=table)
    if len(contrasts):
        caption = "What a category adds to the target over its reference, with the other inputs held."
        yield Section("contrasts", "Contrasts", caption, table=contrasts)
