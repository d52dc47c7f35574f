"""The search of structure=auto, from the training steps to submodels or to a start for EM."""

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lvm_lightning.data.schema import Schema, Support
from lvm_lightning.data.series.clock import Clock
from lvm_lightning.data.statistics.sampling import thin
from lvm_lightning.kalman import choice, covariances, starts, uncertainty
from lvm_lightning.kalman.candidates import SearchSpace
from lvm_lightning.kalman.starts import TRENDS, Structure
from lvm_lightning.kalman.steps import Steps
from lvm_lightning.kalman.submodels import Submodel, joined
from lvm_lightning.kalman.system import System
from lvm_lightning.linear.parallel_analysis import parallel_analysis

_JUDGED_COLUMNS = 6  # whose own structures stand for all columns' against shared factors
_USUAL_SEASONS = 4.0, 7.0, 12.0


class Found(NamedTuple):
    """Finished `submodels`, or what EM needs: a `system` to go on from, or a number of `factors`."""

    log_range: Tensor
    structures: tuple[Structure, ...] = ()
    submodels: tuple[Submodel, ...] = ()
    system: System | None = None
    factors: int | None = None


def search(steps: Steps, schema: Schema, declared: Tensor, season: float | None, options: Mapping[str, Any]) -> Found:
    """`declared` are the ranges of the logarithms that the user asked for, and `options` are the module's."""
    is_open, width = options["structure"] == "auto", schema.width
    clock = schema.timing.clock if schema.timing else Clock()
    usual = _USUAL_SEASONS if clock.unit == "number" and not clock.seasons() else ()
    seasons = choice.Seasons(season, tuple(clock.seasons()), usual, is_open)
    left_open = SearchSpace(TRENDS if is_open else (options["structure"],), options["harmonics"], is_open)

    def scales(j: int) -> Tensor:
        is_declared_real = schema.columns[j].support == Support()
        return choice.scales_to_try(steps.x[:, j], declared[:, j, None], is_open and not is_declared_real)

    @cache
    def column(j: int) -> choice.ColumnChoice:
        return choice.ColumnChoice(steps.column(j), scales(j), seasons, left_open)

    if is_open and width > 1 and not (season or options["harmonics"]):
        own = {j: column(j).estimate() for j in thin(torch.arange(width), _JUDGED_COLUMNS).tolist()}
        usual_scale = -int(2 * sum(int(model.logged) for model in own.values()) > len(own))
        log_range = torch.stack(
            [own[j].log_range[:, 0] if j in own else scales(j)[:, usual_scale] for j in range(width)], 1
        )
        if factors := choice.shared_factors(steps, own, log_range, factors_in(steps.on_scale(log_range).x)):
            return Found(log_range, factors=factors)
    columns = [column(j) for j in range(width)]
    structures = tuple(own.structure for own in columns)
    if options["noise"] == "full" and width > 1:
        estimates = [own.estimate() for own in columns]
        system = joined([model.system for model in estimates])
        system = system._replace(R=covariances.as_matrix(system.R))
        return Found(torch.cat([model.log_range for model in estimates], 1), structures, system=system)
    submodels = tuple(_submodel(own, int((~steps.x.isnan()).any(1).sum()), options) for own in columns)
    return Found(torch.cat([part.estimate.log_range for part in submodels], 1), structures, submodels)


def factors_in(rows: Tensor) -> int:
    return max(1, parallel_analysis(thin(rows, 10_000).double().cpu())[0])


def _submodel(column: choice.ColumnChoice, steps: int, options: Mapping[str, Any]) -> Submodel:
    is_long = steps > choice.JUDGED_STEPS
    estimate = column.refined(options["max_iter"], options["tol"]) if is_long else column.estimate()
    draws = column.draws(uncertainty.draw_count(steps, 1) if options["parameter_uncertainty"] else 0)
    return Submodel(estimate, draws, starts.places_in_whole(column.structure, options["harmonics"]), averages=True)
