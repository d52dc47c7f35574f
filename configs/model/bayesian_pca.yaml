# @package _global_
defaults:
  - override /data: diabetes

model:
  # docs/options.md#bayesian_pca describes these options.
  _target_: lvm_lightning.models.BayesianPCAModule
  latent_dim: null
  views: null
  noise: auto
  standardize: auto
  prior_shape: 0.001
  prior_rate: 1e-6
  mean_precision: 0.001
  max_iter: 2000
  tol: 1e-6
