defaults:
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

checkpoint: ??? # a run's model.ckpt, or a file from estimator.save
config: null # for a run with code of your own: its .hydra/config.yaml. This imports what that file names
task: ??? # embed | decode | reconstruct | impute | score | sample | cluster | predict | forecast
input: null # a table, or pictures as a folder or .npy; not for sample. To forecast with inputs: their future rows
# For a model that was fitted to several files, the input may be several too: {gene:new.csv}
output: ??? # .csv, .tsv, .xlsx, .parquet or .npy; pictures as .npy or .png
n: 100 # rows to sample
steps: 12 # to forecast, after the input's series or, without one, after the training series
draws: null # with task=impute: that many completed tables, one below the other, for multiple imputation
seed: 0 # of the sample or the draws; null: new rows each time
condition: null # of a conditional model: a value as typed, or {column:value}. With task=reconstruct it redraws the rows
cluster: null # to sample from, of a VAE with prior=stick_breaking
mask: null # the holes in pictures: a picture that is white there, or a .npy
uncertainty: true # add columns of standard deviations and probabilities
accelerator: cpu # cpu | cuda

data: # for a file that could be read in more than one way; null: as the file shows, or else as in training
  encoding: null
  delimiter: null
  decimal: null
  dayfirst: null
  first_year: null
  header_row: null
  skip_rows: null
  footer_rows: null
  sheet: null
  layer: null # of a .h5ad file
  missing: null # null: as in training
  transpose: null # of a sparse matrix; null: as in training
  row_table: null # its ids and conditions
  stream: auto # work through a .npy or Parquet block by block; auto: above 67 million cells

hydra:
  run:
    dir: . # a prediction leaves nothing but its output
  output_subdir: null
  help:
    template: |
      Use a fitted model, for example:  lvm-predict checkpoint=<run>/model.ckpt task=impute input=new.csv output=filled.csv

      Tasks: embed, decode, reconstruct, impute, score, sample, cluster, predict, forecast. Each model has some of them.
      Change any value (key=value):

      $CONFIG
