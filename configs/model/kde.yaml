# @package _global_
defaults:
  - override /data: iris

model:
  # docs/options.md#kde describes these options.
  _target_: lvm_lightning.models.KDEModule
  bandwidth: leave_one_out
