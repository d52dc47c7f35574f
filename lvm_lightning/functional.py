"""The mathematics, as pure functions on tensors. The two names below are public, and the files are private."""

from lvm_lightning.kalman.differentiable import gp_log_marginal_likelihood, kalman_log_likelihood

__all__ = ["gp_log_marginal_likelihood", "kalman_log_likelihood"]
