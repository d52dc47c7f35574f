seed: 0
ckpt_path: null
report: false
data:
  _target_: lvm_lightning.data.tables.table
  path: rows.csv
  test_path: null
  columns: null
  drop: null
  id: null
  label: null
  target: null
  noise_std: null
  condition: null
  time: null
  group: null
  time_step: null
  real: null
  categorical: null
  count: null
  date: null
  positive: null
  ordinal: null
  val_fraction: 0.2
  test_fraction: 0.2
  split_seed: 0
  batch_size: null
  stream: auto
  transpose: false
  row_table: null
  encoding: null
  delimiter: null
  decimal: null
  dayfirst: null
  first_year: null
  header_row: null
  footer_rows: null
  sheet: null
  missing: null
trainer:
  accelerator: cpu
  devices: 1
  precision: 32-true
  max_epochs: null
  max_time: null
  enable_progress_bar: true
logger:
  tensorboard:
    _target_: lvm_lightning.reports.tensorboard.RunLogger
callbacks: {}
model:
  _target_: lvm_lightning.models.FactorAnalysisModule
  latent_dim: null
  rotation: null
  pattern: null
  max_iter: 2000
  tol: 1.0e-08
