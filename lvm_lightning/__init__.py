"""Latent-variable models as LightningModules, with a scikit-learn face."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lvm_lightning.estimators import *  # noqa: F403

# ruff: noqa: F405
__all__ = [
    "GPLVM",
    "PCA",
    "PPCA",
    "VAE",
    "BayesianLinearRegression",
    "BayesianPCA",
    "DPMixture",
    "FactorAnalysis",
    "FiniteMixture",
    "GPClassifier",
    "GPRegressor",
    "KNNClassifier",
    "KernelDensity",
    "SequenceVAE",
    "StateSpaceModel",
    "estimator_for",
    "load",
]


def __getattr__(name: str) -> Any:
    """torch takes seconds to import, so it waits for the first use of a name that needs it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("lvm_lightning.estimators"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
