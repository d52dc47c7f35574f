"""The base of a user's own likelihood of one cell; docs/own-parts.md has an example."""

from lvm_lightning.parts.likelihoods import Likelihood

__all__ = ["Likelihood"]
