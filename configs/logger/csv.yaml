csv:
  _target_: lightning.pytorch.loggers.CSVLogger # a logger without a save_dir gets the run's folder
  name: csv
