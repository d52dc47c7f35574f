ema: # validate and end with a moving average of the weights
  _target_: lightning.pytorch.callbacks.EMAWeightAveraging
  decay: 0.99
