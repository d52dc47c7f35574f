"""Whether each known factor has a latent dimension of its own."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.stats import entropy
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.metrics import mutual_info_score

from lvm_lightning.core import tasks
from lvm_lightning.core.reports.section import Section, short
from lvm_lightning.data.splits.parts import Part
from lvm_lightning.errors import InputError
from lvm_lightning.evaluations.base import Evaluation, Findings, latent_means

_CODE_BINS, _FACTOR_BINS = 20, 10
_FOREST_ROWS = 3000


def mig(z: Any, factors: Any) -> float:
    """Return the mutual information gap (Chen et al., 2018) of codes (n, latent) for known factors (n, factors).

    It is the mean over factors of the lead of the most informative dimension over the next, as a share of the factor's
    entropy. A dimension is cut into 20 equal bins, and a factor of more than 20 numbers into ten of equal counts.
    """
    return float(_gaps(_information(np.asarray(z, float), _as_factors(factors))).mean())


class DCI(NamedTuple):
    disentanglement: float  # 1 where each dimension serves one factor
    completeness: float  # 1 where each factor needs one dimension
    informativeness: float  # the held-out accuracy for a category, and R^2 for a number, averaged over factors


def dci(z: Any, factors: Any, held_out_z: Any, held_out_factors: Any) -> DCI:
    """Return Eastwood and Williams's (2018) scores, from the importances of a random forest for each factor."""
    importance, scores = [], []
    for (_, known), (_, later) in zip(_as_factors(factors).items(), _as_factors(held_out_factors).items(), strict=True):
        kind = RandomForestRegressor if known.dtype.kind == "f" else RandomForestClassifier
        forest = kind(20, min_samples_leaf=5, max_features=None, random_state=0)
        importance.append(forest.fit(np.asarray(z)[known.notna()], known.dropna()).feature_importances_)
        scores.append(forest.score(np.asarray(held_out_z)[later.notna()], later.dropna()))
    return DCI(_purity(np.transpose(importance)), _purity(np.array(importance)), float(np.mean(scores)))


def _purity(importance: np.ndarray) -> float:
    """Return 1 less the entropy of each line's shares, out of its greatest. A line weighs as much as its sum."""
    lines = importance[importance.sum(1) > 0]
    if not len(lines) or lines.shape[1] == 1:
        return float(len(lines) > 0)
    return float(np.average(1 - entropy(lines, base=lines.shape[1], axis=1), weights=lines.sum(1)))


def _as_factors(factors: Any) -> pd.DataFrame:
    """Return numbers as floats, and anything else as text."""
    frame = pd.DataFrame(factors).infer_objects()
    frame = frame.astype({name: float if cells.dtype.kind in "iuf" else "str" for name, cells in frame.items()})
    for name in frame.columns[frame.nunique() < 2]:
        raise InputError(f"The factor {name!r} has fewer than two values in these rows; leave it out.")
    return frame


def _information(z: np.ndarray, factors: pd.DataFrame) -> np.ndarray:
    """Return the mutual information of each factor with each dimension, as a share of the factor's entropy."""
    bins, shares = np.array([pd.cut(code, _CODE_BINS, labels=False) for code in z.T]), []
    for _, cells in factors.items():
        known = cells.dropna()
        is_continuous = known.dtype.kind == "f" and known.nunique() > _CODE_BINS
        levels = pd.factorize(pd.qcut(known, _FACTOR_BINS, duplicates="drop") if is_continuous else known)[0]
        whole = entropy(np.bincount(levels)) or 1
        shares.append([mutual_info_score(levels, code) / whole for code in bins[:, cells.notna()]])
    return np.array(shares)


def _gaps(information: np.ndarray) -> np.ndarray:
    ordered = np.sort(np.pad(information, ((0, 0), (1, 0))), 1)  # a single dimension leads over nothing
    return ordered[:, -1] - ordered[:, -2]


class Disentanglement(Evaluation):
    """Gives `mig`, `dci_disentanglement`, `dci_completeness` and `dci_informativeness` of the latent means."""

    method = "embed"

    def lack(self, part: Part) -> str | None:
        if part.factors is None:
            return "they have no known factors; name their columns with data.factors, or use data=shapes"
        constant = part.factors.columns[part.factors.nunique() < 2]
        return f"the factor {constant[0]!r} does not vary in them; leave it out" if len(constant) else None

    def findings(self, module: Any, train: Part, held_out: Part) -> Findings:
        train, z, factors = train.thinned(_FOREST_ROWS), latent_means(module, held_out), _as_factors(held_out.factors)
        information, scores = _information(z, factors), dci(latent_means(module, train), train.factors, z, factors)
        metrics = {"mig": float(_gaps(information).mean())} | {f"dci_{key}": v for key, v in scores._asdict().items()}
        table = pd.DataFrame(information, columns=tasks.latent_names_of(module, z.shape[1]))
        caption = (
            f"A disentangled model has one dark cell for each factor. The mutual information gap is "
            f"{metrics['mig']:.3f}. By DCI, disentanglement is {scores.disentanglement:.2f}, completeness "
            f"{scores.completeness:.2f} and informativeness {scores.informativeness:.2f}. All are 1 at best."
        )
        listed = tasks.beside(pd.DataFrame({"factor": factors.columns, "gap": _gaps(information)}), table)
        figure = _figure(table, factors.columns)
        return Findings(
            metrics, Section("disentanglement", "Known factors", caption, figure, listed, table_on_page=False)
        )


def _figure(information: pd.DataFrame, factors: pd.Index) -> Figure:
    figure = Figure((7.5, 1.2 + 0.3 * len(factors)))
    axes, named = figure.subplots(), range(0, information.shape[1], 1 + information.shape[1] // 21)
    cells = axes.imshow(information, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    axes.set_xticks(named, [short(information.columns[j], 10) for j in named])
    axes.set_yticks(range(len(factors)), map(short, factors))
    figure.colorbar(cells, label="share of the entropy")
    return figure
