# Quote a path with unusual characters twice: 'data.path="é (1).csv"'. docs/tables.md has the details.
_target_: lvm_lightning.data.tables.table
path: ??? # .csv, .tsv, .xlsx, .parquet or a folder of those, .feather, .npy, .sav, .dta, .h5ad, a 10x folder, .npz, .mtx
# For bayesian_pca, the path may be several files that are joined on the id, one for each view: [gene.csv,lipid.csv]
test_path: null

columns: null # fit only these
drop: null
id: null # copied into results; rows with the same id stay on one side of a split
label: null # colours plots, never fitted
factors: null # the known causes of the rows, for evaluate=disentanglement; never fitted
target: null # the column to predict, or for gp a list of them; for kalman, the others become its inputs
noise_std: null # a column with each target's known standard deviation
condition: null # the columns that a VAE models the others given
time: null
group: null # its rows stay on one side of a split; for kalman, it tells the series of a long table apart
time_step: null # in days, or in months for monthly dates; null: the usual gap, skipping closed days and hours

# Columns to read as a type other than the one found
real: null # any real number, although it looks like an id, a size, a rating or a count
categorical: null
count: null
date: null
positive: null # modelled by their logarithms, so that no imputed or sampled value is 0 or less
ordinal: null # ordered answers; true for all columns. Give the order of text: 'data.ordinal={q1:[low,mid,high]}'
wild_cells: null # keep: fit extreme outliers as they are, and not as missing

val_fraction: null
test_fraction: null
split_seed: 0
batch_size: null # null: the model's choice
stream: auto # leave a .npy or Parquet on disk; auto: above 67 million cells

# For a sparse matrix
transpose: false # true if it has a column for each cell or document
row_table: null # a table with a line for each of its rows, which holds the id, label and condition

# For a file that could be read in more than one way
encoding: null # null: UTF-8
delimiter: null # comma | semicolon | tab | space, or one character
decimal: null # point | comma
dayfirst: null
first_year: null # two-digit years lie in the hundred years from this one
header_row: null # counted from 1; 0: no names
skip_rows: null # below the names, such as units; null: only Qualtrics' own
footer_rows: null
sheet: null
layer: null # of a .h5ad file: X, raw or a layer's name; null: X, or for a model of counts the one that holds them
missing: null # spellings of a missing cell, in place of the usual ones
