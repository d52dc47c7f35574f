_target_: lvm_lightning.data.image_folder.image_folder
root: ??? # searched recursively; subfolder names become labels. It may also be one TIFF of many pages
size: 32 # a side, or [height, width]
mode: auto # auto | grey | colour
resize: pad # pad | crop | stretch
val_fraction: null
test_fraction: null
split_seed: 0
condition: null # label: a VAE models the rows given their labels
batch_size: null # null: the model's choice
row_table: null # for gp with a network: a table with a line for each picture, named in its column file
target: null # the columns of that table to predict
