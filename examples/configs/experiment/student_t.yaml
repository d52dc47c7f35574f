# @package _global_
defaults:
  - override /data: wine

model:
  latent_dim: 3
  likelihood:
    _target_: student_t.StudentTLikelihood
    columns: 13
