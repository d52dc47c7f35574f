# @package _global_
defaults:
  - override /data: patches

model:
  latent_dim: 16
  patience: 30
  encoder:
    _target_: resnet.ResNetEncoder
    latent_dim: ${model.latent_dim}

data:
  transform:
    _target_: torchvision.transforms.v2.Compose
    transforms:
      - _target_: torchvision.transforms.v2.RandomHorizontalFlip
      - _target_: torchvision.transforms.v2.RandomVerticalFlip
