"""What the user of a fitted VAE should know."""

from collections.abc import Iterator
from typing import Any

from lvm_lightning.vae.columns import Columns
from lvm_lightning.vae.observation import ObservationModel
from lvm_lightning.vae.own_likelihood import OwnLikelihood

_FEW_ROWS = 100
_FAR_FROM_ONE = 30  # a new network's outputs are of size 1, and take long to grow or shrink by more than this


def on_fit(model: ObservationModel, output: Any, rows: int, masks_cells: bool, has_uncertainty: bool) -> Iterator[str]:
    """`output` is the decoder's, at some of the training rows' posterior means."""
    if model.flags_gaps and rows < _FEW_ROWS and not has_uncertainty:
        yield (
            f"{rows} rows are few for a network, and this one's parameters are taken as known, so expect its standard "
            "deviations to be too narrow."
        )
    if isinstance(model, Columns) and any(c.bulk for c in model.schema.columns) and not model.schema.masks_wild_cells:
        yield "The networks take the wild cells for missing. A row's score still counts them."
    if floored := model.at_floor(output):
        yield f"The noise's standard deviation is at its floor for {', '.join(floored)}."
    if model.flags_gaps and not masks_cells:
        yield (
            "The encoder's distribution has no inverse, so it could not be trained on random gaps. Scores and "
            "imputations may be poor for rows with other gaps than the training rows had."
        )
    if isinstance(model, OwnLikelihood) and model.is_discrete is False and not hasattr(model.part, "adapt"):
        units = [column.robust for column in model.schema.columns]
        far = [j for j, u in enumerate(units) if max(abs(u.center), u.scale, 1 / u.scale) > _FAR_FROM_ONE]
        if far:
            yield (
                f"The likelihood {model.name} scores {model.schema.quoted(far)} in units that are far from a "
                "network's. Unless it rescales them already, give it a method adapt(rows) that measures their "
                "centre and scale."
            )
