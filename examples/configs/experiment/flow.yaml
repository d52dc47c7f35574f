# @package _global_
defaults:
  - override /data: iris

model:
  latent_dim: 2
  encoder:
    _target_: flow.FlowEncoder
    n_inputs: 8
    latent_dim: ${model.latent_dim}
