"""The choice of exhibits for a fitted model: its own, and those that follow from its methods."""

import torch

from lvm_lightning.core import tasks
from lvm_lightning.core.abilities import takes_batches

# Importing these fills EXHIBITS.
from lvm_lightning.core.reports import common
from lvm_lightning.core.reports.images import image_exhibits
from lvm_lightning.core.reports.section import EXHIBITS, Exhibit, style
from lvm_lightning.core.training.base import LatentModule
from lvm_lightning.data.splits.parts import Splits
from lvm_lightning.gp import figures
from lvm_lightning.kalman import figures as kalman
from lvm_lightning.linear import factor_figures
from lvm_lightning.linear import figures as linear
from lvm_lightning.mixture import figures as mixture
from lvm_lightning.supervised import figures as supervised
from lvm_lightning.vae import figures as vae


def exhibits(module: LatentModule, splits: Splits) -> list[Exhibit]:
    shown: list[Exhibit | None] = []
    with style(), torch.no_grad():
        if splits.schema.can_be_drawn:
            shown += image_exhibits(module, splits.shown)
        for name in module.exhibits:
            shown += EXHIBITS[name](module, splits)
        independent = splits.schema.timing is None
        if takes_batches(module, "embed"):
            shown.append(common.embedding_of_batches(module, splits))
        elif independent and "embed" in tasks.supported(module):
            shown.append(common.embedding(module, splits))
        if independent and hasattr(module, "sample") and not splits.schema.is_image and splits.schema.width > 1:
            shown.append(common.marginals(module, splits))
        shown.append(common.learning_curve(module))
    return [exhibit for exhibit in shown if exhibit is not None]
