# ETTA-SE on a narrow U-Net that trains on a CPU.
_base_ = [
    "../_base_/models/unet.py",
    "../_base_/datasets/fundus-128.py",
    "../_base_/schedules/short.py",
    "../_base_/runtime.py",
]

model = dict(
    backbone=dict(base_channels=16, strides=(2, 1, 1, 1, 1)),
    decode_head=dict(
        _delete_=True,
        type="FusionHead",
        in_channels=[16, 32, 64],
        in_index=[4, 3, 2],
        channels=64,
        dropout_ratio=0.0,
        num_classes=3,
        regions=[[1, 2], [2]],
    ),
)
optim_wrapper = dict(optimizer=dict(lr=2e-3))
train_dataloader = dict(batch_size=9, sampler=dict(type="MixedTaskSampler"))
train_cfg = dict(
    type="EpisodicTrainLoop",
    max_iters=1000,
    max_pixels=1024,
    augmentations=["EnlargeAndCrop", "BigAug"],
)
