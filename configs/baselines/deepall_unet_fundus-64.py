# All source sites pooled, on the small network and budget that the methods are compared at.
_base_ = [
    "../_base_/models/unet-resnet18.py",
    "../_base_/datasets/fundus.py",
    "../_base_/schedules/minute.py",
    "../_base_/runtime.py",
]

data = dict(preprocessing=dict(size=64))
model = dict(decode_head=dict(num_classes=3, regions=[[1, 2], [2]]))
train_dataloader = dict(batch_size=12)
train_cfg = dict(augmentations=["Flip", "Warp"])
test_pipeline = [
    dict(type=name) for name in ("LoadImageFromFile", "PreparePicture", "PackSegInputs")
]
