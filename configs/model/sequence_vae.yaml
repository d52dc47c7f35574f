# @package _global_
defaults:
  - override /data: pendulum

model:
  # docs/options.md#sequence_vae describes these options.
  _target_: lvm_lightning.models.SequenceVAEModule
  latent_dim: null
  dynamics: kalman
  kernel: null
  likelihood: auto
  network: auto
  hidden: null
  activation: silu
  window: 64
  eval_samples: 200
  lr: null
  patience: auto
  optimizer: null
  scheduler: null
