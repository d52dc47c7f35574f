_target_: resnet.PatchData
train_size: 500
batch_size: 50
