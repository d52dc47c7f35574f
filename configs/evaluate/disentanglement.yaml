disentanglement: # MIG and DCI against known factors
  _target_: lvm_lightning.evaluations.Disentanglement
