# @package _global_
defaults:
  - override /data: diabetes

model:
  # docs/options.md#ppca describes these options.
  _target_: lvm_lightning.models.PPCAModule
  latent_dim: null
  standardize: auto
  parameter_uncertainty: true
  max_iter: 1000
  tol: 1e-8
