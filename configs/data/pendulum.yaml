_target_: lvm_lightning.data.pendulum.pendulum # simulated series of eight sensors
val_fraction: null
test_fraction: 0.2
batch_size: null # null: the model's choice
