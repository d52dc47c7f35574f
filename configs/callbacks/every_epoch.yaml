every_epoch: # keep each epoch's checkpoint, under checkpoints/ in the run's folder
  _target_: lightning.pytorch.callbacks.ModelCheckpoint
  save_top_k: -1
