_target_: lvm_lightning.data.images.torchvision_images
name: fashion_mnist
root: data # searched first; a download lands here
val_fraction: 0.05
split_seed: 0
condition: null # label: a VAE models the rows given their labels
batch_size: null # null: the model's choice
