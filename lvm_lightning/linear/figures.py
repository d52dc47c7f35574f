"""The report of a factor analysis: what was found, the loadings, the fit and the scales."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from lvm_lightning.core.reports.section import SECTIONS, Rounded, Section, rounded, short
from lvm_lightning.core.tasks import beside, latent_names_of
from lvm_lightning.data.splits.parts import Splits
from lvm_lightning.data.text import counted, listed
from lvm_lightning.linear.component_figures import by_column, weights_section
from lvm_lightning.linear.diagnostics import FactorModel, reliability_table
from lvm_lightning.linear.item_factors import ItemFactors
from lvm_lightning.linear.parallel_analysis import parallel_analysis
from lvm_lightning.linear.sizing import sample_of

_SMALL, _WIDEST, _CURVES = 0.3, 10, 30  # a loading; factors in a table; items
_ROTATIONS = {
    None: "not rotated",
    "varimax": "varimax, with Kaiser normalisation",
    "promax": "promax (power 4, from Kaiser-normalised varimax); the pattern matrix",
    "oblimin": "direct oblimin, without normalisation; the pattern matrix",
    "oblimin_kaiser": "direct oblimin, with Kaiser normalisation; the pattern matrix",
}
_INDICES = {"chi_square": "chi-square", "dof": "df", "p_value": "p", "rmsea": "RMSEA", "tli": "TLI", "bic": "BIC"}
_INDICES |= {"rmsea_lower": "RMSEA from", "rmsea_upper": "RMSEA to", "cfi": "CFI", "srmr": "SRMR", "kmo": "KMO"}


@SECTIONS.named("factors")
def factors(module: FactorModel, splits: Splits) -> Iterator[Section]:
    yield _loadings(module)
    yield _fit(module)
    yield _factors(module)
    if len(getattr(module, "weight_std", ())):
        yield _estimates(module)
    rows, part = sample_of(splits.train.rows), module.gaussian
    yield _scree(
        part.as_numbers(rows)[0] if isinstance(part, ItemFactors) and part.unordered else module.schema.modelled(rows),
        module,
    )


def _order(module: FactorModel) -> np.ndarray:
    """Sort the columns by their factor, and within it by the size of their loading. A pattern keeps their order."""
    if module.solution.mask is not None:
        return np.arange(module.schema.width)
    sizes = module.loadings.abs().cpu().numpy()
    return np.lexsort((-sizes.max(1), sizes.argmax(1)))


def _loadings(module: FactorModel) -> Section:
    how = (
        _ROTATIONS[module.hparams["rotation"]]
        if module.solution.mask is None
        else "those outside the pattern are fixed at 0"
    )
    caption, order = f"Standardised; {how}. Those under {_SMALL} are grey.", _order(module)
    section = weights_section(module, module.loadings, "loadings", "Loadings", caption, order)
    uniqueness = pd.DataFrame({"uniqueness": module.solution.uniquenesses.cpu().numpy()})
    section.table = beside(table := by_column(module, module.loadings), uniqueness)
    if section.table_on_page:
        table = table if module.solution.mask is None else table.mask(table.eq(0))
        section.shown = beside(rounded(table, muted_under=_SMALL), rounded(uniqueness)).iloc[order]
    count, share = len(latent_names_of(module)), float(module.solution.explained_variance_ratio.sum())
    what = "One factor accounts" if count == 1 else f"{count} factors account"
    section.finding = f"{what} for {share:.0%} of the variance of the {module.schema.width:,} columns."
    if (weak := module.loadings.abs().amax(1) < _SMALL).any() and not module.schema.is_image:
        section.finding += f" No factor has a loading of {_SMALL} or more on {module.schema.quoted(weak)}."
    return section


def _fit(module: FactorModel) -> Section:
    found = module.fit_statistics
    table = pd.DataFrame([{title: found[key] for key, title in _INDICES.items() if key in found}])
    shown: dict[str, Any] = {}
    caption, finding = "There is no chi-square test for this fit.", ""
    if "rmsea" in found:
        p = "< 0.001" if found["p_value"] < 0.001 else Rounded.of(found["p_value"], 3)
        rmsea = "{rmsea:.3f} ({rmsea_lower:.3f} to {rmsea_upper:.3f})".format(**found)
        shown = {"chi-square": Rounded.of(found["chi_square"], 1), "df": found["dof"], "p": p, "RMSEA (90%)": rmsea}
        correction = ", with Bartlett's correction" if module.solution.mask is None else ""
        caption = (
            "C2, on the margins and pairs"
            if isinstance(module.gaussian, ItemFactors)
            else f"Against any covariance{correction}"
        )
        caption += ". RMSEA under 0.06, CFI and TLI over 0.95 and SRMR under 0.08 are good."
        is_good, is_fair = (
            found["rmsea"] < most and found["cfi"] > least for most, least in ((0.06, 0.95), (0.08, 0.9))
        )
        verdict = "good" if is_good else "fair" if is_fair else "poor"
        finding = f"By the usual limits the fit is {verdict}: RMSEA {found['rmsea']:.3f}, CFI {found['cfi']:.3f}."
    digits = {"cfi": 3, "tli": 3, "srmr": 3, "kmo": 2, "bic": 0}
    shown |= {key.upper(): Rounded.of(found[key], count) for key, count in digits.items() if key in found}
    caption += " A KMO over 0.6 means that the columns suit a factor analysis." if "kmo" in found else ""
    caption += " A lower BIC is better."
    return Section("fit", "Fit", caption, table=table, shown=pd.DataFrame([shown], dtype=object), finding=finding)


def _factors(module: FactorModel) -> Section:
    shares, names = module.solution.explained_variance_ratio.cpu().numpy(), latent_names_of(module)
    table = pd.DataFrame({"factor": names, "variance": shares * module.schema.width, "share": shares})
    table["cumulative"], caption = shares.cumsum(), "The variance of the standardised columns that each factor explains"
    if (module.solution.mask is not None and not module.solution.is_orthogonal) or module.hparams["rotation"] not in (
        None,
        "varimax",
    ):
        table = beside(table, pd.DataFrame(module.solution.factor_correlation.cpu().numpy(), columns=names))
        caption += ", the factors' correlations"
    scales = reliability_table(module).reset_index(drop=True)
    caption += ", and the reliability of the sum of each factor's own items, with those that load negatively reversed."
    table = beside(table, scales)
    low = [name for name, omega in zip(names, scales["omega"], strict=True) if omega < 0.7]
    finding = f"The sum of the items is not very reliable, with an omega under 0.7, for {listed(low)}." if low else ""
    if (own := module.fit_statistics.get("omega_hierarchical")) is not None:
        finding = f"The general factor explains {own:.0%} of the variance of the items' sum. {finding}".strip()
        caption += " Omega hierarchical counts only the factor itself."
    shown = rounded(table.drop(columns=["variance", "cumulative"])) if len(names) <= _WIDEST else None
    return Section("factors", "Factors", caption, table=table, table_on_page=False, shown=shown, finding=finding)


def _estimates(module: Any) -> Section:
    names, unit = np.array(latent_names_of(module)), module.gaussian.unit[:, None]
    own, columns = module.solution.mask.T.nonzero().T  # in the order of the factors
    parts = unit * module.gaussian.pattern(), unit * module.weight_std, module.loadings, module.loadings_std
    lines = [np.array(module.schema.value_names)[columns], *(part.cpu()[columns, own] for part in parts)]
    first, second = np.triu_indices(0 if module.solution.is_orthogonal else len(names), 1)
    correlations = [
        part.cpu()[first, second] for part in (module.solution.factor_correlation, module.factor_correlation_std)
    ]
    titles = ["factor", "with", "estimate", "standard_error", "standardised", "its_standard_error"]
    blocks = [names[own], *lines], [names[first], names[second], *correlations * 2]
    table = pd.concat([pd.DataFrame(dict(zip(titles, block, strict=True))) for block in blocks])
    caption = (
        "The loadings in the columns' own units or in logits, then any correlations. Standard errors are from the "
    )
    caption += (
        "products of the rows' gradients." if isinstance(module.gaussian, ItemFactors) else "observed information."
    )
    shown = rounded(table, 3).rename(columns=lambda title: title.replace("_", " "))
    return Section("estimates", "Estimates", caption, table=table, shown=shown)


def _scree(rows: Tensor, module: FactorModel) -> Section:
    count, observed, chance = parallel_analysis(rows)
    table = pd.DataFrame({"number": torch.arange(len(observed)) + 1, "eigenvalue": observed, "noise": chance})
    figure, shown = Figure((7.5, 2.8)), table.head(max(30, count + 5))
    axes = figure.subplots()
    axes.plot(shown["number"], shown["eigenvalue"], "o-", markersize=4, label="the data")
    axes.plot(shown["number"], shown["noise"], "--", label="noise, 95% point")
    axes.set(xlabel="number", ylabel="eigenvalue")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()
    caption = f"Eigenvalues of the correlation matrix. The number above noise, and so of factors suggested, is {count}."
    finding = f"Parallel analysis suggests {counted(count, 'factor')}." if count != len(latent_names_of(module)) else ""
    return Section("parallel_analysis", "Parallel analysis", caption, figure, table, False, finding=finding)


@SECTIONS.named("item_curves")
def item_curves(module: FactorModel, splits: Splits) -> Iterator[Section]:
    if not isinstance(part := module.gaussian, ItemFactors) or not len(part.ordinal):
        return
    slopes, ordinal, names = part.pattern().cpu(), part.ordinal.tolist(), latent_names_of(module)
    drawn, z = [j for j in _order(module).tolist() if j in ordinal][:_CURVES], torch.linspace(-3.5, 3.5, 71).double()
    across = min(5, len(drawn))
    figure = Figure((7.5, 0.3 + 1.45 * math.ceil(len(drawn) / across)))
    for place, j in enumerate(drawn):
        factor, column = int(slopes[j].abs().argmax()), module.schema.columns[j]
        eta = (z[:, None] * slopes[j, factor]).expand(-1, len(ordinal)).to(part.weight)
        chances = part.items().of_answers.log_chances(eta)[:, ordinal.index(j)].exp().cpu()
        axes = figure.add_subplot(math.ceil(len(drawn) / across), across, place + 1)
        for level, shade in enumerate(np.linspace(0, 0.9, len(column.categories))):
            axes.plot(z, chances[:, level], color=colormaps["viridis"](shade), linewidth=1.2)
        axes.set(title=f"{short(column.name, 12)} on {short(names[factor], 8)}", ylim=(0, 1), xticks=[-2, 0, 2])
        axes.set_yticks([0, 1] if place % across == 0 else [])
    tables = {"intercept": part.intercept_table(), "threshold": part.thresholds()}
    table = by_column(module, slopes)
    for title, values in tables.items():
        table = beside(
            table, pd.DataFrame(values.cpu().numpy(), columns=range(1, values.shape[1] + 1)).add_prefix(f"{title}_")
        )
    caption = (
        "Each answer's probability along the item's own factor, with the others at 0. The lowest answer is violet, and "
        "the highest yellow. Steep curves tell people apart well."
    )
    yield Section("items", "Item curves", caption, figure, table.iloc[ordinal], table_on_page=False)
