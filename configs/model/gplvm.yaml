# @package _global_
defaults:
  - override /data: iris

model:
  # docs/options.md#gplvm describes these options.
  _target_: lvm_lightning.models.GPLVMModule
  latent_dim: null
  kernel: rbf
  inducing: 50
  standardize: auto
  max_iter: 5000
  tol: 1e-4
