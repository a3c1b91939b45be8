# All source sites pooled, on the small network and budget that the methods are compared at.
_base_ = [
    "../_base_/models/unet-resnet18.py",
    "../_base_/datasets/prostate.py",
    "../_base_/schedules/minute.py",
    "../_base_/runtime.py",
]

data = dict(preprocessing=dict(size=64, spacing=2.5, long_side=72, normalization="percentile"))
model = dict(decode_head=dict(num_classes=2, shares=[0.03]))
train_dataloader = dict(batch_size=12)
train_cfg = dict(augmentations=["Flip", "Warp"])
