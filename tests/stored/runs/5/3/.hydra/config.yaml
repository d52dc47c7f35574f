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
  max_epochs: 3
  max_time: null
  enable_progress_bar: true
logger:
  tensorboard:
    _target_: lvm_lightning.reports.tensorboard.RunLogger
callbacks: {}
model:
  _target_: lvm_lightning.models.VAEModule
  latent_dim: null
  likelihood: auto
  variance: shared
  network: auto
  hidden:
  - 4
  activation: silu
  encoder: null
  decoder: null
  prior: standard
  prior_components: 50
  beta: 1.0
  warmup_epochs: 0
  free_bits: 0.0
  importance_samples: 1
  eval_samples: 200
  lr: 0.003
  patience: auto
  cuda_graph: true
  optimizer:
    _target_: lvm_lightning.training.muon.Muon
    lr: 0.01
  scheduler: null
