# DFQ on the fundus benchmark, with the paper's settings.
_base_ = [
    "../_base_/models/mit-b3.py",
    "../_base_/datasets/fundus.py",
    "../_base_/schedules/adam_poly.py",
    "../_base_/runtime.py",
]

model = dict(decode_head=dict(num_classes=3, regions=[[1, 2], [2]]))
train_cfg = dict(
    max_epochs=400,
    val_interval=10,
    augmentations=[dict(type="EnlargeAndCrop", prob=0.5, max_scale=1.5)],
)
