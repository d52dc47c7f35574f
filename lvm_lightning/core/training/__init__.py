"""The base modules, the fit and its checkpoints."""
