# @package _global_
# A VAE of Fashion-MNIST's grey levels, for filling holes.
defaults:
  - override /data: fashion_mnist
  - override /model: vae

data:
  batch_size: 256
model:
  latent_dim: 24
  lr: 0.002
  patience: 6
  eval_samples: 20
trainer:
  max_epochs: 40
