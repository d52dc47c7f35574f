"""One LightningModule for each model, and the bases of a user's own. A checkpoint finds its class among these."""

from lvm_lightning._docstrings import complete_docstring
from lvm_lightning.baselines.bayesian_linear import BayesianLinearModule
from lvm_lightning.baselines.kde import KDEModule
from lvm_lightning.baselines.knn import KNNModule
from lvm_lightning.core.training.em import EMModule
from lvm_lightning.core.training.gradient import GradientModule
from lvm_lightning.gp.lvm import GPLVMModule
from lvm_lightning.gp.module import GPClassifierModule, GPModule
from lvm_lightning.kalman.module import StateSpaceModule
from lvm_lightning.linear.amortized import AmortizedFactorAnalysisModule, AmortizedPPCAModule
from lvm_lightning.linear.bayesian_pca import BayesianPCAModule
from lvm_lightning.linear.factor_analysis import FactorAnalysisModule
from lvm_lightning.linear.pca import PCAModule, PPCAModule
from lvm_lightning.mixture.module import DPMixtureModule, FiniteMixtureModule
from lvm_lightning.sequence_vae.module import SequenceVAEModule
from lvm_lightning.vae.module import VAEModule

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
    "SequenceVAEModule",
    "StateSpaceModule",
    "VAEModule",
]

for _base in (EMModule, GradientModule):
    complete_docstring(_base)
