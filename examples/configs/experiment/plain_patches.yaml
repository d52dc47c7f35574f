# @package _global_
defaults:
  - override /data: patches

model:
  latent_dim: 16
