# DFQ on DINOv2, with the augmentation of robust_resnet18_prostate.
_base_ = [
    "../_base_/models/dinov2-small.py",
    "../_base_/datasets/prostate.py",
    "../_base_/schedules/vit.py",
    "../_base_/runtime.py",
]

data = dict(preprocessing=dict(normalization="percentile"))
model = dict(decode_head=dict(num_classes=2, shares=[0.03]))
train_dataloader = dict(batch_size=20)
train_cfg = dict(augmentations=["Flip", dict(type="BigAug", colour=False)])
custom_hooks = [dict(type="FlipAveragingHook")]
