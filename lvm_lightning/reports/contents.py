"""The choice of exhibits for a fitted model: its own, and those that follow from its methods."""

import torch

from lvm_lightning.data.splits.parts import Splits

# Importing these fills EXHIBITS.
from lvm_lightning.reports import common, factors, gplvm, kalman, linear, mixture, supervised, vae  # noqa: F401
from lvm_lightning.reports.exhibit import EXHIBITS, Exhibit, style
from lvm_lightning.reports.images import image_exhibits
from lvm_lightning.training import tasks
from lvm_lightning.training.abilities import takes_batches
from lvm_lightning.training.base import LatentModule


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
