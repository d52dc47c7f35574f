_target_: lvm_lightning.data.images.digits
val_fraction: 0.1
test_fraction: 0.1
split_seed: 0
condition: null # label: a VAE models the rows given their labels
batch_size: null # null: the model's choice
