# DFQ on volumes, at a size that trains on a CPU.
_base_ = [
    "../_base_/models/mit-b0.py",
    "../_base_/datasets/prostate.py",
    "../_base_/schedules/short.py",
    "../_base_/runtime.py",
]

data = dict(preprocessing=dict(size=128, normalization="percentile"))
model = dict(decode_head=dict(num_classes=2))
train_dataloader = dict(batch_size=12)
optim_wrapper = dict(optimizer=dict(lr=1e-3))
train_cfg = dict(augmentations=["Flip", "Warp"])
