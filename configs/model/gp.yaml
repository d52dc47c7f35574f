# @package _global_
defaults:
  - override /data: diabetes

model:
  # docs/options.md#gp describes these options.
  _target_: lvm_lightning.models.GPModule
  kernel: matern52
  ard: true
  hyperparameters: posterior
  mean: constant
  noise_variance: null
  inducing: null
  likelihood: gaussian
  target_transform: auto
  network: null
  restarts: 2
  max_iter: 500
  tol: 1e-8
