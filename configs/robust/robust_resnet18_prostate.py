# The recommended recipe for volumes, on an ImageNet backbone.
_base_ = [
    "../_base_/models/resnet18.py",
    "../_base_/datasets/prostate.py",
    "../_base_/schedules/adam_poly.py",
    "../_base_/runtime.py",
]

data = dict(preprocessing=dict(normalization="percentile"))
model = dict(decode_head=dict(num_classes=2))
train_dataloader = dict(batch_size=20)
train_cfg = dict(
    max_iters=4000, val_interval=250, augmentations=["Flip", dict(type="BigAug", colour=False)]
)
custom_hooks = [dict(type="FlipAveragingHook")]
