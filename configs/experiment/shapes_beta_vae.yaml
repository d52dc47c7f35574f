# @package _global_
defaults:
  - shapes_vae

model:
  beta: 4.0
