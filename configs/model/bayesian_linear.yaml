# @package _global_
defaults:
  - override /data: diabetes

model:
  _target_: lvm_lightning.models.BayesianLinearModule
  features: linear # linear | polynomial | radial
  degree: 2 # of polynomial features
  centers: 100 # of radial features
  width: null # of radial features, in standard deviations; null: from the centers' spacing
  weight_variance: null # null: integrated over
  noise_variance: null
  max_iter: 200
  tol: 1e-12
