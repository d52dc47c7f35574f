"""The checks of a fitted factor model: Heywood cases, identification, and the chi-square test of its fit."""

import math
from collections.abc import Iterable
from functools import reduce
from operator import add
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from lvm_lightning.core.numerics.densities import LOG_2PI
from lvm_lightning.core.tasks import latent_names_of
from lvm_lightning.data.splits.parts import Part
from lvm_lightning.data.statistics.scaling import center_and_scale
from lvm_lightning.linear import em_steps, factor_fit
from lvm_lightning.linear.base import turn_to_principal_axes
from lvm_lightning.linear.item_factors import ItemFactors
from lvm_lightning.linear.items import GRIDS
from lvm_lightning.linear.moments import LARGEST_SIDE, Moments, SampleCovariance, is_wide

FactorModel = Any  # exact or amortized; it has a `gaussian` and its `solution`


def finish_exploratory(model: FactorModel) -> None:
    """Rotate the factors, and note what is amiss with them."""
    turn_to_principal_axes(model)
    model.notes += model.solution.rotate(model.hparams["rotation"])
    note_if_undetermined(model)
    note_heywood_cases(model)


def review(model: FactorModel, train: Part, moments: Moments | None) -> None:
    if isinstance(model.gaussian, ItemFactors):
        assess_item_fit(model, train)
    else:
        assess_fit(model, train, moments)


def note_if_undetermined(model: FactorModel, unseen_pairs: int = 0) -> None:
    width, factors = model.gaussian.weight.shape
    if factor_fit.degrees_of_freedom(width, factors, unseen_pairs) < 0:
        model.notes.append(
            f"{factors} factors are more than {width} columns can determine, so other loadings would fit as well; "
            "lower latent_dim."
        )


def note_heywood_cases(model: FactorModel) -> None:
    """A small uniqueness may be true. It is a Heywood case if a factor has become that column."""
    _, weight, noise, _ = fitted = model.gaussian.get()
    own_share = (weight @ torch.linalg.inv(em_steps.precision(fitted)[0]) * weight).sum(1) / noise
    is_case = (noise <= 2 * model._noise_floor) | ((model.solution.uniquenesses < 0.005) & (own_share > 0.98))
    if is_case.any():
        model.notes.append(
            f"Heywood case: the uniqueness runs to 0 for {model.schema.quoted(is_case)}. Too many factors, or columns "
            "that nearly repeat each other, are the usual causes."
        )


def assess_fit(model: FactorModel, train: Part, moments: Moments | None) -> None:
    """Set the degrees of freedom, the BIC and, where there is one, the test. `moments` are those of `train`."""
    n, width = train.size, model.schema.width
    is_complete = moments is not None and not moments.has_gaps
    if is_complete and model.converged:
        fitted = model.history["train/log_likelihood"][-1]
    else:
        fitted = sum(float(model.log_likelihood(rows).sum()) for rows in train.blocks()) / n
    unseen = 0 if is_complete else _unseen_pairs(model, train)
    if model.solution.mask is None:
        note_if_undetermined(model, unseen)
    dof = factor_fit.degrees_of_freedom(width, 0, unseen) - model.solution.free_parameters
    free = width * (width + 3) // 2 - unseen - max(0, dof)
    model.fit_statistics = {"dof": dof, "bic": free * math.log(n) - 2 * (n * fitted + _log_jacobian(model, train))}
    if not is_wide(train.rows.flatten(1)):
        if model.gaussian.standardizer.log_ranges.numel():  # the test is of the logarithms
            fitted -= (
                sum(float(torch.as_tensor(model.gaussian.standardizer.of_logarithms(x)).sum()) for x in train.blocks())
                / n
            )
        _chi_square_test(model, train, moments or _moments_of(model, train.blocks()), fitted, unseen)


def _log_jacobian(model: FactorModel, train: Part) -> float:
    if not any(column.logged for column in model.schema.columns):
        return 0.0
    return sum(float(torch.as_tensor(model.schema.log_jacobian(rows)).sum()) for rows in train.blocks())


def _unseen_pairs(model: FactorModel, train: Part) -> int:
    """Count the pairs of columns that no row has both of, and name the first in a note."""
    if (width := model.schema.width) > LARGEST_SIDE:
        return 0
    apart = torch.ones(width, width, dtype=torch.bool).triu_(1)
    for rows in (part for block in train.blocks() for part in block.split(8192)):
        seen = (~rows.flatten(1).isnan()).float()
        if not apart.logical_and_(seen.T @ seen == 0).any():
            return 0
    count, pair = int(apart.sum()), list(divmod(int(apart.byte().argmax()), width))
    model.notes.append(
        f"{count:,} pair(s) of columns are never observed together, the first being {model.schema.quoted(pair)}. "
        "Their correlations follow from the model alone, and the degrees of freedom leave them out."
    )
    return count


def _moments_of(model: FactorModel, blocks: Iterable[Tensor]) -> Moments:
    center, parts = model.gaussian.center, (part.to(model.device) for block in blocks for part in block.split(8192))
    return reduce(add, (Moments.of(model.schema.modelled(x), center, False) for x in parts))


