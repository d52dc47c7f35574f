_target_: lvm_lightning.data.bundled.bundled
name: iris
val_fraction: null
test_fraction: 0.2
split_seed: 0
condition: null # label: a VAE models the rows given their labels
batch_size: null # null: the model's choice
