# @package _global_
# A VAE that does well on Fashion-MNIST within twenty minutes on two cores.
defaults:
  - override /data: fashion_mnist
  - override /model: vae

data:
  batch_size: 128
  val_fraction: 0.01 # it decides nothing, as the schedule is fixed
model:
  latent_dim: 32
  network: conv
  hidden: [24, 48, 96]
  prior: mixture
  prior_components: 100
  lr: 0.004
  scheduler:
    _target_: torch.optim.lr_scheduler.LinearLR
    start_factor: 1.0
    end_factor: 0.0
    total_iters: ${trainer.max_epochs}
  patience: null
  eval_samples: 300
trainer:
  max_epochs: 44
