# @package _global_
defaults:
  - override /data: wine

model:
  # docs/options.md#amortized_fa describes these options.
  _target_: lvm_lightning.models.AmortizedFactorAnalysisModule
  latent_dim: null
  rotation: null
  parameter_uncertainty: true
  encoder: linear
  lr: 0.01
  patience: auto
  cuda_graph: true
  optimizer: null
  scheduler: null
