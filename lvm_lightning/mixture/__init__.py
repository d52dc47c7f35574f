"""Dirichlet-process and finite mixtures."""
