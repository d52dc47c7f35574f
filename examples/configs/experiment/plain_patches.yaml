# @package _global_
defaults:
  - override /data: patches

model:
  latent_dim: 16
  patience: 30
