"""One LightningModule for each model, and the bases of a user's own."""

import importlib
import pkgutil

from lvm_lightning._docstrings import complete_docstring
from lvm_lightning.models.amortized import AmortizedFactorAnalysisModule, AmortizedPPCAModule
from lvm_lightning.models.bayesian_linear import BayesianLinearModule
from lvm_lightning.models.bayesian_pca import BayesianPCAModule
from lvm_lightning.models.factor_analysis import FactorAnalysisModule
from lvm_lightning.models.gp import GPClassifierModule, GPModule
from lvm_lightning.models.gplvm import GPLVMModule
from lvm_lightning.models.kalman import StateSpaceModule
from lvm_lightning.models.kde import KDEModule
from lvm_lightning.models.knn import KNNModule
from lvm_lightning.models.mixture import DPMixtureModule, FiniteMixtureModule
from lvm_lightning.models.pca import PCAModule, PPCAModule
from lvm_lightning.models.vae import VAEModule
from lvm_lightning.training.em import EMModule
from lvm_lightning.training.gradient import GradientModule

__all__ = [
    "AmortizedFactorAnalysisModule",
    "AmortizedPPCAModule",
    "BayesianLinearModule",
    "BayesianPCAModule",
    "DPMixtureModule",
    "EMModule",
    "FactorAnalysisModule",
    "FiniteMixtureModule",
    "GPClassifierModule",
    "GPLVMModule",
    "GPModule",
    "GradientModule",
    "KDEModule",
    "KNNModule",
    "PCAModule",
    "PPCAModule",
    "StateSpaceModule",
    "VAEModule",
]

for _base in (EMModule, GradientModule):
    complete_docstring(_base)

# A checkpoint finds its class among the imported ones, so a new file needs no line above.
for _file in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_file.name}")
