# DFQ on the prostate benchmark, with the paper's settings.
_base_ = [
    "../_base_/models/mit-b3.py",
    "../_base_/datasets/prostate.py",
    "../_base_/schedules/adam_poly.py",
    "../_base_/runtime.py",
]

model = dict(decode_head=dict(num_classes=2))
optim_wrapper = dict(optimizer=dict(lr=3e-4))
train_dataloader = dict(batch_size=10)
train_cfg = dict(max_epochs=200, val_interval=5)
