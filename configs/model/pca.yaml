# @package _global_
defaults:
  - override /data: iris

model:
  # docs/options.md#pca describes these options.
  _target_: lvm_lightning.models.PCAModule
  latent_dim: null
  standardize: false
  parameter_uncertainty: true
  max_iter: 1000
  tol: 1e-8
