# @package _global_
defaults:
  - override /data: iris

model:
  # docs/options.md#dp_mixture describes these options.
  _target_: lvm_lightning.models.DPMixtureModule
  n_components: null
  covariance: auto
  max_factors: null
  categories: true
  alpha: null
  alpha_shape: 1.0
  alpha_rate: 1.0
  prior_variance: null
  mean_precision: null
  memoized: false
  max_iter: 5000
  tol: 1e-7
