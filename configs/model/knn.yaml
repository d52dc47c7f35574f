# @package _global_
defaults:
  - override /data: iris

model:
  # docs/options.md#knn describes these options.
  _target_: lvm_lightning.models.KNNModule
  k: null
