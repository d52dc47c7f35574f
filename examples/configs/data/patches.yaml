_target_: resnet.PatchData
train_size: 300
batch_size: 50
