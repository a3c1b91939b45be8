# ETTA-SE on a narrow U-Net that trains on a CPU.
_base_ = [
    "../_base_/models/unet.py",
    "../_base_/datasets/fundus-128.py",
    "../_base_/schedules/short.py",
    "../_base_/runtime.py",
]

model = dict(
    backbone=dict(base_channels=8),
    decode_head=dict(in_channels=8, channels=8, num_classes=3),
)
optim_wrapper = dict(optimizer=dict(lr=3e-3))
train_dataloader = dict(batch_size=9, sampler=dict(type="MixedTaskSampler"))
train_cfg = dict(type="EpisodicTrainLoop", max_pixels=2048, augmentations=[dict(type="BigAug")])
