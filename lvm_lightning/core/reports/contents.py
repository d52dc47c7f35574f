"""The choice of sections for a fitted model: its own, and those that follow from its methods."""

from collections.abc import Callable, Iterable
from importlib import import_module
from importlib.util import find_spec

import torch

from lvm_lightning._docstrings import is_ours
from lvm_lightning.core import tasks
from lvm_lightning.core.abilities import takes_batches
from lvm_lightning.core.reports import common
from lvm_lightning.core.reports.images import image_sections
from lvm_lightning.core.reports.section import SECTIONS, Section, style
from lvm_lightning.core.training.base import LatentModule
from lvm_lightning.data.splits.parts import Splits


def _section_named(name: str, module: LatentModule) -> Callable[..., Iterable[Section | None]]:
    """Drawing takes long to import, so a model's figures.py is read only now. It may use other families' too."""
    for package in {base.__module__.rpartition(".")[0] for base in type(module).__mro__ if is_ours(base)}:
        if find_spec(f"{package}.figures"):
            import_module(f"{package}.figures")
    return SECTIONS[name]


def sections(module: LatentModule, splits: Splits) -> list[Section]:
    shown: list[Section | None] = []
    with style(), torch.no_grad():
        independent = splits.schema.timing is None
        if independent and splits.schema.can_be_drawn:
            shown += image_sections(module, splits.shown)
        for name in module.report_sections:
            shown += _section_named(name, module)(module, splits)
        if takes_batches(module, "embed"):
            shown.append(common.embedding_of_batches(module, splits))
        elif independent and "embed" in tasks.supported(module):
            shown.append(common.embedding(module, splits))
        if independent and hasattr(module, "sample") and not splits.schema.is_image and splits.schema.width > 1:
            shown.append(common.marginals(module, splits))
        shown.append(common.learning_curve(module))
    return [section for section in shown if section is not None]
