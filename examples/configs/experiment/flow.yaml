# @package _global_
model:
  latent_dim: 10
  encoder:
    _target_: flow.FlowEncoder
    n_inputs: 64
    latent_dim: ${model.latent_dim}
