"""Distributions for a user's own priors and posteriors; docs/own-parts.md describes them."""

from lvm_lightning.parts.levels import Levels

__all__ = ["Levels"]
