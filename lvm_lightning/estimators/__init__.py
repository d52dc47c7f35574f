"""The scikit-learn face. Import its names from `lvm_lightning`."""

from lvm_lightning.estimators.gp import BayesianLinearRegression, GPClassifier, GPRegressor, KNNClassifier
from lvm_lightning.estimators.gplvm import GPLVM
from lvm_lightning.estimators.kalman import StateSpaceModel
from lvm_lightning.estimators.linear import PCA, PPCA, BayesianPCA, FactorAnalysis
from lvm_lightning.estimators.lookup import load
from lvm_lightning.estimators.mixture import DPMixture, FiniteMixture, KernelDensity
from lvm_lightning.estimators.vae import VAE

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
    "StateSpaceModel",
    "load",
]
