# All source sites pooled, with the settings of ETTA-SE's liver experiments.
_base_ = [
    "../_base_/models/unet.py",
    "../_base_/datasets/liver.py",
    "../_base_/schedules/etta.py",
    "../_base_/runtime.py",
]

model = dict(decode_head=dict(num_classes=2))
train_dataloader = dict(batch_size=180)
train_cfg = dict(type="SiteTrainLoop", augmentations=[dict(type="Flip", axes=[-1, -2])])
