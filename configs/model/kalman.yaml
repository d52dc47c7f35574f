# @package _global_
defaults:
  - override /data: seasons

model:
  # docs/options.md#kalman describes these options.
  _target_: lvm_lightning.models.StateSpaceModule
  structure: auto
  latent_dim: null
  season: null
  harmonics: null
  noise: diagonal
  transition_matrix: null
  transition_covariance: null
  observation_matrix: null
  observation_covariance: null
  offset: null
  initial_mean: null
  initial_covariance: null
  parameter_uncertainty: true
  quasi_newton: true
  max_iter: 2000
  tol: 1e-7
