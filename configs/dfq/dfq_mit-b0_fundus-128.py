# DFQ at a size that trains on a CPU.
_base_ = [
    "../_base_/models/mit-b0.py",
    "../_base_/datasets/fundus-128.py",
    "../_base_/schedules/short.py",
    "../_base_/runtime.py",
]

model = dict(decode_head=dict(num_classes=3, regions=[[1, 2], [2]]))
train_dataloader = dict(batch_size=12)
train_cfg = dict(augmentations=[dict(type="EnlargeAndCrop", prob=0.5, max_scale=1.5)])
