# @package _global_
# A VAE that does well on binarized Fashion-MNIST within half an hour on two cores.
defaults:
  - override /data: fashion_mnist
  - override /model: vae

data:
  batch_size: 128
  val_fraction: 0.01 # it decides nothing, as the schedule is fixed
model:
  likelihood: bernoulli # the binarized pictures that papers report on
  latent_dim: 24
  network: conv
  hidden: [24, 48, 64, 128]
  prior: mixture
  prior_components: 300
  importance_samples: 2
  lr: 0.005
  optimizer:
    _target_: lvm_lightning.parts.muon.Muon
    lr: ${..lr}
    weight_decay: 0.03
  scheduler:
    _target_: torch.optim.lr_scheduler.OneCycleLR
    max_lr: ${..lr}
    pct_start: 0.02
    anneal_strategy: linear
    cycle_momentum: false
  patience: null
  eval_samples: 100
  proposal: laplace
trainer:
  max_epochs: 24
