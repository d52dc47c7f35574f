# docs/options.md#vae describes these options.
_target_: lvm_lightning.models.VAEModule
latent_dim: null
likelihood: auto
variance: shared
network: auto
hidden: null
activation: silu
prior: standard
prior_components: 50
beta: 1.0
warmup_epochs: 0
free_bits: 0.0
importance_samples: 1
eval_samples: 200
lr: 0.003
patience: auto
cuda_graph: true
