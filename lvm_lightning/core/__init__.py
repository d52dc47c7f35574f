"""What every model stands on: the base modules and estimator, the fit, checkpoints, tasks and reports."""
