"""PCA, probabilistic and Bayesian PCA, and factor analysis."""
