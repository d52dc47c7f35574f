# @package _global_
# The plain VAE of the study in docs/research.md
defaults:
  - override /model: vae
  - override /data: shapes
  - override /evaluate: [probe, disentanglement]

model:
  latent_dim: 10
  hidden: [128, 128]
trainer:
  max_epochs: 100
