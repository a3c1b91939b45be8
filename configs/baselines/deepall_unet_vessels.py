# All source sites pooled, on the small network and budget that the methods are compared at.
_base_ = [
    "../_base_/models/unet-resnet18.py",
    "../_base_/datasets/vessels.py",
    "../_base_/schedules/minute.py",
    "../_base_/runtime.py",
]

model = dict(decode_head=dict(num_classes=2, shares=[0.1]))
train_dataloader = dict(batch_size=12)
train_cfg = dict(augmentations=["Flip", "Warp"])
