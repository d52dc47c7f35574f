# @package _global_
defaults:
  - override /data: wine

model:
  # docs/options.md#fa describes these options.
  _target_: lvm_lightning.models.FactorAnalysisModule
  latent_dim: null
  rotation: null
  pattern: null
  orthogonal: false
  parameter_uncertainty: true
  likelihood: gaussian # student_t | poisson | negative_binomial
  max_iter: 2000
  tol: 1e-8
