"""The exact models' log-likelihoods, as differentiable functions of tensors."""

from lvm_lightning.gp.differentiable import gp_log_marginal_likelihood
from lvm_lightning.kalman.differentiable import kalman_log_likelihood

__all__ = ["gp_log_marginal_likelihood", "kalman_log_likelihood"]
