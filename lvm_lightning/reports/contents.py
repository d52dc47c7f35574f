"""Which exhibits a fitted model gets."""

from collections.abc import Callable, Iterable
from typing import Any

from lvm_lightning.data.splits.parts import Splits
from lvm_lightning.models import KDEModule, StateSpaceModule, VAEModule
from lvm_lightning.models.linear import LinearModel
from lvm_lightning.models.mixture import MixtureModule
from lvm_lightning.models.supervised import Classifier, Regressor
from lvm_lightning.reports import common
from lvm_lightning.reports.exhibit import Exhibit, style
from lvm_lightning.reports.images import image_exhibits
from lvm_lightning.reports.kalman import kalman_exhibits
from lvm_lightning.reports.linear import linear_exhibits
from lvm_lightning.reports.mixture import density_exhibits, mixture_exhibits
from lvm_lightning.reports.supervised import classification_exhibits, regression_exhibits
from lvm_lightning.reports.vae import vae_exhibits
from lvm_lightning.training import tasks
from lvm_lightning.training.base import LatentModule

# A model needs no entry here: this is for figures that only it can have.
_OWN: dict[type, Callable[[Any, Splits], Iterable[Exhibit]]] = {
    VAEModule: vae_exhibits,
    LinearModel: linear_exhibits,
    MixtureModule: mixture_exhibits,
    KDEModule: density_exhibits,
    StateSpaceModule: kalman_exhibits,
    Regressor: regression_exhibits,
    Classifier: classification_exhibits,
}


def exhibits(module: LatentModule, splits: Splits) -> list[Exhibit]:
    shown: list[Exhibit | None] = []
    with style():
        if splits.schema.is_image:
            shown += image_exhibits(module, splits.shown.rows)
        for kind, own in _OWN.items():
            shown += own(module, splits) if isinstance(module, kind) else ()
        independent = splits.schema.timing is None
        if independent and "embed" in tasks.supported(module):
            shown.append(common.embedding(module, splits))
        if independent and hasattr(module, "sample") and not splits.schema.is_image and splits.schema.width > 1:
            shown.append(common.marginals(module, splits))
        shown.append(common.learning_curve(module))
    return [exhibit for exhibit in shown if exhibit is not None]