def _chi_square_test(model: FactorModel, train: Part, moments: Moments, fitted: float, unseen_pairs: int) -> None:
    """Test the model against the best of all Gaussians, in standardized units."""
    gaussian, rows, n = model.gaussian, train.rows, train.size
    complete = _moments_of(model, [rows[~rows.flatten(1).sum(1).isnan()]]) if moments.has_gaps else moments
    covariance = SampleCovariance(complete, gaussian.center, gaussian.unit).matrix
    assert covariance is not None
    if complete.rows > len(covariance) and (collinear := factor_fit.collinear_columns(covariance)):
        model.notes.append(
            f"These columns are exactly collinear: {model.schema.quoted(collinear)}. The likelihood then has no "
            "maximum and the fit no test; leave one of them out."
        )
        return
    if n <= len(covariance) or not (moments.variance > 0).all():
        return
    dof, implied = int(model.fit_statistics["dof"]), gaussian.get().covariance()
    if not moments.has_gaps:
        saturated = -0.5 * float(covariance.logdet() + len(covariance) * (LOG_2PI + 1))
    elif train.stream is None and (
        found := factor_fit.saturated_fit(gaussian.standardizer(rows), gaussian.mean, implied)
    ):
        saturated, covariance = found
    else:
        streamed = "With gaps the chi-square needs all rows in memory, so a streamed fit has none."
        too_many = "There are too many gaps to estimate the full covariance, so the fit has no chi-square."
        if dof > 0:
            model.notes.append(too_many if train.stream is None else streamed)
        return
    if dof > 0:
        shares, (width, factors) = moments.seen / n, gaussian.weight.shape
        unrelated = -0.5 * float(shares @ ((moments.variance / gaussian.unit.square()).log() + LOG_2PI + 1))

        def chi_square(log_likelihood: float, k: int) -> float:
            """An exploratory model's has Bartlett's correction."""
            size = n - 1 - (2 * width + 5) / 6 - 2 * k / 3 if model.solution.mask is None else n
            return max(0.0, 2 * (saturated - log_likelihood)) * size

        statistic = chi_square(fitted + float(shares @ gaussian.unit.log()), factors)
        baseline = chi_square(unrelated, 0), factor_fit.degrees_of_freedom(width, 0, unseen_pairs)
        model.fit_statistics |= factor_fit.fit_indices(statistic, dof, *baseline, n - (model.solution.mask is None))
    if not unseen_pairs:
        model.fit_statistics["srmr"] = factor_fit.srmr(covariance, implied)
        _describe(model, covariance * torch.outer(gaussian.unit, gaussian.unit), gaussian.unit)


def _describe(model: FactorModel, covariance: Tensor, unit: Tensor) -> None:
    """Add the KMO and the scales' reliabilities, for sums of the columns in these units."""
    statistics, (_, weight, noise, _) = model.fit_statistics, model.gaussian.get()
    statistics["kmo"] = factor_fit.kmo(covariance)
    for j, (name, signs) in enumerate(zip(latent_names_of(model), model.solution.scales().T, strict=True)):
        if signs.abs().sum() > 1:
            statistics[f"omega_{name}"] = factor_fit.omega(signs, unit[:, None] * weight, unit.square() * noise)
            statistics[f"alpha_{name}"] = factor_fit.alpha(signs, covariance)
        if model.solution.general is not None:
            own = factor_fit.omega(signs, unit[:, None] * weight, unit.square() * noise, factor=j)
            statistics[f"omega_hierarchical_{name}"] = own
            statistics |= {"omega_hierarchical": own} if j == model.solution.general else {}


def assess_item_fit(model: FactorModel, train: Part) -> None:
    """Set the BIC. The KMO and alpha are of the answers' positions, and omega of their latent responses."""
    (width, factors), n = model.gaussian.weight.shape, train.size
    total = sum(float(model.log_likelihood(rows).sum()) for rows in train.blocks()) + _log_jacobian(model, train)
    is_ordinal = torch.tensor([bool(column.categories) for column in model.schema.columns])
    if (is_steep := is_ordinal & (model.gaussian.weight.norm(dim=1).cpu() > 10)).any():
        model.notes.append(
            f"The slope of {model.schema.quoted(is_steep)} is over 10, and may have no finite best value: the other "
            "answers all but decide this one. Few rows, or items that repeat each other, are the usual causes."
        )
    kind = model.gaussian.kind
    of_a_number = 1 + (kind.support == "real") + len(kind.starts)
    own = sum(len(c.categories) - len(c.unchosen) - 1 if c.categories else of_a_number for c in model.schema.columns)
    own += sum(len(c.categories) - 2 for c in model.schema.columns if c.kind == "categorical")  # their scores
    model.fit_statistics = {"bic": (own + model.solution.free_parameters) * math.log(n) - 2 * total}
    rows = model.gaussian.standardizer(train.rows)
    if (
        model.gaussian.items().has_grid
        and model.gaussian.posterior(train.rows[:500])[1].median() < 0.7 * GRIDS[factors][0]
    ):
        model.notes.append(
            "The rows locate the factors more finely than the grid of the quadrature does, so the likelihood and the "
            "loadings are rough; model=amortized_fa, which in Python is inference='amortized', has no grid in its fit."
        )
    center, scale = center_and_scale(rows)
    if (
        len(rows) > width
        and not model.gaussian.unordered
        and (scale > 0).all()
        and (found := factor_fit.saturated_fit(rows, center, scale.square().diag()))
    ):
        _describe(model, found[1], model.solution.implied_variance().rsqrt())


def reliability_table(model: FactorModel) -> pd.DataFrame:
    """Return a line for each factor. Omega and alpha are NaN where it has under two items, or the fit no covariance."""
    names, statistics, lines = model.schema.value_names, model.fit_statistics, []
    kinds = ["omega", "alpha"] if model.solution.general is None else ["omega", "omega_hierarchical", "alpha"]
    for factor, signs in zip(latent_names_of(model), model.solution.scales().T.tolist(), strict=True):
        figures = [statistics.get(f"{figure}_{factor}", math.nan) for figure in kinds]
        reversed_items = ", ".join(name for name, sign in zip(names, signs, strict=True) if sign < 0)
        lines.append((factor, *figures, sum(map(bool, signs)), reversed_items))
    return pd.DataFrame(lines, columns=["factor", *kinds, "items", "reversed"]).set_index("factor")
