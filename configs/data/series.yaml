_target_: lvm_lightning.data.series_arrays.series
path: ??? # a .npy file (series, steps, ...), with a vector or a picture at each step and NaN for missing
val_fraction: null # of each series, before its test steps
test_fraction: null # the end of each series
wild_cells: null # missing or keep
batch_size: null # null: the model's choice
