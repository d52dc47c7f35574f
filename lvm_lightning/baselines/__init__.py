"""Kernel density estimation, nearest neighbours and Bayesian linear regression."""
