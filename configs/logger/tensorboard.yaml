tensorboard:
  _target_: lvm_lightning.reports.tensorboard.RunLogger
