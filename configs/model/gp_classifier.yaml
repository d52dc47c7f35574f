# @package _global_
defaults:
  - override /data: iris

model:
  # docs/options.md#gp_classifier describes these options.
  _target_: lvm_lightning.models.GPClassifierModule
  kernel: rbf
  ard: true
  hyperparameters: posterior
  inducing: null
  restarts: 1
  max_iter: 500
  tol: 1e-8
