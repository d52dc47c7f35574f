samples: # whether samples pass for held-out rows, and whether they copy training rows
  _target_: lvm_lightning.evaluations.Samples
