# DFQ on DINOv2, with the augmentation of robust_resnet18_fundus.
_base_ = [
    "../_base_/models/dinov2-small.py",
    "../_base_/datasets/fundus.py",
    "../_base_/schedules/vit.py",
    "../_base_/runtime.py",
]

model = dict(decode_head=dict(num_classes=3, regions=[[1, 2], [2]]))
train_dataloader = dict(batch_size=18)
train_cfg = dict(augmentations=["Flip", "BigAug"])
custom_hooks = [dict(type="FlipAveragingHook")]
