"""The exact models' mathematics, as batched and differentiable functions of tensors."""

from lvm_lightning.gp.differentiable import gp_log_marginal_likelihood, gp_posterior
from lvm_lightning.kalman.differentiable import kalman_filter, kalman_log_likelihood, kalman_sample, kalman_smoother

__all__ = [
    "gp_log_marginal_likelihood",
    "gp_posterior",
    "kalman_filter",
    "kalman_log_likelihood",
    "kalman_sample",
    "kalman_smoother",
]
