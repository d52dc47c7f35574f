probe: # how well the labels are read from the latent space
  _target_: lvm_lightning.evaluations.Probe
