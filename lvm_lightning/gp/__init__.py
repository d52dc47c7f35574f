"""Gaussian processes for regression, classification and latent variables."""
