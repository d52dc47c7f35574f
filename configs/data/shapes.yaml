_target_: lvm_lightning.data.shapes.shapes # 16 x 16 pictures of known shape, size, place and brightness
count: 6000
noise: 0.1 # each pixel's standard deviation
val_fraction: 0.1
test_fraction: 0.2
split_seed: 0
condition: null # label: a VAE models the rows given their labels
batch_size: null # null: the model's choice
