tensorboard:
  _target_: lvm_lightning.runs.tensorboard.RunLogger
