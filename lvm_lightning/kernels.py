"""The bases of a user's own kernel; docs/gp.md has an example."""

from lvm_lightning.gp.kernels import Kernel, Stationary

__all__ = ["Kernel", "Stationary"]
