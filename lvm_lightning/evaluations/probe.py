"""How well a linear model reads the labels from the latent space."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from lvm_lightning.core.reports.section import Section, short
from lvm_lightning.data.splits.parts import NO_LABEL, Part
from lvm_lightning.evaluations.base import Evaluation, Findings, latent_means

_MOST_CLASSES = 20  # that are numbers, unless they are whole and each has several rows
_DRAWN = 30


class Probe(Evaluation):
    """A logistic regression on the training rows' latent means gives `probe_accuracy` on held-out rows.

    Labels that measure something get a ridge regression and `probe_r2`. Rows without a label are left out.
    """

    method = "embed"

    def lack(self, part: Part) -> str | None:
        if part.labels is None:
            return "they have no labels; name a column of them with data.label"
        labels = _labelled(part).labels
        return None if len(pd.unique(labels)) > 1 else "they have fewer than two different labels; hold more rows out"

    def findings(self, module: Any, train: Part, held_out: Part) -> Findings:
        parts = _labelled(train), _labelled(held_out)
        z, labels = [latent_means(module, part) for part in parts], [pd.Series(part.labels) for part in parts]
        numbers = pd.to_numeric(pd.concat(labels), errors="coerce")
        are_codes = (numbers % 1 == 0).all() and numbers.value_counts().median() >= 5
        if numbers.hasnans or numbers.nunique() <= _MOST_CLASSES or are_codes:
            return _classified(z, [own.astype(str) for own in labels])
        return _regressed(z, np.split(numbers.to_numpy(float), [len(z[0])]))


def _labelled(part: Part) -> Part:
    labels = pd.Series(part.labels)
    return part.take(np.flatnonzero(labels.notna() & (labels != NO_LABEL)))


def _classified(z: list[np.ndarray], labels: list[pd.Series]) -> Findings:
    model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000)).fit(z[0], labels[0])
    is_right = labels[1] == model.predict(z[1])
    table = is_right.groupby(labels[1]).agg(rows="size", accuracy="mean").rename_axis("label").reset_index()
    drawn = table[table["rows"] > 2].nlargest(_DRAWN, "rows").sort_index()  # a rare label may be somebody's name
    figure = Figure((7.5, 0.9 + 0.22 * len(drawn)))
    axes = figure.subplots()
    axes.barh(range(len(drawn)), drawn["accuracy"])
    axes.set_yticks(range(len(drawn)), map(short, drawn["label"]))
    axes.set(xlabel="share of rows that the probe gets right", xlim=(0, 1))
    axes.invert_yaxis()
    caption = (
        f"A logistic regression on the latent means gets {is_right.mean():.1%} of the labels right. The commonest "
        f"label alone would get {(labels[1] == labels[0].mode()[0]).mean():.1%}."
    )
    section = Section("probe", "Labels read from the latent space", caption, figure, table, table_on_page=False)
    return Findings({"probe_accuracy": float(is_right.mean())}, section)


def _regressed(z: list[np.ndarray], labels: list[np.ndarray]) -> Findings:
    model = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-3, 3, 13))).fit(z[0], labels[0])
    figure, share = Figure((7.5, 3.2)), float(model.score(z[1], labels[1]))
    axes = figure.subplots()
    axes.axline((labels[1].mean(),) * 2, slope=1, color="#cccccc", zorder=0)
    axes.scatter(model.predict(z[1]), labels[1], s=10, linewidths=0, alpha=0.7)
    axes.set(xlabel="read from the latent space", ylabel="label")
    caption = f"A ridge regression on the latent means explains {share:.1%} of the labels' variance."
    return Findings({"probe_r2": share}, Section("probe", "Labels read from the latent space", caption, figure))
