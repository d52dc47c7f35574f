# @package _global_
defaults:
  - override /data: diabetes

model:
  # docs/options.md#bayesian_linear describes these options.
  _target_: lvm_lightning.models.BayesianLinearModule
  features: linear
  degree: 2
  centers: 100
  width: null
  weight_variance: null
  noise_variance: null
  target_transform: auto
  max_iter: 200
  tol: 1e-12
