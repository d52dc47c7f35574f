# @package _global_
defaults:
  - shapes_vae

model:
  total_correlation: 6.0
