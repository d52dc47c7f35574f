"""The scikit-learn face. Import its names from `lvm_lightning`."""

from lvm_lightning.baselines.estimators import BayesianLinearRegression, KernelDensity, KNNClassifier
from lvm_lightning.gp.estimators import GPClassifier, GPRegressor
from lvm_lightning.gp.lvm_estimator import GPLVM
from lvm_lightning.kalman.estimator import StateSpaceModel
from lvm_lightning.linear.estimators import PCA, PPCA, BayesianPCA, FactorAnalysis
from lvm_lightning.lookup import estimator_for, load
from lvm_lightning.mixture.estimators import DPMixture, FiniteMixture
from lvm_lightning.sequence_vae.estimator import SequenceVAE
from lvm_lightning.vae.estimator import VAE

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
