# ETTA-SE on a narrow U-Net that trains on a CPU.
_base_ = [
    "../_base_/models/unet.py",
    "../_base_/datasets/fundus-128.py",
    "../_base_/schedules/short.py",
    "../_base_/runtime.py",
]

model = dict(
    backbone=dict(base_channels=8),
    # Sigmoid regions: among softmax classes, sample alignment suppresses the small cup.
    decode_head=dict(
        _delete_=True,
        type="FusionHead",
        in_channels=[8],
        in_index=[-1],
        channels=16,
        dropout_ratio=0.0,
        num_classes=3,
        regions=[[1, 2], [2]],
    ),
)
optim_wrapper = dict(optimizer=dict(lr=3e-3))
train_dataloader = dict(batch_size=9, sampler=dict(type="MixedTaskSampler"))
train_cfg = dict(type="EpisodicTrainLoop", max_pixels=2048, augmentations=[dict(type="BigAug")])
