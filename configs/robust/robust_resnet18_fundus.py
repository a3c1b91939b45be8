# The recommended recipe for pictures, on an ImageNet backbone.
_base_ = [
    "../_base_/models/resnet18.py",
    "../_base_/datasets/fundus.py",
    "../_base_/schedules/adam_poly.py",
    "../_base_/runtime.py",
]

model = dict(decode_head=dict(num_classes=3, regions=[[1, 2], [2]]))
train_dataloader = dict(batch_size=18)
train_cfg = dict(max_iters=4000, val_interval=250, augmentations=["Flip", "BigAug"])
custom_hooks = [dict(type="FlipAveragingHook")]
