"""Measures of a fitted model beyond its likelihood. docs/research.md describes them."""

from lvm_lightning.evaluations.disentanglement import Disentanglement, dci, mig
from lvm_lightning.evaluations.probe import Probe
from lvm_lightning.evaluations.samples import Samples, nearness, sample_auc

__all__ = ["Disentanglement", "Probe", "Samples", "dci", "mig", "nearness", "sample_auc"]
