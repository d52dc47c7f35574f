# @package _global_
defaults:
  - override /data: seasons

model:
  _target_: lvm_lightning.models.StateSpaceModule
  structure: dynamic_factor # dynamic_factor | local_level | local_trend | auto, which chooses by forecasts
  latent_dim: null # of dynamic_factor; null: as many as parallel analysis finds
  season: null # of the others: its length in steps, such as 12 or 52.18
  harmonics: null # waves in a season; null: up to 6
  noise: diagonal # diagonal | full
  # A number, a diagonal or a matrix that is given here is held fixed
  transition_matrix: null
  transition_covariance: null
  observation_matrix: null
  observation_covariance: null
  offset: null
  initial_mean: null
  initial_covariance: null
  quasi_newton: true # finish with L-BFGS where EM crawls
  max_iter: 2000
  tol: 1e-7 # nats a step
