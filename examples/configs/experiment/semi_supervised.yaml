# @package _global_
defaults:
  - override /data: few_labels
  - override /model: m2

trainer:
  max_epochs: 150
