# @package _global_
defaults:
  - override /data: diabetes

model:
  # docs/options.md#amortized_ppca describes these options.
  _target_: lvm_lightning.models.AmortizedPPCAModule
  latent_dim: null
  standardize: auto
  parameter_uncertainty: true
  encoder: linear
  lr: 0.01
  patience: auto
  cuda_graph: true
  optimizer: null
  scheduler: null
