# @package _global_
defaults:
  - override /data: iris

model:
  # docs/options.md#finite_mixture describes these options.
  _target_: lvm_lightning.models.FiniteMixtureModule
  n_components: 3
  covariance: auto
  max_factors: null
  categories: true
  alpha: 1.0
  prior_variance: null
  mean_precision: null
  memoized: false
  max_iter: 5000
  tol: 1e-7
