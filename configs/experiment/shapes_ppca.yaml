# @package _global_
# The linear baseline of the study in docs/research.md
defaults:
  - override /model: ppca
  - override /data: shapes
  - override /evaluate: [probe, disentanglement]

model:
  latent_dim: 10
