# @package _global_
# Clusters of Fashion-MNIST, found without its labels.
defaults:
  - override /data: fashion_mnist
  - override /model: vae

data:
  batch_size: 256
model:
  likelihood: bernoulli # binarized pictures, for which these settings were tuned
  latent_dim: 10
  prior: stick_breaking
  prior_components: 14 # 57,000 images would pay for many more
  warmup_epochs: 3
  lr: 0.002
  patience: 6
  eval_samples: 50
trainer:
  max_epochs: 30
